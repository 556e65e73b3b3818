import torch
from torch import Tensor

from tensordict import LazyStackedTensorDict, TensorClass, TensorDict, TypedTensorDict


class Card(TensorClass):
    rank: Tensor
    label: str


class Prob(TensorClass):
    p: Tensor

    def __post_init__(self):
        self.p = self.p.clamp(0, 1)


class Line(TensorClass):
    words: Tensor
    score: Tensor
    text: str
    masks: TensorDict | None = None


class TypedLine(TypedTensorDict):
    words: Tensor
    score: Tensor
    text: str
    masks: TensorDict | None = None


LINE_CLASSES = [TensorDict, Line, TypedLine]


def hand(*ranks):
    return torch.stack([Card(rank=torch.tensor(float(r)), label=f"c{r}") for r in ranks])


def lines(cls, *lengths):
    return [cls(words=torch.arange(n), score=torch.tensor(n / 2), text=f"t{n}") for n in lengths]


def strings(container, key):
    return dict(container.non_tensor_items())[key].tolist()


def dense_class(container):
    """The class that a container has once it is dense."""
    return TensorDict if isinstance(container, LazyStackedTensorDict) else type(container)


def jagged(*lengths):
    rows = [torch.arange(n * 2.0).view(n, 2) + n for n in lengths]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def rows_of(nested):
    return [row.tolist() for row in nested.unbind()]

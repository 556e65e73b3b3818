"""Sample data whose every leaf is a function of one tensor of ids, in each kind of container.

The model of an operation is what plain torch does to the ids.
"""

import torch
from torch import Tensor

from tensordict import TensorClass, TensorDict, TypedTensorDict, lazy_stack


class Inner(TensorClass):
    y: Tensor


class Sample(TensorClass):
    id: Tensor
    x: Tensor
    label: str
    inner: Inner | TensorDict
    extra: Tensor | None = None


class TypedSample(TypedTensorDict):
    id: Tensor
    x: Tensor
    label: str
    inner: TensorDict
    extra: Tensor | None = None


def ids(*shape, start=0):
    return torch.arange(start, start + torch.Size(shape).numel()).reshape(shape)


def labels(rows):
    """The nested lists of strings that go with ids."""

    def spell(item):
        return [spell(part) for part in item] if isinstance(item, list) else f"r{item}"

    return spell(rows.tolist())


def features(rows):
    return torch.stack([rows * 2.0, rows * -1.0], -1)


def sample(rows):
    """A dense tensordict with the batch size of `rows`."""
    td = TensorDict(id=rows.clone(), x=features(rows), batch_size=rows.shape)
    td["label"] = labels(rows) if rows.numel() else "none"
    td["inner"] = {"y": rows + 0.5}
    return td


def check(container, rows):
    """Assert that a container holds exactly the sample for these ids."""
    assert container.batch_size == rows.shape
    assert set(container.keys()) >= {"id", "x", "label", "inner"}
    assert torch.equal(container.get("id"), rows)
    assert torch.equal(container.get("x"), features(rows))
    assert torch.equal(container.get(("inner", "y")), rows + 0.5)
    assert container.get("inner").batch_size == rows.shape
    if rows.numel():
        assert dict(container.non_tensor_items())["label"].tolist() == labels(rows)


def lazy(td, dim=0):
    return lazy_stack([row.clone() for row in td.unbind(dim)], dim)


def as_tensorclass(td):
    td["inner"] = Inner.from_tensordict(td["inner"])
    return Sample.from_tensordict(td)


KINDS = {
    "dense": lambda td: td,
    "lazy": lazy,
    "lazy_last": lambda td: lazy(td, -1),
    "tensorclass": as_tensorclass,
    "lazy_tensorclass": lambda td: Sample.from_tensordict(lazy(td)),
    "typed": TypedSample.from_tensordict,
    "lazy_typed": lambda td: TypedSample.from_tensordict(lazy(td, -1)),
}
"""For each container in memory, a function that makes one from `sample(...)`."""

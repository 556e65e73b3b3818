"""The kinds of entry and of container. Each is one row of its table.

A sample has the keys "id" and "entry". The id of a row decides on the value that the entry has
there, so the model of an operation is what plain torch does to the ids, or to those values.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tensordict import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictParams,
    TypedTensorDict,
    UnbatchedTensor,
    lazy_stack,
)
from tensordict.backend import RowView

BATCH = 12
"""The ids of one sample lie in one block of this size. Rows a block apart have one shape."""


@dataclass(frozen=True)
class Kind:
    """How to make an entry for some ids, and the plain value that it has at one id."""

    build: Callable[[Tensor], Any]
    value: Callable[[int], Any]
    max_ndim: int = 3


def pair(id):
    return torch.tensor([id + 0.5, -id])


def sequence(id):
    return torch.arange(id % 3 + 1.0) + id


def table(id=0):
    return torch.tensor([3.0, 1.0, 4.0, 1.0, 5.0])


def word(id):
    return f"row {id}"


def title(id):
    return f"batch {id // BATCH}"


def dense(ids):
    return torch.stack([ids + 0.5, -1.0 * ids], -1)


def jagged(ids):
    return torch.nested.nested_tensor([sequence(id) for id in ids.tolist()], layout=torch.jagged)


def column(ids):
    return NonTensorStack(*[word(id) for id in ids.flatten().tolist()]).reshape(ids.shape).clone()


def stack_of(value):
    def build(ids):
        return lazy_stack([build(i) for i in ids]) if ids.ndim else TensorDict(v=value(int(ids)))

    return Kind(build, lambda id: {"v": value(id)})


KINDS = {
    "tensor": Kind(dense, pair),
    "ragged": Kind(jagged, sequence, max_ndim=1),
    "unbatched": Kind(lambda ids: UnbatchedTensor(table()), table),
    "single": Kind(lambda ids: NonTensorData(title(int(ids.max())), ids.shape), title),
    "metadata": Kind(lambda ids: MetaData(title(int(ids.max())), ids.shape), title),
    "per_row": Kind(column, word),
    "nested": Kind(
        lambda ids: TensorDict(v=dense(ids), batch_size=ids.shape), stack_of(pair).value
    ),
    "stack": stack_of(pair),
    "unlike_stack": stack_of(sequence),
}


class Record(TensorClass):
    id: Tensor
    entry: Any


class TypedRecord(TypedTensorDict):
    id: Tensor
    entry: Any


def plain(kind, ids):
    return TensorDict(id=ids.float(), entry=kind.build(ids), batch_size=ids.shape)


def lazy(kind, ids, dim=0):
    return lazy_stack(plain(kind, ids).unbind(dim), dim)


def row_view(kind, ids):
    return RowView(plain(kind, torch.cat([ids[:1], ids])), slice(1, None))


CONTAINERS = {
    "dense": plain,
    "lazy": lambda kind, ids: lazy(kind, ids, -1),
    "tensorclass": lambda kind, ids: Record.from_tensordict(plain(kind, ids)),
    "lazy_tensorclass": lambda kind, ids: Record.from_tensordict(lazy(kind, ids)),
    "typed": lambda kind, ids: TypedRecord.from_tensordict(plain(kind, ids)),
    "row_view": row_view,
    "params": lambda kind, ids: TensorDictParams(plain(kind, ids)),
}

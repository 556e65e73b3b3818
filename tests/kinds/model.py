"""The plain model: a batch is its shape, and a dict of Python values for each of its elements."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    shape: tuple[int, ...]
    rows: list[dict]


def batch_of(kind, ids):
    """The model of the sample with these ids."""
    rows = [{"id": torch.tensor(float(i)), "entry": kind.value(i)} for i in ids.flatten().tolist()]
    return Batch(tuple(ids.shape), rows)


def each_tensor(fn, value, *others):
    """Apply `fn` to the tensors of plain values. Text is that of the first."""
    if isinstance(value, Batch):
        rows = zip(value.rows, *[other.rows for other in others], strict=True)
        return Batch(value.shape, [each_tensor(fn, *row) for row in rows])
    if isinstance(value, dict):
        return {key: each_tensor(fn, value[key], *[o[key] for o in others]) for key in value}
    return fn(value, *others) if isinstance(value, Tensor) else value


def read(container):
    """What a container holds, element by element."""
    shape = tuple(container.batch_size)
    positions = itertools.product(*map(range, shape))
    return Batch(shape, [(container[at] if at else container).to_dict() for at in positions])


def comparable(value):
    """A form that `==` compares exactly, dtypes included, and that prints briefly.

    A key that holds None counts as absent, as an unset field of a tensorclass does.
    """
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)):
        return [comparable(item) for item in value]
    return (str(value.dtype), value.tolist()) if isinstance(value, Tensor) else value

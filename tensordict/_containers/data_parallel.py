"""Containers as outputs of `DistributedDataParallel`.

With `find_unused_parameters=True`, torch looks for tensors only in lists, tuples, dicts and
dataclasses, and has no registry for other types. It would take every parameter for unused.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch import Tensor
from torch.nn.parallel import distributed

from tensordict._core.node import Node
from tensordict._tree import walk

_search_of_torch: Callable[[object], Iterable[Tensor]] = distributed._find_tensors


def _find_tensors(obj: object) -> Iterable[Tensor]:
    return walk.tensors(obj) if isinstance(obj, Node) else _search_of_torch(obj)


distributed._find_tensors = _find_tensors

"""Operators between a tensor and a container, as torch.compile asks for them.

It calls neither `__add__` nor `__radd__`. It puts the tensor first, picks the method of `Tensor`
that a number would have led to, and passes that to `__torch_function__`.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensordict._core.types import Value
from tensordict._torch.dynamo import traces_augmented_assignment

# A method of Tensor, and the method of the container that gives the same result.
_MIRRORS = {
    "add": "__radd__",
    "mul": "__rmul__",
    "sub": "__rsub__",
    "__rsub__": "__sub__",
    "div": "__rtruediv__",
    "__rdiv__": "__truediv__",
    "pow": "__rpow__",
    "__rpow__": "__pow__",
    "__floordiv__": "__rfloordiv__",
    "__rfloordiv__": "__floordiv__",
    "remainder": "__rmod__",
    "__rmod__": "__mod__",
    "__and__": "__rand__",
    "bitwise_and": "__and__",
    "__or__": "__ror__",
    "bitwise_or": "__or__",
    "__xor__": "__rxor__",
    "bitwise_xor": "__xor__",
    "lt": "__gt__",
    "le": "__ge__",
    "gt": "__lt__",
    "ge": "__le__",
    "__eq__": "__eq__",
    "ne": "__ne__",
}
# The methods that also stand for `container += tensor` and its like.
_IN_PLACE = {
    "add": "__iadd__",
    "mul": "__imul__",
    "__rsub__": "__isub__",
    "__rdiv__": "__itruediv__",
    "__rpow__": "__ipow__",
}


def _handler(name: str) -> Callable[..., Value]:
    mirror, in_place = _MIRRORS[name], _IN_PLACE.get(name)

    def handler(tensor: Tensor, container: Value) -> Value:
        if in_place is not None and is_dynamo_compiling() and traces_augmented_assignment():
            return getattr(container, in_place)(tensor)
        return getattr(container, mirror)(tensor)

    return handler


# By name, because Dynamo cannot look up those methods that are written in Python.
OPERATORS: dict[str, Callable[..., Value]] = {name: _handler(name) for name in _MIRRORS}

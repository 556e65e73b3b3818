"""Operators between a tensor and a container, as torch.compile asks for them.

It calls neither `__add__` nor `__radd__`. It puts the tensor first, picks the method of `Tensor`
that a number would have led to, and passes that to `__torch_function__`.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tensordict._core.types import Value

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
_FIRST_AUGMENTED = 13  # The argument of BINARY_OP for `+=`, in every supported Python.


def _traces_augmented_assignment() -> bool:
    """Tell `+=` from `+`. Both arrive as the same call, so only the bytecode can."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame: Value = InstructionTranslator.current_tx().output.current_tx
    while frame.f_code.co_name != "__torch_function__":
        frame = frame.parent
    instruction = frame.parent.current_instruction
    return bool(instruction.opname == "BINARY_OP" and instruction.arg >= _FIRST_AUGMENTED)


# What torch.compiler.assume_constant_result does, which would import all of Dynamo.
_traces_augmented_assignment._dynamo_marked_constant = True  # type: ignore[attr-defined]  # A mark.


def _handler(name: str) -> Callable[..., Value]:
    mirror, in_place = _MIRRORS[name], _IN_PLACE.get(name)

    def handler(tensor: Tensor, container: Value) -> Value:
        if in_place is not None and is_dynamo_compiling() and _traces_augmented_assignment():
            return getattr(container, in_place)(tensor)
        return getattr(container, mirror)(tensor)

    return handler


# By name, because Dynamo cannot look up those methods that are written in Python.
OPERATORS: dict[str, Callable[..., Value]] = {name: _handler(name) for name in _MIRRORS}

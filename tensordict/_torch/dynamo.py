"""Talking to Dynamo, the tracer of `torch.compile`, without importing it. That takes a second."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., object])

_FIRST_AUGMENTED = 13  # The argument of BINARY_OP for `+=`, in every supported Python.


def run_while_tracing(function: F) -> F:
    """Have Dynamo call a function and keep its result: `torch.compiler.assume_constant_result`."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@run_while_tracing
def traces_augmented_assignment() -> bool:
    """Inside `__torch_function__`, tell `a += b` from `a + b`.

    Dynamo makes the same call for both, so only the instruction that it is at can.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    traced: Any = InstructionTranslator.current_tx().output.current_tx  # Any: not annotated.
    while traced.f_code.co_name != "__torch_function__":
        traced = traced.parent
    instruction = traced.parent.current_instruction
    return bool(instruction.opname == "BINARY_OP" and instruction.arg >= _FIRST_AUGMENTED)


class _LateDimRange:
    """Stands for a class of Dynamo's until a file needs it."""

    def __new__(cls) -> Any:  # Any: an instance of that class.
        from torch._dynamo.decorators import _DimRange

        # Under its own name, this class may hide it.
        torch.serialization.add_safe_globals([(_DimRange, f"{__name__}._DimRange")])
        return object.__new__(_DimRange)


def allow_jagged_in_safe_mode() -> None:
    """Let `torch.load(weights_only=True)` read a jagged tensor before Dynamo is imported."""
    theirs = "torch._dynamo.decorators._DimRange"
    # Also under its own name, as Dynamo's import may take the other in the middle of a file.
    torch.serialization.add_safe_globals([(_LateDimRange, theirs), _LateDimRange])

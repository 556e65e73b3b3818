"""Behaviour that is kept for compatibility and warns. Each warning says what to write instead."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from types import FrameType

from torch.compiler import is_compiling


def warn(category: type[Warning], message: str) -> None:
    """Warn at the first line outside this package. A warning would break a compiled graph."""
    if is_compiling():
        return
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("tensordict."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def positional_non_blocking() -> None:
    """`to(device, True)`."""
    warn(FutureWarning, "to() ignores a positional True. Write non_blocking=True instead.")


def batch_size_with_cast() -> None:
    """`to(device, batch_size=...)` on a tree with names, lazy stacks or longer batch sizes."""
    warn(
        FutureWarning,
        "With a device or dtype, to(batch_size=...) gives every nested container exactly that "
        "batch size and erases the names. To keep them, write .to(...).to(batch_size=...).",
    )


def number_becomes_tensor(owner: str, field: str) -> None:
    """A Python number in a field annotated as one, with no batch dimensions."""
    warn(
        FutureWarning,
        f"{owner}.{field} is annotated as a Python number, but without batch dimensions its value "
        "becomes a 0-d tensor. Set strict=True or nocast=True on the class to keep the number, or "
        "annotate the field torch.Tensor.",
    )


def shared_default(owner: str, field: str) -> None:
    """A tensor or container as the default of a field."""
    warn(
        FutureWarning,
        f"All instances of {owner} share the default of {field!r}, so an in-place change shows in "
        "each. Write dataclasses.field(default_factory=...), or set strict=True on the class.",
    )


def ignored_field_option(owner: str, field: str, option: str, effect: str) -> None:
    """An option of `dataclasses.field` that a tensorclass does not follow."""
    warn(UserWarning, f"{owner}.{field}: {option} is ignored. {effect}")


def positional_order(owner: str, fields: Iterable[str]) -> None:
    """Positional arguments that the declaration order and the signature assign differently."""
    warn(
        FutureWarning,
        f"{owner}() gave its positional arguments to {list(fields)}, in the order of declaration, "
        "which differs from its signature. Pass them by keyword, or set strict=True on the class.",
    )


def undeclared_key(owner: str, key: str, hint: str) -> None:
    """A key that is stored in a tensorclass although it is no field."""
    warn(
        DeprecationWarning,
        f"{key!r} is stored although it is not a field of {owner}.{hint} Declare it as a field, or "
        "use to_tensordict(). With strict=True this raises AttributeError.",
    )


def missing_fields(owner: str, fields: Iterable[str]) -> None:
    """A TypedTensorDict built from a dict that lacks required fields."""
    warn(
        FutureWarning,
        f"{owner} was built without its required field(s) {', '.join(fields)}. Pass them, or write "
        "from_dict(..., check=False). With strict=True this raises TypeError.",
    )


def option_without_effect(option: str) -> None:
    """A casting option on a TypedTensorDict."""
    warn(
        DeprecationWarning,
        f"The option {option!r} has no effect on a TypedTensorDict. Remove it, or use TensorClass.",
    )


def conflicting_options(options: Iterable[str], kept: str) -> None:
    """Casting options that exclude each other, given to `from_dataclass`."""
    warn(
        FutureWarning,
        f"from_dataclass() got {' and '.join(options)}, which exclude each other, and uses {kept}. "
        "Pass only one.",
    )


def unresolved_hints(owner: str, problem: str) -> None:
    """An autocast class with an annotation that names nothing."""
    warn(
        UserWarning,
        f"type_hints are none, cannot perform auto-casting for {owner}: {problem}. Define the "
        "classes that its annotations name at module level.",
    )

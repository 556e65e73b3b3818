"""Type aliases and the sentinel shared by every layer."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, Final, SupportsIndex, TypeAlias

import torch
from numpy.typing import NDArray
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = Sequence[int] | int
DeviceLike: TypeAlias = torch.device | str | int
PathLike: TypeAlias = str | os.PathLike[str]
KeyPath: TypeAlias = tuple[str, ...]

# None stands for "no dimension is named", so that unnamed containers skip all work on names.
Names: TypeAlias = tuple[str | None, ...] | None
NamesLike: TypeAlias = Sequence[str | None] | None

# What a user stores or reads by key. A checker cannot know it, and `object` would force a cast
# on every read.
Value: TypeAlias = Any

# `list` is invariant, so only Any admits lists of ints, of bools and of lists alike.
IndexItem: TypeAlias = (
    SupportsIndex | slice | EllipsisType | Tensor | range | list[Any] | NDArray[Any] | None
)
Index: TypeAlias = IndexItem | tuple[IndexItem | tuple[int, ...], ...]

# Any: each step is a function followed by its own arguments.
Plan: TypeAlias = list[tuple[Any, ...]]
"""Validated writes, to be run in order."""

CastFilter: TypeAlias = Callable[[KeyPath, Tensor], bool]
IsLeaf: TypeAlias = Callable[[type], bool]


class NoDefault(enum.Enum):
    """The type of `NO_DEFAULT`."""

    NO_DEFAULT = 0

    def __repr__(self) -> str:
        return "NO_DEFAULT"


NO_DEFAULT: Final = NoDefault.NO_DEFAULT
"""Marks an argument that was not passed, where `None` is a meaningful value."""

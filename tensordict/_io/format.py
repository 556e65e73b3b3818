"""What a file format supplies, and the options that every format is read and written with."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from tensordict._core.layout import CPU
from tensordict._core.node import Node
from tensordict._core.types import KeyPath, PathLike
from tensordict._io.storages import Mode
from tensordict._io.stored import SavedTree


@dataclasses.dataclass
class SaveOptions:
    """How to save. `TensorDict.memmap` describes the fields, and a format ignores those it lacks.

    Attributes:
        moves_files: Whether a tensor that privately maps a whole file of the target, and was not
            written to, takes that file along in place of a copy.
    """

    copy_existing: bool = False
    num_threads: int = 0
    share_non_tensor: bool = False
    existsok: bool = True
    robust_key: bool = True
    checksums: bool = False
    progress: bool = False
    compression: str | int | None = None
    allow_pickle: bool | None = None
    moves_files: bool = False


@dataclasses.dataclass
class LoadOptions:
    """How to load. `TensorDict.load_memmap` describes the fields.

    Attributes:
        asked: The class on which the loader was called.
        lenient: Whether a pickle that may not be loaded gives `Pickled` in place of an error.
        content: With False only the shapes of tensors are needed, so none need be inflated.
    """

    asked: type[Node] | None = None
    device: torch.device | None = None
    non_blocking: bool = False
    subpath: KeyPath = ()
    mode: Mode = None
    robust_key: bool = True
    allow_pickle: bool | None = None
    num_threads: int = 0
    raw: bool = False
    lenient: bool = False
    content: bool = True


@dataclasses.dataclass
class Opened:
    """What a format has read.

    Attributes:
        tree: The data. Each block has its source.
        subpath: Where `tree` lies in the data, if the format has read only a part.
        device: What the containers report, unless a device is asked for.
        writes_through: Whether a write to a source reaches the file.
        attach: Ties the containers that were built around the sources to the file.
        options: How to write the data again as it is.
        close: Releases what the sources need.
    """

    tree: SavedTree
    subpath: KeyPath = ()
    device: torch.device | None = CPU
    writes_through: bool = False
    attach: Callable[[Node], Node] | None = None
    options: SaveOptions = dataclasses.field(default_factory=SaveOptions)
    close: Callable[[], object] | None = None


class Glimpse(NamedTuple):
    """Enough of a file to tell its format: its first and last bytes. A folder has neither."""

    path: PathLike
    is_folder: bool
    head: bytes = b""
    tail: bytes = b""


class Format(NamedTuple):
    """A row of the table of formats.

    Attributes:
        name: What messages and the command line call it.
        suffixes: The names that choose it for a conversion, or for a file that none recognises.
        recognises: Whether existing data has this format.
        read: Describes the data and maps its tensors.
        write: Replaces the data, whole or not at all.
        verify: Checks the content, with or without a progress bar, and returns how many tensors
            have checksums. By default, blocks are compared with their `crc`.
        open: For a format with a container of its own, what loading gives.
    """

    name: str
    suffixes: tuple[str, ...]
    recognises: Callable[[Glimpse], bool]
    read: Callable[[PathLike, LoadOptions], Opened]
    write: Callable[[SavedTree, PathLike, SaveOptions], object]
    verify: Callable[[PathLike, SavedTree, bool], int] | None = None
    open: Callable[[PathLike, LoadOptions], Node] | None = None

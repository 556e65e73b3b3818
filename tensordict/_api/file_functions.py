"""The functions that save and load containers."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypeVar, overload

from tensordict._api.collection import TensorCollection
from tensordict._api.files import FileOps
from tensordict._core.keys import NestedKey
from tensordict._core.types import DeviceLike, PathLike, Value
from tensordict._io import consolidated
from tensordict._io.memmap import growing
from tensordict._io.progress import TensorDictFuture
from tensordict._io.storages import Mode

if TYPE_CHECKING:
    from tensordict._containers.dense import TensorDict

C = TypeVar("C", bound=TensorCollection)


@overload
def memmap(
    data: C,
    prefix: PathLike | None = None,
    copy_existing: bool = False,
    *,
    num_threads: int = 0,
    return_early: Literal[False] = False,
    share_non_tensor: bool = False,
    existsok: bool = True,
    robust_key: bool | None = True,
    archive: bool | None = None,
    compression: str | int | None = None,
    atomic: bool = False,
    checksums: bool = False,
    progress: bool = False,
) -> C: ...
@overload
def memmap(
    data: C,
    prefix: PathLike | None = None,
    copy_existing: bool = False,
    *,
    return_early: Literal[True],
    **options: Value,
) -> TensorDictFuture[C]: ...
@overload
def memmap(
    data: C,
    prefix: PathLike | None = None,
    copy_existing: bool = False,
    *,
    return_early: bool,
    **options: Value,
) -> C | TensorDictFuture[C]: ...
def memmap(  # type: ignore[misc]  # The overloads for return_early abridge the other keywords.
    data: C,
    prefix: PathLike | None = None,
    copy_existing: bool = False,
    *,
    num_threads: int = 0,
    return_early: bool = False,
    share_non_tensor: bool = False,
    existsok: bool = True,
    robust_key: bool | None = True,
    archive: bool | None = None,
    compression: str | int | None = None,
    atomic: bool = False,
    checksums: bool = False,
    progress: bool = False,
) -> C | TensorDictFuture[C]:
    """Save a container. See `TensorDict.memmap`."""
    result: Value = FileOps.memmap(
        data,
        prefix,
        copy_existing,
        num_threads=num_threads,
        return_early=return_early,
        share_non_tensor=share_non_tensor,
        existsok=existsok,
        robust_key=robust_key,
        archive=archive,
        compression=compression,
        atomic=atomic,
        checksums=checksums,
        progress=progress,
    )
    return result  # type: ignore[no-any-return]  # It has the class of `data`.


@overload
def load_memmap(
    prefix: PathLike,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    *,
    out: None = None,
    robust_key: bool | None = True,
    subpath: NestedKey | None = None,
    mode: Mode = None,
    num_threads: int = 0,
    allow_pickle: bool | None = None,
) -> TensorDict: ...
@overload
def load_memmap(
    prefix: PathLike,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    *,
    out: C,
    robust_key: bool | None = True,
    subpath: NestedKey | None = None,
    mode: Mode = None,
    num_threads: int = 0,
    allow_pickle: bool | None = None,
) -> C: ...
def load_memmap(
    prefix: PathLike,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    *,
    out: TensorCollection | None = None,
    robust_key: bool | None = True,
    subpath: NestedKey | None = None,
    mode: Mode = None,
    num_threads: int = 0,
    allow_pickle: bool | None = None,
) -> FileOps:
    """Map a directory or an archive. See `TensorDict.load_memmap`."""
    return FileOps.load_memmap(
        prefix,
        device,
        non_blocking,
        out=out,
        robust_key=robust_key,
        subpath=subpath,
        mode=mode,
        num_threads=num_threads,
        allow_pickle=allow_pickle,
    )


save = memmap
load = load_memmap


def from_consolidated(filename: PathLike) -> TensorDict:
    """Map a file that `consolidate` wrote. Writes to the result stay in this process."""
    return consolidated.load(filename, None)  # type: ignore[return-value]  # The saved class is known only at run time.


def append_memmap(
    prefix: PathLike, rows: TensorCollection, *, allow_pickle: bool | None = None
) -> None:
    """Add rows to a memmap directory, along the first dimension, without rewriting its tensors.

    A crash leaves all of the rows or none. Containers that are open keep their batch size.

    Args:
        prefix: The directory.
        rows: A container with the saved keys, class, dtypes and row shapes.
        allow_pickle: Load the pickled values of the saved data, to join them with the new.
    """
    growing.append(prefix, rows, allow_pickle)

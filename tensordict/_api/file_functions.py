"""The functions that save and load containers."""

from __future__ import annotations

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast, overload

import torch

from tensordict._api import formats, store_formats
from tensordict._api.collection import TensorCollection
from tensordict._api.files import FileOps, as_subpath, load_saved
from tensordict._core.keys import NestedKey
from tensordict._core.layout import as_device
from tensordict._core.types import DeviceLike, PathLike, Value
from tensordict._io import atomic, loading, storages
from tensordict._io.building import TreeBuilder
from tensordict._io.format import LoadOptions, SaveOptions
from tensordict._io.memmap import rows as memmap_rows
from tensordict._io.progress import TensorDictFuture
from tensordict._io.storages import Mode
from tensordict._io.stored import blocks_in, tree_of
from tensordict._io.tables.batches import BatchPlan, ParquetBatches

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
    raw: bool = False,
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
    raw: bool = False,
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
    raw: bool = False,
) -> TensorCollection:
    """Map saved data of any format. See `TensorDict.load_memmap`.

    With `raw`, every container is a plain `TensorDict` or lazy stack, whatever class was saved.
    Nothing is then imported or migrated.
    """
    options = LoadOptions(
        None,
        as_device(device),
        non_blocking,
        as_subpath(subpath),
        mode,
        robust_key is not False,
        allow_pickle,
        num_threads,
        raw,
    )
    return cast(TensorCollection, load_saved(prefix, options, out))


save = memmap
load = load_memmap


def from_consolidated(filename: PathLike) -> TensorDict:
    """Map a file that `consolidate` wrote. Writes to the result stay in this process."""
    return cast("TensorDict", loading.load(formats.CONSOLIDATED, filename, LoadOptions()))


def to_safetensors(
    data: TensorCollection, path: PathLike, *, checksums: bool = False, progress: bool = False
) -> None:
    """Save a container as a safetensors file, whole or not at all.

    Each tensor is named by its key, joined with dots. Batch sizes, names, classes and non-tensor
    values go in the metadata. Values that only a pickle can hold are refused.

    Args:
        data: The container.
        path: The file to write.
        checksums: Record a checksum of each tensor, for `verify_saved`.
        progress: Show a progress bar.
    """
    formats.SAFETENSORS.write(
        tree_of(data), path, SaveOptions(checksums=checksums, progress=progress)
    )


# Any: only the file knows its class.
def from_safetensors(path: PathLike, *, device: DeviceLike | None = None) -> Any:
    """Load a safetensors file, on `device` if one is given.

    A file that `to_safetensors` wrote gives the container that was saved. Any other gives a
    `TensorDict` without batch dimensions, nested at the dots in the names.
    """
    return loading.load(formats.SAFETENSORS, path, LoadOptions(device=as_device(device)))


def append_memmap(
    prefix: PathLike,
    rows: TensorCollection,
    *,
    allow_pickle: bool | None = None,
    progress: bool = False,
) -> None:
    """Add rows to a memmap directory, along the first dimension, without rewriting what it holds.

    A crash leaves all of the rows or none. Containers that are open keep their batch size.

    Args:
        prefix: The directory. It is created if it holds no data yet.
        rows: A container with the saved keys, class, dtypes and row shapes.
        allow_pickle: Load the pickled values of the saved data, to join them with the new.
        progress: Show a progress bar.
    """
    memmap_rows.append(prefix, rows, allow_pickle, progress)


def truncate_memmap(
    prefix: PathLike, rows: int, *, allow_pickle: bool | None = None, progress: bool = False
) -> None:
    """Keep only the first rows of a memmap directory, to go back to a checkpoint.

    It is a save of those rows: a crash leaves the old data or the new, and containers that are
    open keep their values and must be reopened to write.

    Args:
        prefix: The directory.
        rows: How many rows stay. If that is all of them, nothing is written.
        allow_pickle: Load the pickled values of the saved data, to cut them too.
        progress: Show a progress bar.
    """
    if isinstance(rows, bool) or not hasattr(rows, "__index__"):
        raise TypeError(f"rows must be an int, but got {rows!r}.")
    memmap_rows.truncate(prefix, operator.index(rows), allow_pickle, progress)


def verify_saved(path: PathLike, *, progress: bool = False) -> int:
    """Check a memmap directory, an archive, a consolidated or a safetensors file for damage.

    It checks that manifests and sizes agree, and reads each tensor that has a checksum. Archives
    always have them, and other formats when saved with `checksums=True`. It loads no pickle.

    Args:
        path: The saved data.
        progress: Show a progress bar.

    Returns:
        How many tensors had their content checked.

    Raises:
        DamagedDataError: It names the damaged file.
        FileNotFoundError: A file is missing.
    """
    format = formats.format_of(path)
    if format.open is not None:
        raise ValueError(
            f"{path} is {format.name} data, which has no checksums. Read all of it with "
            "`python -m tensordict inspect --verify`."
        )
    with formats.surveyed(format, path) as tree:
        return formats.verify(format, path, tree, progress)


def convert_saved(
    source: PathLike,
    target: PathLike,
    *,
    format: str | None = None,
    allow_pickle: bool | None = None,
    progress: bool = False,
) -> Path:
    """Write saved data in another format, a part at a time, and return `target`.

    Args:
        source: Data of any format.
        target: Where to write, whole or not at all.
        format: `"memmap"`, `"archive"`, `"consolidated"`, `"safetensors"`, `"hdf5"` or `"zarr"`.
            By default that of the suffix (`.tdz`, `.bin`, `.safetensors`, `.h5`, `.zarr`), and
            else a memmap directory.
        allow_pickle: Load and write pickled values.
        progress: Show a progress bar.
    """
    writer = formats.format_for(target, format)
    if storages.same_path(source, target):
        raise ValueError(f"Cannot convert {source} onto itself. Give another target.")
    data = formats.load(source, LoadOptions(mode="r", allow_pickle=allow_pickle))
    try:
        options = SaveOptions(copy_existing=True, allow_pickle=allow_pickle, progress=progress)
        writer.write(tree_of(data), target, options)
    finally:
        store_formats.close(data)
    return Path(target)


def upgrade(
    path: PathLike,
    cls: type[TensorCollection],
    *,
    allow_pickle: bool | None = None,
    progress: bool = False,
) -> bool:
    """Rewrite saved data at the `__schema_version__` of its classes, so that it can be written to.

    A crash leaves the old data or the new. In a memmap directory, a tensor that `__migrate__`
    leaves alone keeps its file, also under another key. Other formats are written anew.

    Args:
        path: Saved data of any format.
        cls: The class of the data.
        allow_pickle: Load and write pickled values.
        progress: Show a progress bar.

    Returns:
        Whether the data was older than its classes. If not, nothing is written.
    """
    _check_class(cls)
    format = formats.format_of(path)
    reading = LoadOptions(cls, mode="r", allow_pickle=allow_pickle)
    os.stat(path)  # The lock below would create the folders above a path that is wrong.
    with atomic.exclusive(path):
        if format.open is not None:
            saving, data = SaveOptions(), format.open(path, reading)
            if store_formats.close(data):  # Data that was migrated lies in memory.
                return False
        else:
            opened = format.read(path, reading)
            if (migration := TreeBuilder(path, asked=cls).migration(opened.tree)) is None:
                return False
            data = migration.run(TreeBuilder(path, opened.device, typed=False).run(opened.tree))
            saving = opened.options
            saving.checksums = any(block.crc is not None for block in blocks_in(opened.tree))
        saving.moves_files, saving.allow_pickle, saving.progress = True, allow_pickle, progress
        format.write(tree_of(data), path, saving)
    return True


@overload
def iter_parquet(
    path: PathLike | Sequence[PathLike],
    cls: None = None,
    *,
    rows: int = 1024,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
) -> ParquetBatches[TensorDict]: ...
@overload
def iter_parquet(
    path: PathLike | Sequence[PathLike],
    cls: type[C],
    *,
    rows: int = 1024,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
) -> ParquetBatches[C]: ...
def iter_parquet(
    path: PathLike | Sequence[PathLike],
    cls: type[TensorCollection] | None = None,
    *,
    rows: int = 1024,
    shuffle: bool = False,
    seed: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
    columns: Sequence[str] | None = None,
    separator: str | None = None,
    dtype: torch.dtype | None = None,
) -> ParquetBatches[Any]:  # Any: the overloads say which.
    """Stream batches from Parquet files, in bounded memory.

    The result is an `IterableDataset`. Across all ranks, and the workers of each, a pass gives
    every row once. The batches of a rank and their order do not depend on the number of workers.

    Args:
        path: A file, a folder of them, or a list of files.
        cls: The class of the batches. By default, `TensorDict`.
        rows: The batch size. The last batch of a rank may be smaller.
        shuffle: Shuffle the row groups, and the rows within windows of up to 65,536. Call
            `set_epoch` on the result for another order.
        seed: Decides that order. All ranks must use the same.
        rank: Which of the `world_size` equal shares of the rows to give.
        world_size: The number of ranks.
        start: How many batches of this rank the first pass skips, to resume a run. Without
            workers, `state_dict` and `load_state_dict` keep that count.
        columns: The columns to read. By default, all.
        separator: Split column names at this text, into nested keys.
        dtype: Cast the numeric and boolean columns.
    """
    if cls is not None:
        _check_class(cls)
    plan = BatchPlan(rows, shuffle, seed, rank, world_size)
    return ParquetBatches(path, cls or TensorCollection, plan, start, columns, separator, dtype)


def _check_class(cls: object) -> None:
    if not (isinstance(cls, type) and issubclass(cls, TensorCollection)):
        raise TypeError(f"cls must be a container class, but got {cls!r}.")

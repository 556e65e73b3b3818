"""Looking at saved data of any of these formats without loading its classes or pickles."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from tensordict._core.errors import show_key
from tensordict._core.types import PathLike
from tensordict._io import atomic, consolidated, safetensors
from tensordict._io.blocks import Block, Leaf, checksum_of, source_of
from tensordict._io.building import Builder
from tensordict._io.memmap import archive, directory, manifests
from tensordict._io.memmap.folder import Folder, read_whole
from tensordict._io.memmap.reader import Reader
from tensordict._io.outline import Outline, blocks_in, items_in
from tensordict._io.progress import progress_bar
from tensordict._io.values import damaged


class Survey(NamedTuple):
    """Saved data whose manifests and sizes were found to agree."""

    outline: Outline
    fetch: Callable[[Block], Tensor]


def format_of(path: PathLike) -> str:
    """Tell the format of saved data from its content."""
    if os.path.isdir(path):
        names = set(os.listdir(atomic.current(path)))
        is_zarr = manifests.MANIFEST not in names and names & {"zarr.json", ".zgroup", ".zarray"}
        return "zarr" if is_zarr else "memmap"
    with open(path, "rb") as file:
        start = file.read(10)
        file.seek(max(0, os.path.getsize(path) - 9))
        end = file.read()
    # A consolidated file starts with any bytes at all, so its end is looked at first.
    if end[:1] == b"}" and end[-3:] == bytes(3):
        return "consolidated"
    if start.startswith(b"PK") or Path(path).suffix == archive.SUFFIX:
        return "archive"
    if start.startswith(b"\x89HDF") or Path(path).suffix in (".h5", ".hdf5"):
        return "hdf5"
    is_safetensors = start[8:9] == b"{" or Path(path).suffix == ".safetensors"
    return "safetensors" if is_safetensors else "consolidated"


def survey(path: PathLike) -> Survey:
    """Read the structure of saved data and check it. No tensor is read."""
    kind = format_of(path)
    if kind == "memmap":
        found = read_whole(path, None, _survey_folder)
    elif kind == "archive":
        with archive.reading(path) as source:
            outline = Reader(source, lenient=True).outline("")
            found = Survey(outline, source.tensors(outline, 0, content=False).__getitem__)
    elif kind == "consolidated":
        end, data = consolidated.read(path)
        found = Survey(end.outline, consolidated.viewer(data))
    elif kind == "safetensors":
        found = Survey(safetensors.read(path), source_of)
    else:
        raise ValueError(f"{path} is {kind} data. Check it with `python -m tensordict inspect`.")
    Builder(found.fetch, path, typed=False).run(found.outline)
    return found


def _survey_folder(source: Folder) -> Survey:
    outline = directory.read_outline(source, Reader(source, lenient=True))
    return Survey(
        outline, {block: source.tensor(block) for block in blocks_in(outline)}.__getitem__
    )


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
    return verify(path, survey(path), progress)


def verify(path: PathLike, found: Survey, progress: bool) -> int:
    """The work of `verify_saved`, on data that has been surveyed."""
    outline, fetch = found
    leaves = {key: item for key, item in items_in(outline) if isinstance(item, Leaf)}
    if format_of(path) == "archive":
        with archive.reading(path) as source:
            total = sum(info.file_size for info in source.members.values())
            with progress_bar(total, progress) as advance:
                for name in source.members:
                    for chunk in source.chunks(name):
                        advance(len(chunk))
        return len(leaves)
    summed = [
        (k, b) for k, leaf in leaves.items() for b in leaf.blocks.values() if b.crc is not None
    ]
    with progress_bar(sum(block.nbytes for _, block in summed), progress) as advance:
        for key, block in summed:
            block.source = fetch(block)
            if checksum_of(block, advance) != block.crc:
                where = os.path.join(path, block.name) if os.path.isdir(path) else path
                raise damaged(where, f"key {show_key(key)} does not match its checksum")
    return len({key for key, _ in summed})


def readable_size(nbytes: float) -> str:
    """Spell a number of bytes."""
    for unit in ("B", "KB", "MB", "GB"):
        if nbytes < 1024:
            return f"{nbytes:.2f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} TB"


def print_directory_tree(path: PathLike, indent: str = "", display_metadata: bool = True) -> str:
    """Log the files below `path` as a tree, and return that text.

    Args:
        path: A folder or a file.
        indent: What to put before each line.
        display_metadata: Start with the total size.
    """
    lines = _tree(Path(path), indent)
    if display_metadata:
        files = [Path(path)] if Path(path).is_file() else Path(path).rglob("*")
        size = sum(file.stat().st_size for file in files if file.is_file())
        lines.insert(0, f"Directory size: {readable_size(size)}")
    for line in lines:
        logging.getLogger("tensordict").info(line)
    return "\n".join(lines)


def _tree(path: Path, indent: str) -> list[str]:
    if not path.is_dir() or (indent and path.is_symlink()):
        return [indent + path.name]
    below = [line for child in sorted(path.iterdir()) for line in _tree(child, indent + "    ")]
    return [f"{indent}{path.name}/", *below]

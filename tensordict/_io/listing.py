"""The files below a folder, and their sizes, as text."""

from __future__ import annotations

import logging
from pathlib import Path

from tensordict._core.types import PathLike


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

"""Changing the entries of a Zarr folder, so that a kill or a full disk leaves it readable.

zarr removes an array before it writes the next, and writes a manifest before its chunks. So each
new entry is built in scratch space, and only renames touch the folder.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import uuid
from collections.abc import Collection
from pathlib import Path

from tensordict._io import atomic

MANIFESTS = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")

ASIDE = ".tensordict-old"
"""In a group, holds an entry for the instant in which the next is renamed into its place."""

_CHUNK = re.compile(r"c([./]\d+)*|\d+([./]\d+)*")


class Moves:
    """The entries that one transaction adds, replaces and removes, by their places."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.arriving: dict[Path, Path] = {}
        self.leaving: set[Path] = set()

    def stage(self, place: Path) -> Path:
        """Where to build the entry that is to lie at a place."""
        self.leaving.discard(place)
        staged = self.arriving[place] = self.scratch / uuid.uuid4().hex
        return staged

    def discard(self, place: Path) -> None:
        """Have an entry removed, with all below it."""
        self.arriving.pop(place, None)
        self.leaving.add(place)

    def arrive(self) -> None:
        """Move the new entries into place."""
        for place, staged in self.arriving.items():
            aside = place.parent / ASIDE
            if replaces := os.path.lexists(place):
                aside.mkdir(exist_ok=True)
                place.rename(aside / place.name)
            staged.rename(place)
            if replaces:
                self._throw_away(aside)

    def leave(self) -> None:
        """Remove the old entries, once no header lists them."""
        moved = self.leaving | self.arriving.keys()
        for place in self.leaving:
            if moved.isdisjoint(place.parents) and os.path.lexists(place):
                self._throw_away(place)

    def restore(self, group: Path) -> None:
        """Put back what a killed writer had moved aside, unless its successor has arrived."""
        for old in (group / ASIDE).iterdir():
            if not os.path.lexists(group / old.name):
                old.rename(group / old.name)
        self._throw_away(group / ASIDE)

    def _throw_away(self, place: Path) -> None:
        gone = place.rename(self.scratch / uuid.uuid4().hex)  # One step, unlike the removal.
        gone.unlink() if gone.is_symlink() else shutil.rmtree(gone)


def owned_files(folder: Path, incoming: Collection[str]) -> list[str]:
    """The manifests and chunks of the Zarr tree in a folder, which a save replaces."""
    names = set(os.listdir(folder))
    found = [name for name in MANIFESTS if name in names]
    if not found:
        return []
    if ".zarray" in names or _is_array(folder / "zarr.json"):
        return found + [name for name in atomic.files_in(folder) if _CHUNK.fullmatch(name)]
    for child in [folder / name for name in names]:
        if child.is_dir() and not child.is_symlink():
            inner = atomic.files_in(child) if child.name == ASIDE else owned_files(child, incoming)
            found += [f"{child.name}/{name}" for name in inner]
    return found


def _is_array(manifest: Path) -> bool:
    try:
        return bool(json.loads(manifest.read_bytes())["node_type"] == "array")
    except FileNotFoundError:
        return False
    except (ValueError, LookupError, TypeError):  # It is damaged, and a group has no chunks.
        return (manifest.parent / "c").exists()

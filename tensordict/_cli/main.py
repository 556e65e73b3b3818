"""The command line: its arguments, and opening data of any format."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence

from tensordict._cli.schema import schema_source
from tensordict._cli.tree import tree_lines
from tensordict._containers.stores.persistent import PersistentTensorDict
from tensordict._core.entries.non_tensor import NonTensorNode
from tensordict._core.index import BatchIndex, along
from tensordict._core.node import Node
from tensordict._core.types import KeyPath
from tensordict._io import survey
from tensordict._io.blocks import checksum_of, leaf_of
from tensordict._io.memmap.reader import Pickled
from tensordict._io.outline import Group, Outline, Values, blocks_in, items_in, values_of
from tensordict._io.progress import progress_bar
from tensordict._io.values import PickleRefusedError
from tensordict._tree import walk


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 if the data is missing or damaged."""
    options = _parser().parse_args(arguments)
    try:
        with contextlib.ExitStack() as stack:
            kind = survey.format_of(options.path)
            store = _open_store(kind, options.path, stack)
            found: survey.Survey | None = None
            if store is None:
                found = survey.survey(options.path)
                outline = found.outline
            else:
                outline = _outline(store, ())
            if options.command == "schema":
                print(schema_source(outline, options.name), end="")
                return 0
            print("\n".join(tree_lines(outline, kind)))
            if options.verify and found is not None:
                print(_verdict(survey.verify(options.path, found, options.progress)))
            elif options.verify:
                _read_everything(outline, options.progress)
                print("No damage found: every entry was read.")
    except (OSError, ValueError, RuntimeError, ImportError, LookupError, TypeError) as error:
        place = "" if options.path in str(error) else f"{options.path}: "
        print(f"error: {place}{error}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tensordict",
        description="Look at a memmap directory, an archive, or a consolidated, safetensors, HDF5 "
        "or Zarr file. Neither command loads a pickle or imports a saved class.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="print the tree, with shapes and sizes")
    inspect.add_argument("path")
    inspect.add_argument("--verify", action="store_true", help="check the data for damage")
    inspect.add_argument("--progress", action="store_true", help="show a bar while checking")
    schema = commands.add_parser("schema", help="print a TensorClass for the data")
    schema.add_argument("path")
    schema.add_argument("--name", help="the name of the class")
    return parser


def _open_store(kind: str, path: str, stack: contextlib.ExitStack) -> Node | None:
    if kind not in ("hdf5", "zarr"):
        return None
    opener = PersistentTensorDict.from_h5 if kind == "hdf5" else PersistentTensorDict.from_zarr
    return stack.enter_context(contextlib.closing(opener(path)))


def _outline(node: Node, path: KeyPath) -> Group:
    """Outline an HDF5 or Zarr group. Of a non-tensor entry, only the first row is read."""
    group = Group(node._shape_, node._names_, {}, node=node)
    for key in node._keys_():
        described = node._describe_(key)
        if (child := walk.as_child(described)) is not None:
            group.entries[key] = _outline(child, (*path, key))
        elif not isinstance(described, Node) and walk.is_tensor(described):
            group.entries[key] = leaf_of(node, (*path, key), described)
        else:
            shape, kind = walk.entry_shape(described), walk.kind_of(described)
            per_row = getattr(kind, "_is_per_row_", False)
            index = along(0, slice(1), shape) if per_row else None
            group.entries[key] = Values(
                "rows" if per_row else "one", shape, _read(node, key, index)
            )
    return group


def _read(node: Node, key: str, index: BatchIndex | None = None) -> list[object]:
    try:
        entry = node._read_(key, index)
    except PickleRefusedError:
        return [Pickled()]
    assert isinstance(entry, NonTensorNode)
    return values_of(entry).items


def _read_everything(outline: Outline, progress: bool) -> None:
    blocks = blocks_in(outline)
    with progress_bar(sum(block.nbytes for block in blocks), progress) as advance:
        for block in blocks:
            checksum_of(block, advance)
    for _, group in items_in(outline):
        if isinstance(group, Group) and group.node is not None:
            for key in [k for k, item in group.entries.items() if isinstance(item, Values)]:
                _read(group.node, key)


def _verdict(checked: int) -> str:
    if checked:
        return f"No damage found: sizes agree, and so do the checksums of {checked} tensors."
    return (
        "No damage found: sizes agree. There are no checksums; save with checksums=True for them."
    )

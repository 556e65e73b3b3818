"""What `inspect` prints."""

from __future__ import annotations

from collections.abc import Iterator

from tensordict._io.listing import readable_size
from tensordict._io.stored import (
    ROWS_AT_ONCE,
    SavedGroup,
    SavedItem,
    SavedTensor,
    SavedTree,
    SavedValues,
    blocks_in,
)
from tensordict._io.values import Pickled

_MAX_MEMBERS = 4


def tree_lines(tree: SavedTree, kind: str) -> Iterator[str]:
    """One line for the whole, and one for each entry."""
    yield f"{kind}: {_summary(tree)}"
    yield from _entries(tree, "  ")


def _entries(item: SavedItem, indent: str) -> Iterator[str]:
    if not isinstance(item, SavedGroup):
        return
    entries = list(item.entries.items())
    shown = entries if item.stack_dim is None else entries[:_MAX_MEMBERS]
    for key, entry in shown:
        yield f"{indent}{_printable(key)}: {_summary(entry)}"
        yield from _entries(entry, indent + "  ")
    if len(shown) < len(entries):
        yield f"{indent}... and {len(entries) - len(shown)} more members"


def _summary(item: SavedItem) -> str:
    size = readable_size(sum(block.nbytes for block in blocks_in(item)))
    if isinstance(item, SavedTensor):
        block = item.blocks["data"]
        form = "" if item.form == "plain" else f" ({item.form})"
        return f"{str(block.dtype).removeprefix('torch.')} {list(block.shape)}{form}, {size}"
    if isinstance(item, SavedValues):
        kinds = {
            "pickle" if type(v) is Pickled else type(v).__name__ for v in item.items[:ROWS_AT_ONCE]
        }
        rows = f" for each of {list(item.shape)}" if item.form == "rows" else ""
        return (" | ".join(sorted(kinds)) or "a value") + rows
    dim = item.split_dim if item.stack_dim is None else item.stack_dim
    parts = [_printable(item.kind or "TensorDict"), f"batch size {list(item.shape)}"]
    parts += [] if item.schema_version == 1 else [f"schema version {item.schema_version}"]
    parts += [f"names {list(item.names)}"] if item.names else []
    parts += [] if dim is None else [f"stacked along {dim}"]
    return ", ".join([*parts, size])


def _printable(text: str) -> str:
    """Quote text that could otherwise control the terminal or be misread."""
    return text if text.isprintable() and text == text.strip() and text else ascii(text)

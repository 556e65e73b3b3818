"""What `inspect` prints."""

from __future__ import annotations

from collections.abc import Iterator

from tensordict._io.blocks import Leaf
from tensordict._io.memmap.reader import Pickled
from tensordict._io.outline import Group, Item, Outline, Values, blocks_in
from tensordict._io.survey import readable_size

_MAX_MEMBERS = 4


def tree_lines(outline: Outline, kind: str) -> Iterator[str]:
    """One line for the whole, and one for each entry."""
    yield f"{kind}: {_summary(outline)}"
    yield from _entries(outline, "  ")


def _entries(item: Item, indent: str) -> Iterator[str]:
    if not isinstance(item, Group):
        return
    entries = list(item.entries.items())
    shown = entries if item.stack_dim is None else entries[:_MAX_MEMBERS]
    for key, entry in shown:
        yield f"{indent}{_printable(key)}: {_summary(entry)}"
        yield from _entries(entry, indent + "  ")
    if len(shown) < len(entries):
        yield f"{indent}... and {len(entries) - len(shown)} more members"


def _summary(item: Item) -> str:
    size = readable_size(sum(block.nbytes for block in blocks_in(item)))
    if isinstance(item, Leaf):
        block = item.blocks["data"]
        form = "" if item.form == "plain" else f" ({item.form})"
        return f"{str(block.dtype).removeprefix('torch.')} {list(block.shape)}{form}, {size}"
    if isinstance(item, Values):
        kinds = {"pickle" if type(v) is Pickled else type(v).__name__ for v in item.items}
        rows = f" for each of {list(item.shape)}" if item.kind == "rows" else ""
        return (" | ".join(sorted(kinds)) or "a value") + rows
    dim = item.split_dim if item.stack_dim is None else item.stack_dim
    parts = [_printable(item.cls or "TensorDict"), f"batch size {list(item.shape)}"]
    parts += [f"names {list(item.names)}"] if item.names else []
    parts += [] if dim is None else [f"stacked along {dim}"]
    return ", ".join([*parts, size])


def _printable(text: str) -> str:
    """Quote text that could otherwise control the terminal or be misread."""
    return text if text.isprintable() and text == text.strip() and text else ascii(text)

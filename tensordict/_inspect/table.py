"""The cells of the table of `describe`, and that table as text."""

from __future__ import annotations

from collections.abc import Sequence

from tensordict._inspect.statistics import LeafSummary

HEADINGS = ("key", "shape", "dtype", "min", "max", "mean", "NaNs")
_MAX_KEY = 48


def chosen(leaves: list[LeafSummary], limit: int | None) -> tuple[list[LeafSummary], str]:
    """The leaves to list, in their order, and a line about the others."""
    if limit is None or len(leaves) <= limit:
        return leaves, "" if leaves else "It has no leaves."
    ranked = sorted(leaves, key=lambda leaf: not is_bad(leaf))
    kept, bad = set(ranked[:limit]), sum(map(is_bad, ranked[limit:]))
    note = (
        f"... and {len(leaves) - limit} more leaves, {bad or 'none'} of them with NaNs or "
        "infinities. Pass max_leaves=None to list all."
    )
    return [leaf for leaf in leaves if leaf in kept], note


def is_bad(leaf: LeafSummary) -> bool:
    """Say whether a leaf has values that are not finite."""
    return bool(leaf.nans or leaf.infs)


def facts(leaf: LeafSummary) -> list[str]:
    """The shape and the dtype."""
    return [f"[{', '.join('*' if size < 0 else str(size) for size in leaf.shape)}]", leaf.dtype]


def figures(leaf: LeafSummary) -> list[str]:
    """The range, the mean and the count of NaNs."""
    nans = f"{leaf.nans}" + (f" (+{leaf.infs} inf)" if leaf.infs else "")
    is_known = leaf.mean is not None or is_bad(leaf)
    return [*map(_number, (leaf.min, leaf.max, leaf.mean)), nans if is_known else "-"]


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    is_whole = isinstance(value, int) or (value.is_integer() and abs(value) < 1e9)
    return str(int(value)) if is_whole else f"{value:.4g}"


def label(key: Sequence[str]) -> str:
    """A key in one short line."""
    text = ".".join(part if part.isprintable() else repr(part) for part in key)
    return text if len(text) <= _MAX_KEY else f"...{text[3 - _MAX_KEY :]}"


def lines(leaves: Sequence[LeafSummary]) -> list[str]:
    """The table, with samples of text where numbers have their figures."""
    rows = [list(HEADINGS)] if leaves else []
    rows += [[label(x.key), *facts(x), *([] if x.samples else figures(x))] for x in leaves]
    widths = [max(len(row[at]) for row in rows if at < len(row)) for at in range(7) if rows]
    found = []
    for row, leaf in zip(rows, [None, *leaves], strict=False):
        cells = [c.ljust(widths[at]) if at < 3 else c.rjust(widths[at]) for at, c in enumerate(row)]
        found.append("  ".join([*cells, ", ".join(leaf.samples if leaf else ())]).rstrip())
    return found

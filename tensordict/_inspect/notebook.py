"""The table of `describe` as HTML. It has no script, and takes its colours from the page."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from tensordict._inspect import table
from tensordict._inspect.statistics import LeafSummary

_BINS = 20
_OPEN_UP_TO = 30  # With more leaves than this, groups start folded.

# The rows are grids and not a <table>, which cannot hold the <details> that fold them.
_STYLE = """<style>
.td-describe { font: 12px/20px ui-monospace, Menlo, Consolas, monospace; overflow-x: auto; }
.td-describe .td-row { display: grid; grid-template-columns: var(--td-columns); column-gap: 2ch;
  width: max-content; padding: 1px 1ch; align-items: center; white-space: pre;
  border-top: 1px solid rgba(128, 128, 128, .2); }
.td-describe .td-row > * { overflow: hidden; text-overflow: ellipsis; }
.td-describe .td-row:hover { background: rgba(128, 128, 128, .12); }
.td-describe .td-figure { text-align: right; }
.td-describe .td-text { grid-column: 4 / -1; }
.td-describe .td-head { font-weight: bold; border-top: none; }
.td-describe .td-dim { opacity: .7; }
.td-describe .td-bad { background: rgba(230, 60, 60, .25); font-weight: bold; }
.td-describe summary { display: list-item; cursor: pointer; padding: 1px 1ch; font-weight: bold; }
.td-describe summary span { font-weight: normal; }
.td-describe svg { display: block; fill: #4c8fd6; }
</style>"""


def render(title: str, leaves: Sequence[LeafSummary], note: str) -> str:
    """The whole table."""
    rows = [table.HEADINGS, *[[_name(x), *table.facts(x), *table.figures(x)] for x in leaves]]
    widths = [max(len(row[at]) for row in rows) for at in range(len(table.HEADINGS))]
    columns = " ".join(f"{width + 0.5}ch" for width in widths)
    head = _cells(table.HEADINGS[:3]) + _cells(table.HEADINGS[3:], "td-figure")
    body = f'<div class="td-row td-head">{head}<span>histogram</span></div>' if leaves else ""
    body += _group(leaves, 0, len(leaves) <= _OPEN_UP_TO)
    body += f'<div class="td-dim">{escape(note)}</div>' if note else ""
    return (
        f'{_STYLE}<div class="td-describe" style="--td-columns: {columns} {5 * _BINS}px">'
        f"<details open><summary>{escape(title)}</summary>{body}</details></div>"
    )


def _group(leaves: Sequence[LeafSummary], depth: int, is_open: bool) -> str:
    """The leaves that share the first `depth` parts of their keys."""
    groups: dict[str, list[LeafSummary]] = {}
    html = ""
    for leaf in leaves:
        if len(leaf.key) == depth + 1:
            html += _row(leaf)
        else:
            groups.setdefault(leaf.key[depth], []).append(leaf)
    for name, inner in groups.items():
        bad = sum(map(table.is_bad, inner))
        count = (
            f'<span class="td-dim">{len(inner)} {"leaf" if len(inner) == 1 else "leaves"}</span>'
        )
        warning = f' <span class="td-bad"> {bad} not finite </span>' if bad else ""
        html += (
            f"<details{' open' * bool(is_open or bad)}>"
            f'<summary style="margin-left: {2 * depth}ch">{escape(table.label([name]))} '
            f"{count}{warning}</summary>{_group(inner, depth + 1, is_open)}</details>"
        )
    return html


def _name(leaf: LeafSummary) -> str:
    return "  " * (len(leaf.key) - 1) + table.label(leaf.key[-1:])


def _row(leaf: LeafSummary) -> str:
    html = _cells([_name(leaf)]) + _cells(table.facts(leaf), "td-dim")
    if leaf.samples:
        text = escape(", ".join(leaf.samples))
        return f'<div class="td-row">{html}<span class="td-text" title="{text}">{text}</span></div>'
    *numbers, nans = table.figures(leaf)
    html += _cells(numbers, "td-figure")
    html += _cells([nans], "td-figure td-bad" if table.is_bad(leaf) else "td-figure td-dim")
    return f'<div class="td-row">{html}{_histogram(leaf)}</div>'


def _cells(texts: Sequence[str], classes: str = "") -> str:
    opening = f'<span class="{classes}">' if classes else "<span>"
    return "".join(f"{opening}{escape(text)}</span>" for text in texts)


def _histogram(leaf: LeafSummary) -> str:
    counts = leaf.histogram(_BINS)
    # A bin that holds anything is at least one pixel high, so that outliers show.
    heights = [(5 * at, max(16 * n // max(counts), 1)) for at, n in enumerate(counts) if n]
    bars = "".join(f"M{left} 16v-{height}h4v{height}z" for left, height in heights)
    size = f'width="{5 * _BINS}" height="16"'
    return f'<svg {size} role="img" aria-label="histogram"><path d="{bars}"/></svg>' if bars else ""

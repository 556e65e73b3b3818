"""The compact, the long and the notebook repr."""

from __future__ import annotations

import html
import textwrap
from collections.abc import Iterable

import torch
from torch import Tensor

from tensordict._core.entries.stacked import members_of
from tensordict._core.node import EntryInfo, Node, kind_of, unwrapped
from tensordict._printing import summary
from tensordict._printing.summary import PRINT_OPTIONS, PrintedGroup
from tensordict._torch.tensors import base_of
from tensordict._tree import walk

_WIDTH = 80
_INDENT = "    "
_MAX_HTML_ENTRIES = 200


def text(node: Node) -> str:
    """The repr that the print options select."""
    return _compact(node) if PRINT_OPTIONS.value["compact"] else _long(node)


def _compact(node: Node) -> str:
    start = f"{type(node).__name__}({', '.join([*summary.header(node), 'fields='])}"
    fields, exclusive = summary.outline(node), summary.exclusive_outline(node)
    if not exclusive.items:
        return _wrapped(start, fields, ")", "")
    tail = f", exclusive_fields={_one_line(exclusive)})"
    fits = len(start + _one_line(fields) + tail) <= _WIDTH
    *lines, last = _wrapped(start, fields, "", "", force=not fits).split("\n")
    return "\n".join([*lines, _wrapped(f"{last}, exclusive_fields=", exclusive, ")", "")])


def _one_line(token: PrintedGroup | str) -> str:
    if isinstance(token, str):
        return token
    return f"{token.label}{{{', '.join(f'{key}: {_one_line(item)}' for key, item in token.items)}}}"


def _wrapped(
    start: str, token: PrintedGroup | str, end: str, indent: str, force: bool = False
) -> str:
    """Lay out a token between `start` and `end`, breaking it only if its line is too long."""
    line = start + _one_line(token) + end
    if isinstance(token, str) or not token.items or (len(line) <= _WIDTH and not force):
        return line
    lines, deeper = [f"{start}{token.label}{{"], indent + _INDENT
    for count, (key, item) in enumerate(token.items, 1):
        closer = "}" + end if count == len(token.items) else ","
        lines.append(_wrapped(f"{deeper}{key}: ", item, closer, deeper))
    return "\n".join(lines)


def _long(node: Node) -> str:
    options = PRINT_OPTIONS.value
    fields = _long_fields(node, node._keys_()) + [
        f"{key}=None" for key in summary.unset_fields(node)
    ]
    parts = fields if node._is_tensorclass_ else [_braced("fields", fields)]
    lazy = summary.is_bare_stack(node)
    if lazy:
        members = members_of(node)
        extra = [
            f"{position} ->\n"
            + textwrap.indent(",\n".join(_long_fields(members[position], keys)), _INDENT)
            for position, keys in summary.exclusive_keys(node).items()
        ]
        parts.append(_braced("exclusive_fields", extra))
    backing = unwrapped(node)._backing_
    facts = {
        "show_batch_size": f"batch_size={torch.Size(node._shape_)}",
        "show_device": f"device={node._device_}",
        "show_is_shared": f"is_shared={backing is not None and backing.is_shared}",
    }
    parts += [fact for option, fact in facts.items() if options[option]]
    parts += [f"stack_dim={node._stack_dim_}"] if lazy else []
    return f"{type(node).__name__}(\n" + textwrap.indent(",\n".join(parts), _INDENT) + ")"


def _braced(name: str, lines: list[str]) -> str:
    return f"{name}={{\n" + textwrap.indent(",\n".join(lines), _INDENT) + "}"


def _long_fields(node: Node, keys: Iterable[str]) -> list[str]:
    joint = "=" if node._is_tensorclass_ else ": "
    return [key + joint + _long_entry(node, key) for key in summary.ordered(keys, node)]


def _long_entry(node: Node, key: str) -> str:
    entry = node._describe_(key)
    if isinstance(entry, Node):
        return repr(entry) if entry._is_leaf_ else _long(entry)
    if entry.dtype is None:
        return repr(node._read_(key))
    shape = summary.shape_to_show(entry)
    if shape is None:
        known = f"device={entry.device}, dtype={entry.dtype}"
        return f"{type(entry).__name__}(shape=uninitialized, {known})"
    shared = (
        isinstance(entry, Tensor)
        and kind_of(entry).is_regular
        and not entry.is_sparse
        and entry.untyped_storage().is_shared()
    )
    facts = {
        "show_shape": f"shape=torch.Size({list(shape)})",
        "show_field_device": f"device={entry.device}",
        "show_dtype": f"dtype={entry.dtype}",
        "show_field_is_shared": f"is_shared={shared}",
    }
    shown = [fact for option, fact in facts.items() if PRINT_OPTIONS.value[option]]
    details = [] if isinstance(entry, EntryInfo) else _details(entry)
    return f"{walk.class_of(entry).__name__}({', '.join(shown + details)})"


def _details(tensor: Tensor) -> list[str]:
    """The facts that are off by default, each computed only if it is asked for."""
    facts = {
        "show_grad": lambda: f"requires_grad={tensor.requires_grad}",
        "show_is_contiguous": lambda: f"is_contiguous={tensor.is_contiguous()}",
        "show_is_view": lambda: f"is_view={base_of(tensor) is not None}",
        "show_storage_size": lambda: f"storage_size={tensor.untyped_storage().nbytes()}",
        "plain": lambda: _statistics(tensor),
    }
    return [fact() for option, fact in facts.items() if PRINT_OPTIONS.value[option]]  # type: ignore[no-untyped-call]  # The lambdas above.


def _statistics(tensor: Tensor) -> str:
    if tensor.is_meta or tensor.is_complex() or not (kind_of(tensor).is_regular and tensor.numel()):
        return f"numel={tensor.numel()}"
    values = tensor.detach().float()
    return f"mean={values.mean():.4g}, min={values.min():.4g}, max={values.max():.4g}"


def notebook(node: Node) -> str | None:
    """Nested `<details>` elements, or None to let the notebook show the text."""
    if not (PRINT_OPTIONS.value["html"] and PRINT_OPTIONS.value["compact"]):
        return None
    group, exclusive = summary.outline(node), summary.exclusive_outline(node)
    if exclusive.items:
        group.items.append(("exclusive_fields", exclusive))
    title = f"<b>{html.escape(type(node).__name__)}</b> {_faint(', '.join(summary.header(node)))}"
    body = _Page().details(title, group)
    return f'<div style="font-family:monospace;line-height:1.4">{body}</div>'


class _Page:
    """Renders groups until `_MAX_HTML_ENTRIES` entries are shown, over all levels."""

    def __init__(self) -> None:
        self.room = _MAX_HTML_ENTRIES

    def details(self, title: str, group: PrintedGroup) -> str:
        rows = []
        for shown, (key, item) in enumerate(group.items):
            if self.room == 0:
                rows.append(_faint(f"... and {len(group.items) - shown} more"))
                break
            self.room -= 1
            rows.append(self._row(f"{html.escape(key)}: ", item))
        items = "".join(f"<li>{row}</li>" for row in rows)
        listing = f'<ul style="list-style:none;margin:0;padding-left:1.5em">{items}</ul>'
        return f"<details open><summary>{title}</summary>{listing}</details>"

    def _row(self, key: str, item: PrintedGroup | str) -> str:
        if isinstance(item, str):
            return key + _faint(item)
        count = f"{len(item.items)} {'entry' if len(item.items) == 1 else 'entries'}"
        return self.details(key + _faint(f"{item.label} {count}".strip()), item)


def _faint(words: str) -> str:
    return f'<span style="opacity:0.7">{html.escape(words)}</span>'

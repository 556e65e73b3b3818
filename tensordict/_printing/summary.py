"""What a repr shows of a tree, gathered without reading any data."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from tensordict._core import build
from tensordict._core.entries.stacked import holders, is_stack, members_of
from tensordict._core.node import Described, Node, entry_shape, kind_of, unwrapped
from tensordict._core.options import Setting, Switch
from tensordict._tree import walk

# Any: the options are flags, but for sort_keys.
PrintOptions = dict[str, Any]

_LONG_FORM_DEFAULTS: PrintOptions = {
    "show_is_shared": True,
    "show_shape": True,
    "show_field_device": True,
    "show_field_is_shared": True,
    "show_grad": False,
    "show_is_contiguous": False,
    "show_is_view": False,
    "show_storage_size": False,
    "plain": False,
}
_VERBOSE = (
    "show_device",
    "show_dtype",
    "show_is_shared",
    "show_field_device",
    "show_field_is_shared",
)
PRINT_OPTIONS: Setting[PrintOptions] = Setting(
    {"show_batch_size": True, "show_device": True, "show_dtype": True}
    | _LONG_FORM_DEFAULTS
    | {"sort_keys": "alphabetical", "compact": True, "html": True}
)


class set_printoptions(Switch[PrintOptions]):
    """Change how containers print: in a `with` block, as a decorator, or for good with `set()`.

    Args:
        verbose: False hides devices, dtypes and `is_shared`.
        **kwargs: Any option that `get_printoptions` lists. `compact=False` selects the long form,
            as does an option that only the long form has. `sort_keys` is "alphabetical",
            "insertion" or a key function. `html=False` turns the notebook view off.
    """

    def __init__(
        self, *, verbose: bool = True, **kwargs: bool | str | Callable[[str], Any]
    ) -> None:
        unknown = kwargs.keys() - PRINT_OPTIONS.value.keys()
        if unknown:
            raise TypeError(
                f"Unknown print options {sorted(unknown)}: expected some of "
                f"{list(PRINT_OPTIONS.value)}."
            )
        order = kwargs.get("sort_keys", "insertion")
        if order not in ("alphabetical", "insertion") and not callable(order):
            raise ValueError(
                f'sort_keys must be "alphabetical", "insertion" or a function, not {order!r}.'
            )
        implied: PrintOptions = {} if verbose else dict.fromkeys(_VERBOSE, False)
        if kwargs.keys() & _LONG_FORM_DEFAULTS.keys():
            implied["compact"] = False
        super().__init__(PRINT_OPTIONS, implied | kwargs)

    def clone(self) -> Self:
        """Return a new switch with the same options."""
        twin = type(self)()
        twin.mode = dict(self.mode)
        return twin

    def _value(self) -> PrintOptions:
        return PRINT_OPTIONS.value | self.mode


def get_printoptions() -> PrintOptions:
    """Return the current print options."""
    return dict(PRINT_OPTIONS.value)


@dataclass
class PrintedGroup:
    """A container: the text before its braces, and a token or a group for each key."""

    label: str
    items: list[tuple[str, PrintedGroup | str]] = field(default_factory=list)


def ordered(keys: Iterable[str], node: Node) -> list[str]:
    """The keys to show, in the order that the options ask for."""
    hidden = node._hidden_keys_()
    shown = [key for key in keys if key not in hidden]
    order = PRINT_OPTIONS.value["sort_keys"]
    if order == "insertion":
        return shown
    return sorted(shown) if order == "alphabetical" else sorted(shown, key=order)


def unset_fields(node: Node) -> list[str]:
    """The fields that print as None."""
    unset = node._unset_fields_() if node._is_tensorclass_ else []
    return [key for key in unset if key not in node._hidden_keys_()]


def exclusive_keys(node: Node) -> dict[int, list[str]]:
    """The keys that only some members of a lazy stack have, by member."""
    members = members_of(unwrapped(node))
    common = set(node._keys_()) if members else set()
    extra = [[key for key in member._keys_() if key not in common] for member in members]
    return {position: keys for position, keys in enumerate(extra) if keys}


def is_bare_stack(node: Node) -> bool:
    """Say whether a container prints as a lazy stack, and not as a class around one."""
    return is_stack(node) and node._source_ is None


def shape_to_show(entry: Described) -> tuple[object, ...] | None:
    """A jagged tensor shows the name of its ragged size. A lazy parameter has no shape yet."""
    if isinstance(entry, Tensor) and type(entry) is not Tensor:
        if is_lazy(entry):
            return None
        if entry.layout is torch.jagged:
            return tuple(entry.shape)
    return entry_shape(entry)


def sizes(shape: Iterable[object]) -> str:
    """Dimensions as the compact form writes them."""
    return f"[{','.join(map(str, shape))}]"


def header(node: Node) -> list[str]:
    """The facts about a root that come before its fields."""
    options = PRINT_OPTIONS.value
    facts = [f"batch_size={sizes(node._shape_)}"] if options["show_batch_size"] else []
    if node._device_ is not None and options["show_device"]:
        facts.append(f"device={node._device_}")
    if is_bare_stack(node):
        facts.append(f"stack_dim={node._stack_dim_}")
    return facts


def outline(node: Node, label: str = "", keys: Iterable[str] | None = None) -> PrintedGroup:
    """Describe the entries of a container, or just `keys`."""
    items = [(key, _token(node, key)) for key in ordered(keys or node._keys_(), node)]
    return PrintedGroup(
        label, items + [(key, "None") for key in ([] if keys else unset_fields(node))]
    )


def exclusive_outline(node: Node) -> PrintedGroup:
    """Describe the entries that only some members of a lazy stack have."""
    members = members_of(unwrapped(node))
    return PrintedGroup(
        "", [(str(i), outline(members[i], "", keys)) for i, keys in exclusive_keys(node).items()]
    )


def _token(holder: Node, key: str) -> PrintedGroup | str:
    ndim, first = len(holder._shape_), holder
    if is_stack(holder):  # Its first member says what kind of entry it is.
        first = holders(unwrapped(holder))[0]
    entry = model = first._describe_(key)
    if first is not holder and not (isinstance(model, Node) and model._is_leaf_):
        entry = holder._describe_(key)
    if isinstance(entry, Node) and entry._is_leaf_:
        if isinstance(entry, build.meta_data):
            return "MetaData"
        kind = kind_of(entry)
        constant = kind.is_constant(entry)
        return (type(kind.plain(entry)) if constant else build.non_tensor_stack).__name__
    if isinstance(entry, Node):
        name = "" if type(model) is type(build.dense({}, (), None, None)) else type(model).__name__
        return outline(
            entry, name + (sizes(entry._shape_[ndim:]) if len(entry._shape_) > ndim else "")
        )
    if entry.dtype is None:
        return walk.class_of(entry).__name__
    shape, options = shape_to_show(entry), PRINT_OPTIONS.value
    skipped = ndim if kind_of(entry).has_rows else 0
    token = _short(entry.dtype) if options["show_dtype"] else ""
    token += "[uninitialized]" if shape is None else sizes(shape[skipped:])
    elsewhere = holder._device_ is None and entry.device is not None and entry.device.type != "cpu"
    return f"{token}@{entry.device}" if elsewhere and options["show_device"] else token


@functools.cache
def _short(dtype: torch.dtype) -> str:
    words = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
    return re.sub(
        "|".join(words), lambda word: words[word[0]], str(dtype).removeprefix("torch."), count=1
    )

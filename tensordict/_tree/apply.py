"""Calling a function on each leaf, and building a checked container from the results."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from tensordict._core import build, errors
from tensordict._core.keys import as_key
from tensordict._core.node import Entry, N, Node, kind_of, unwrapped
from tensordict._core.types import NO_DEFAULT, IsLeaf, KeyPath, Names, NoDefault, Shape, Value
from tensordict._tree.rebuild import Others, Rebuild
from tensordict._tree.write import coerce


class Application(Rebuild):
    """One call of `apply`. The class attributes are the defaults of its options."""

    shape: Shape | None = None
    device: torch.device | NoDefault | None = NO_DEFAULT
    names: Names | NoDefault = NO_DEFAULT
    default: Value = NO_DEFAULT
    filter_empty: bool | None = None
    call_on_nested: bool = False
    is_leaf: IsLeaf | None = None
    pass_key: bool = False
    nested_keys: bool = False
    only_changes: bool = False  # Whether to leave out what a write back would not change.
    keep_values: bool = True
    keeps_unbatched: bool = True  # With a new batch size, whether `fn` passes them over.
    checked: bool = True

    def __init__(self, fn: Callable[..., Value]) -> None:
        self.fn: Callable[..., Value] = fn

    def run_on_threads(self, node: N, others: Others, count: int) -> N | None:
        """`run`, with the calls spread over threads: one pass starts them, and one collects."""
        fn, waiting = self.fn, deque[Future[Value]]()
        inference, grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

        def call(*args: Value) -> Value:
            with torch.inference_mode(inference), torch.set_grad_enabled(grad):  # Per thread.
                return fn(*args)

        with ThreadPoolExecutor(count) as pool:
            self.fn = lambda *args: waiting.append(pool.submit(call, *args))
            keeps_class, self.keeps_class = self.keeps_class, False
            self.run(node, others)
            self.fn, self.keeps_class = lambda *_: waiting.popleft().result(), keeps_class
            return self.run(node, others)

    def for_plain(self, node: Node, others: Others) -> Callable[..., Tensor] | None:
        return None if self.pass_key else self.fn

    def leaf(self, holder: Node, path: KeyPath, entry: Entry, others: Others) -> Value:
        if isinstance(entry, Node):
            if not self._is_called(entry, path):
                return self._carried(entry) if self.keep_values else None
        elif self.shape is not None and self.keeps_unbatched and not kind_of(entry).has_rows:
            return entry
        return self._call(path, entry, others)

    def child(self, holder: Node, path: KeyPath, entry: Node, others: Others) -> Value:
        if (self.call_on_nested or self.is_leaf) and self._is_called(entry, path):
            return self._call(path, entry, others)
        return self.run(entry, [self.below(o, path) for o in others] if others else (), path)

    def container(
        self, node: Node, entries: dict[str, Value], others: Others, path: KeyPath
    ) -> Node | None:
        shape = node._shape_ if self.shape is None else self.shape
        device = node._device_ if self.device is NO_DEFAULT else self.device
        names = node._names_ if self.shape is None else None
        if self.names is not NO_DEFAULT:
            names = self.names and (self.names + (None,) * len(shape))[: len(shape)]
        if self.only_changes and (store := unwrapped(node))._is_dense_:
            entries = {k: value for k, value in entries.items() if value is not store._entries_[k]}
        result = build.dense(entries, shape, device, names)
        for key in coerce.unsure_keys(result):
            value = entries[key]
            if value is None:
                del entries[key]
            elif self.checked or not isinstance(value, (Tensor, Node)):
                entries[key] = _admitted(result, key, value, path)
        emptied = self.filter_empty is None and not entries and len(node._keys_()) > 0
        return None if emptied or (self.filter_empty and not entries) else result

    def stack(self, node: Node, others: Others, path: KeyPath) -> Node | None:
        if self.shape is not None:
            return self.level(node, others, path)
        given, dim = self.names, node._stack_dim_
        if given is NO_DEFAULT:
            return super().stack(node, others, path)
        self.names = given and given[:dim] + given[dim + 1 :]
        result = super().stack(node, others, path)
        self.names = given
        if result is not None:
            result._set_layout_(result._shape_, result._device_, given and (given + (None,) * dim))
        return result

    def alone(self, leaf: N) -> N:
        return coerce.shallow_copy(leaf)

    def below(self, other: Value, path: KeyPath) -> Value:
        if isinstance(other, Node):
            entry = other._entries_.get(path[-1])
        else:
            entry = other.get(path[-1]) if isinstance(other, dict) else None
        if entry is not None:
            return entry
        if self.default is NO_DEFAULT:
            keys = other._keys_() if isinstance(other, Node) else ()
            raise errors.missing_key(path[-1], "the other container", keys, path[:-1])
        return self.default

    def _carried(self, values: Node) -> Node | None:
        kept, shape = kind_of(values).carried(values, self.shape), self.shape
        # Such a call picks a few tensors for another batch size, and never asked for the text.
        if self.filter_empty and shape is not None and kept._shape_[: len(shape)] != shape:
            return None
        return kept

    def _is_called(self, entry: Node, path: KeyPath) -> bool:
        whole = self.call_on_nested and len(path) == 1
        return whole or (self.is_leaf is not None and self.is_leaf(type(entry)))

    def _call(self, path: KeyPath, entry: Entry, others: Others) -> Value:
        operands = [self.below(other, path) for other in others]
        if self.pass_key:
            return self.fn(as_key(path) if self.nested_keys else path[-1], entry, *operands)
        return self.fn(entry, *operands)


def _admitted(result: Node, key: str, value: Value, path: KeyPath) -> Entry:
    try:
        return coerce.admit(result, key, value)
    except RuntimeError as error:
        errors.place_under(
            error, path, " If the function changes it, pass batch_size=... to apply()."
        )
        raise

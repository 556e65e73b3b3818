"""Asserting that two containers hold the same."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tensordict._core.entries.cells import same_value
from tensordict._core.entries.stacked import is_stack, member_part
from tensordict._core.errors import show_key, show_place
from tensordict._core.keys import NestedKey, unravel_key_to_tuple
from tensordict._core.node import Entry, Node, kind_of
from tensordict._core.types import KeyPath
from tensordict._math import pairwise
from tensordict._tree import walk


def assert_close(
    actual: Node,
    expected: Node,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
    intersection: bool = False,
    msg: str = "",
    prefix: NestedKey = (),
    *,
    strict: bool = False,
) -> bool:
    """Check two containers leaf by leaf with `torch.testing.assert_close`, and return True.

    By default only the keys and the tensors are compared. Pass `strict=True` to compare the rest.

    Args:
        actual: The container under test.
        expected: What it should hold.
        rtol: The relative tolerance. Give both tolerances, or neither for torch's defaults.
        atol: The absolute tolerance.
        equal_nan: Whether NaN matches NaN.
        intersection: Whether to skip the keys that only one side has.
        msg: Text to add to the error.
        prefix: A key to put before those that the error names.
        strict: Also compare non-tensor values and, at every level, classes and batch sizes.

    Raises:
        AssertionError: Two leaves differ in value, shape, dtype or device.
        KeyError: The keys differ.
    """
    if not (isinstance(actual, Node) and isinstance(expected, Node)):
        raise TypeError(
            f"assert_close() compares two containers, but got a {type(actual).__name__} and a "
            f"{type(expected).__name__}. For tensors, use torch.testing.assert_close()."
        )
    # All are paired first, so that a missing key is reported before a wrong value.
    pairs = list(_pairs(actual, expected, intersection, unravel_key_to_tuple(prefix)))
    try:
        for pair in pairs:
            if isinstance(pair.found, Tensor) and isinstance(pair.wanted, Tensor):
                _check_tensors(pair.path, pair.found, pair.wanted, rtol, atol, equal_nan)
            elif strict and isinstance(pair.found, Node) and isinstance(pair.wanted, Node):
                _check_nodes(pair.path, pair.found, pair.wanted, equal_nan)
    except AssertionError as error:
        raise AssertionError(f"{error}\n{msg}".strip()) from None
    return True


class _Pair(NamedTuple):
    path: KeyPath
    found: Entry
    wanted: Entry


def _pairs(actual: Entry, expected: Entry, intersection: bool, path: KeyPath) -> Iterator[_Pair]:
    """The entries to compare, each container before its own. It raises if the trees differ."""
    first, second = walk.as_child(actual), walk.as_child(expected)
    if isinstance(actual, Tensor) != isinstance(expected, Tensor) or (first is None) != (
        second is None
    ):
        raise AssertionError(
            f"key {show_key(path)} does not match: it holds a {type(actual).__name__}, but a "
            f"{type(expected).__name__} was expected."
        )
    yield _Pair(path, actual, expected)
    if first is None or second is None:
        return
    stack = first if is_stack(first) else second
    if is_stack(stack) and first._shape_ == second._shape_:
        for position in range(stack._shape_[stack._stack_dim_]):
            parts = [member_part(side, stack, position) for side in (first, second)]
            yield from _pairs(parts[0], parts[1], intersection, path)
        return
    ours, theirs = first._read_all_(), second._read_all_()
    for key in [*ours, *[key for key in theirs if key not in ours]]:
        if key in ours and key in theirs:
            yield from _pairs(ours[key], theirs[key], intersection, (*path, key))
        elif not intersection:
            advice = "Pass intersection=True to compare the shared keys."
            raise pairwise.one_sided((*path, key), key not in ours, advice)


def _check_tensors(
    path: KeyPath,
    found: Tensor,
    wanted: Tensor,
    rtol: float | None,
    atol: float | None,
    equal_nan: bool,
) -> None:
    if (rtol is None) == (atol is None) and _identical(found, wanted):
        return  # It takes a fiftieth of the time. torch reports a single tolerance below.
    by_rows = not (kind_of(found).is_regular or kind_of(wanted).is_regular)
    sides = (found.unbind(), wanted.unbind()) if by_rows else (found, wanted)
    try:
        torch.testing.assert_close(*sides, rtol=rtol, atol=atol, equal_nan=equal_nan)
    except AssertionError as error:
        raise AssertionError(f"key {path} does not match. {error}") from None


def _identical(found: Tensor, wanted: Tensor) -> bool:
    facts = [
        (t.dtype, t.device, t.layout, kind_of(t).is_regular, t.is_meta) for t in (found, wanted)
    ]
    usual = (found.dtype, found.device, torch.strided, True, False)
    return facts[0] == facts[1] == usual and torch.equal(found, wanted)


def _check_nodes(path: KeyPath, found: Node, wanted: Node, equal_nan: bool) -> None:
    place = show_place(path)
    if found._shape_ != wanted._shape_:
        raise AssertionError(
            f"The batch size{place} is {list(found._shape_)}, but {list(wanted._shape_)} was "
            "expected."
        )
    if found._is_leaf_:
        columns = [kind_of(side).elements(side) for side in (found, wanted)]
        for row, (ours, theirs) in enumerate(zip(*columns, strict=True)):
            both_nan = all([isinstance(x, float) and x != x for x in (ours, theirs)])
            if not (same_value(ours, theirs) or (equal_nan and both_nan)):
                raise AssertionError(
                    f"Element {row}{place} is {ours!r:.200}, but {theirs!r:.200} was expected."
                )
    elif type(found) is not type(wanted):
        raise AssertionError(
            f"The class{place} is {type(found).__name__}, but {type(wanted).__name__} was expected."
        )

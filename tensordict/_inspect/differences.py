"""`diff`: every way in which two containers differ."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from tensordict._api.collection import TensorCollection
from tensordict._core.entries.cells import same_value
from tensordict._core.entries.stacked import is_stack
from tensordict._core.errors import show_key
from tensordict._core.index import along
from tensordict._core.node import Entry, EntryInfo, Node, as_child, entry_shape, kind_of
from tensordict._core.types import KeyPath, Shape
from tensordict._inspect import pieces
from tensordict._inspect.pieces import ElementRun, Members, Piece

DifferenceKind: TypeAlias = Literal[
    "key", "class", "batch_size", "names", "device", "dtype", "shape", "values"
]
_MAX_PRINTED = 50


class Difference(NamedTuple):
    """One way in which two containers differ.

    Attributes:
        key: Where, as a tuple. It is empty for the containers themselves.
        kind: One of key, class, batch_size, names, device, dtype, shape and values.
        message: How, in words.
    """

    key: KeyPath
    kind: DifferenceKind
    message: str

    def __str__(self) -> str:
        return f"{show_key(self.key) if self.key else 'the container'}: {self.message}"


class Differences(list[Difference]):
    """The list that `diff` returns, which prints one difference a line."""

    def __repr__(self) -> str:
        lines = [str(difference) for difference in self[:_MAX_PRINTED]]
        if len(self) > _MAX_PRINTED:
            lines.append(f"... and {len(self) - _MAX_PRINTED} more")
        return "\n".join(lines) or "No differences."


def diff(
    a: TensorCollection, b: TensorCollection, /, *, rtol: float = 0.0, atol: float = 0.0
) -> Differences:
    """List every difference of two containers: in values, text, keys, layout and class.

    The list is empty if they agree. NaN matches NaN, and the order of keys does not count. Data on
    disk is read a block at a time.

    Args:
        a: The first container.
        b: The second.
        rtol: Floating-point values agree if `abs(a - b) <= atol + rtol * abs(b)`. Integers must
            be equal, so that no tolerance hides a wrong id.
        atol: See `rtol`.
    """
    first, second = pieces.require_container("diff", a), pieces.require_container("diff", b)
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if not isinstance(tolerance, (int, float)):
            raise TypeError(f"{name} must be a number, but got {tolerance!r}.")
        if not tolerance >= 0:
            raise ValueError(f"{name} must be zero or more, but got {tolerance!r}.")
    comparison = _Comparison(rtol, atol)
    comparison.containers((), first, second, ())
    return comparison.result()


@dataclass
class _Tally:
    """The values of one leaf that differ: how many, the first, and by how much at most."""

    index: Shape
    pair: str
    count: int = 0
    largest: float = 0.0


class _Comparison:
    """Collects differences. What several members of a lazy stack share is listed once."""

    def __init__(self, rtol: float, atol: float) -> None:
        self.rtol, self.atol = rtol, atol
        self._found: dict[tuple[KeyPath, DifferenceKind], str | _Tally] = {}
        self._compared: defaultdict[KeyPath, int] = defaultdict(int)

    def result(self) -> Differences:
        return Differences(
            Difference(path, kind, found if isinstance(found, str) else self._told(path, found))
            for (path, kind), found in self._found.items()
        )

    def _told(self, path: KeyPath, tally: _Tally) -> str:
        total = self._compared[path]
        if not tally.index:
            return tally.pair
        gap = f", by up to {tally.largest:.3g}" if tally.largest else ""
        first = f"first at {pieces.show_index(tally.index)}: {tally.pair}"
        return f"{tally.count} of {total} values differ{'s' * (tally.count == 1)}{gap}; {first}"

    def _note(self, path: KeyPath, kind: DifferenceKind, message: str, members: Members) -> None:
        place = f" (in member {', '.join(str(m.position) for m in members)})" if members else ""
        self._found.setdefault((path, kind), message + place)

    def _differ(
        self, path: KeyPath, kind: DifferenceKind, a: object, b: object, members: Members
    ) -> None:
        """Note a fact about the two sides, if it is not the same."""
        if a != b:
            shown = [list(fact) if isinstance(fact, tuple) else fact for fact in (a, b)]
            self._note(path, kind, f"{kind.replace('_', ' ')} {shown[0]} != {shown[1]}", members)

    # Containers.

    def containers(self, path: KeyPath, a: Node, b: Node, members: Members) -> None:
        if type(a) is not type(b):
            names = [type(side).__name__ for side in (a, b)]
            if names[0] == names[1]:
                names = [f"{type(x).__module__}.{type(x).__qualname__}" for x in (a, b)]
            self._note(path, "class", f"class {names[0]} != {names[1]}", members)
        if (a._shape_, a._names_, a._device_) != (b._shape_, b._names_, b._device_):
            self._differ(path, "batch_size", a._shape_, b._shape_, members)
            self._differ(path, "names", a._names_, b._names_, members)
            self._differ(path, "device", a._device_, b._device_, members)
        self._contents(path, a, b, members)

    def _contents(self, path: KeyPath, a: Node, b: Node, members: Members) -> None:
        stack = a if is_stack(a) else b
        if is_stack(stack) and a._shape_ == b._shape_:
            for member in pieces.members_of(stack):
                row = along(member.dim, member.position, a._shape_)
                self._contents(path, a._index_(row), b._index_(row), (*members, member))
            return
        ours, theirs = a._describe_all_(), b._describe_all_()
        for key, left in ours.items():
            right = theirs.get(key)
            if right is None:
                self._note((*path, key), "key", "only in the first", members)
            elif type(left) is Tensor and type(right) is Tensor and _identical(left, right):
                if members:  # Another member may differ, and is then counted among all.
                    self._compared[*path, key] += left.numel()
            else:
                sides = Piece(a, key, left, members), Piece(b, key, right, members)
                self._entries((*path, key), *sides)
        for key in theirs:
            if key not in ours:
                self._note((*path, key), "key", "only in the second", members)

    # Leaves.

    def _entries(self, path: KeyPath, a: Piece, b: Piece) -> None:
        left, right, members = a.described, b.described, a.members
        ours, theirs = as_child(left), as_child(right)
        if ours is not None and theirs is not None:
            self.containers(path, ours, theirs, members)
        elif _what(left) != _what(right):
            self._note(path, "class", f"{_what(left)} != {_what(right)}", members)
        elif self._same_shape(path, left, right, members):
            by_rows = not (kind_of(left).is_regular and kind_of(right).is_regular)
            for first, second in zip(
                pieces.blocks(a, by_rows), pieces.blocks(b, by_rows), strict=True
            ):
                self._blocks(path, first, second, members)

    def _same_shape(
        self, path: KeyPath, a: Entry | EntryInfo, b: Entry | EntryInfo, members: Members
    ) -> bool:
        """Compare all but the values, and say whether those can be compared too."""
        shapes = entry_shape(a), entry_shape(b)
        if not (isinstance(a, Node) or isinstance(b, Node)) and a.dtype is not None:
            devices = [side.device or torch.device("cpu") for side in (a, b)]
            self._differ(path, "dtype", a.dtype, b.dtype, members)
            self._differ(path, "device", devices[0], devices[1], members)
            if torch.device("meta") in devices:
                self._differ(path, "shape", *shapes, members)
                return False
        ragged = -1 in shapes[0] + shapes[1] and shapes[0][:1] == shapes[1][:1]
        if not ragged:  # Otherwise each row is compared by itself.
            self._differ(path, "shape", *shapes, members)
        return ragged or shapes[0] == shapes[1]

    def _blocks(self, path: KeyPath, a: ElementRun, b: ElementRun, members: Members) -> None:
        if a.shape != b.shape:
            message = f"row {a.row[0]} has shape {list(a.shape)} != {list(b.shape)}"
            self._note(path, "shape", message, members)
            return
        self._compared[path] += math.prod(a.shape)
        if isinstance(a.values, Tensor) and isinstance(b.values, Tensor):
            found = self._tensors(a.values, b.values)
        else:
            found = self._objects(list(a.values), list(b.values))
        for position, pair, count, largest in found:
            index = pieces.placed(a.locate(position), members)
            tally = self._found.setdefault((path, "values"), _Tally(index, pair))
            assert isinstance(tally, _Tally)
            tally.index, tally.pair = min((tally.index, tally.pair), (index, pair))
            tally.count, tally.largest = tally.count + count, max(tally.largest, largest)

    def _tensors(self, a: Tensor, b: Tensor) -> Iterator[tuple[int, str, int, float]]:
        """If any values differ: the first position and pair, how many, and the largest gap."""
        if _identical(a, b):
            return
        b = b.to(a.device)
        left, right = _comparable(a, b)
        inexact = [side.is_floating_point() or side.is_complex() for side in (a, b)]
        if any(inexact):
            tolerances = (self.rtol, self.atol) if all(inexact) else (0.0, 0.0)
            wrong = ~torch.isclose(left, right, *tolerances, equal_nan=True)
        else:
            wrong = left != right
        if count := int(wrong.sum()):
            position = pieces.first_true(wrong)
            wide = torch.complex128 if left.is_complex() else torch.float64
            gaps = (left[wrong].cpu().to(wide) - right[wrong].cpu().to(wide)).abs()
            largest = gaps.nan_to_num(0.0, math.inf).max().item() * (a.dtype is not torch.bool)
            pair = _numbers(*[side.reshape(-1)[position].item() for side in (a, b)])
            yield position, pair, count, largest

    def _objects(self, a: list[object], b: list[object]) -> Iterator[tuple[int, str, int, float]]:
        pairs = enumerate(zip(a, b, strict=True))
        wrong = [at for at, (x, y) in pairs if x is not y and not self._same_object(x, y)]
        if wrong:
            yield wrong[0], _texts(a[wrong[0]], b[wrong[0]]), len(wrong), 0.0

    def _same_object(self, a: object, b: object) -> bool:
        if isinstance(a, float) and isinstance(b, float):
            is_near = math.isfinite(b) and abs(a - b) <= self.atol + self.rtol * abs(b)
            return a == b or is_near or (math.isnan(a) and math.isnan(b))
        return same_value(a, b)


def _identical(a: Tensor, b: Tensor) -> bool:
    """The quick test of two plain tensors. After a no, the general code has the last word."""
    try:
        return a.dtype is b.dtype and torch.equal(a, b)
    except RuntimeError:  # They are on two devices, or nested, sparse or without data.
        return False


def _what(entry: Entry | EntryInfo) -> str:
    if as_child(entry) is not None:
        return f"a {type(entry).__name__}"
    if not kind_of(entry).is_tensor:
        return "non-tensor data"
    return "a tensor" if kind_of(entry).has_rows else "an unbatched tensor"


def _comparable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one dtype that holds the values of each. torch would promote an int64 to bfloat16."""
    if a.dtype is b.dtype:
        exact = a.dtype is torch.uint64  # A float64 would round it.
        return (a, b) if exact else (pieces.computable(a), pieces.computable(b))
    a, b = pieces.computable(a).cpu(), pieces.computable(b).cpu()
    dtype = torch.float64 if a.is_floating_point() or b.is_floating_point() else torch.int64
    dtype = torch.complex128 if a.is_complex() or b.is_complex() else dtype
    return a.to(dtype), b.to(dtype)


def _numbers(a: complex, b: complex) -> str:
    """Two numbers, with as few digits as tell them apart."""
    texts = []
    for digits in (6, 9, 17):
        texts = [f"{x}" if isinstance(x, int) else f"{x:.{digits}g}" for x in (a, b)]
        if texts[0] != texts[1]:
            break
    return " != ".join(texts)


def _texts(a: object, b: object) -> str:
    """Two objects. Long texts are shown from shortly before they part."""
    if isinstance(a, str) and isinstance(b, str):
        shared = next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), None)
        start = (min(len(a), len(b)) if shared is None else shared) - 20
        a, b = (f"...{a[start:]}", f"...{b[start:]}") if start > 10 else (a, b)
    return f"{pieces.brief(a, 60)} != {pieces.brief(b, 60)}"

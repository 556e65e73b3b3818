"""The rules for operations that run without complaint and compute the wrong thing."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from tensordict._core.node import kind_of
from tensordict._core.types import Shape
from tensordict._dry_run.checks import operations
from tensordict._dry_run.checks.operations import Operation
from tensordict._dry_run.checks.problems import Part, Problem, listed
from tensordict._dry_run.inputs.sizes import Sizes
from tensordict._dry_run.inputs.survey import Survey

# Integers that stay small, so that any floating-point dtype holds them.
_FLAGS = re.compile(r"mask|done|terminat|truncat|valid|flag|(^|_)(is|has)_")
_MAKES_IDS = {"argmax", "argmin", "argsort", "multinomial"}
_MAKES_FLAGS = {"one_hot", "sign", "zeros_like", "ones_like", "new_zeros", "new_ones"}
_POSITIONS = object()  # The origin of every range, as in `rows[:, None] - columns`.
_WIDE_INTEGERS = (torch.int64, torch.int32, torch.int16)


class History(NamedTuple):
    """What the rules remember of how a tensor came about.

    Attributes:
        origin: The same for the parts of one tensor, and for what is computed from them alone.
        new_axis: Whether the code gave it a dimension of size 1 on purpose.
        ids: What to call it, if it holds integers of any size.
        merged: For each size that a reshape made of several, those sizes in their order.
    """

    origin: object
    new_axis: bool = False
    ids: str = ""
    merged: Mapping[int, Shape] = {}


class Rules:
    """Judges each operation of one run."""

    def __init__(self, survey: Survey, sizes: Sizes) -> None:
        self.survey, self.sizes = survey, sizes
        self._histories: dict[int, tuple[weakref.ref[Tensor], History]] = {}

    def add_argument(self, name: str, tensor: Tensor) -> None:
        """Note a tensor that the run starts from."""
        is_ids = tensor.dtype in _WIDE_INTEGERS and not _FLAGS.search(name)
        self._remember(tensor, History(object(), ids=f"`{name}`" if is_ids else ""))

    def judge(self, call: Operation, results: list[Tensor]) -> Problem | None:
        """Learn from an operation that has run, and say what is wrong with it, if anything."""
        if call.name in ("arange", "linspace") and results:
            self._remember(results[0], History(_POSITIONS))
            return None
        if not call.tensors or not all(kind_of(t).is_regular for t in (*call.tensors, *results)):
            return None
        problem = None
        if call.name in operations.WRITING:
            problem = self._write(call)
        elif results and call.name in operations.BROADCASTING:
            problem = self._broadcast(call) or self._misaligned(call)
        elif call.name.endswith(("entropy", "_loss", "_logits")) or call.name == "gather":
            problem = self._misaligned(call)
        elif results and call.name in operations.RESHAPING:
            problem = self._reshape(call.tensors[0], tuple(results[0].shape))
        elif results and call.name in operations.CASTING:
            sources = call.tensors if isinstance(call.arguments[0], (list, tuple)) else None
            problem = self._cast(sources or call.tensors[:1], results[0].dtype)
        for result in results:
            if not any(result is tensor for tensor in call.tensors):
                self._remember(result, self._derived(call, result))
        return problem

    # Histories.

    def _history(self, tensor: Tensor) -> History:
        held, history = self._histories.get(id(tensor), (None, None))
        if held is None or history is None or held() is not tensor:
            return self._remember(tensor, History(object()))
        return history

    def _remember(self, tensor: Tensor, history: History) -> History:
        self._histories[id(tensor)] = weakref.ref(tensor), history
        return history

    def _derived(self, call: Operation, result: Tensor) -> History:
        pasts = [self._history(tensor) for tensor in call.tensors]
        first, shape = call.tensors[0], tuple(result.shape)
        is_part = result.numel() >= first.numel() or call.name in operations.SELECTING
        one_origin = is_part and all(past.origin is pasts[0].origin for past in pasts)
        # An index tensor chooses values, and does not become them.
        chooses = call.name in ("getitem", "gather", "index_select", "take_along_dim")
        sources = pasts[:1] if chooses else pasts
        inserts = call.name in ("unsqueeze", "getitem", "view", "reshape", "expand")
        new_axis = (inserts and shape.count(1) > tuple(first.shape).count(1)) or any(
            past.new_axis and 1 in shape for past in sources
        )
        ids = ""
        if result.dtype in _WIDE_INTEGERS and call.name not in _MAKES_FLAGS:
            ids = next((past.ids for past in sources if past.ids), "")
            ids = ids or (f"the result of `{call.name}`" if call.name in _MAKES_IDS else "")
        merged = {size: parts for past in pasts for size, parts in past.merged.items()}
        if call.name in operations.RESHAPING:
            merged |= _groups(shape, tuple(first.shape))
        elif call.name in ("getitem", "index_select") and len(pasts) > 1:
            merged = {}  # The rows were shuffled.
        kept = {size: parts for size, parts in merged.items() if size in shape}
        return History(pasts[0].origin if one_origin else object(), new_axis, ids, kept)

    def _names(self, size: int) -> list[str]:
        return [name for name, known in self.sizes.known.items() if known == size]

    # The rules.

    def _broadcast(self, call: Operation) -> Problem | None:
        """Operands of different rank whose result has a dimension more often than any of them."""
        shapes = call.shapes
        if len({len(shape) for shape in shapes}) < 2 or operations.clash(shapes):
            return None
        result = operations.broadcast(shapes)
        doubled = [
            size
            for size in result
            if size > 1 and result.count(size) > max(1, *[shape.count(size) for shape in shapes])
        ]
        if not doubled or len(self._names(doubled[0])) > 1 or self._means_pairs(call, doubled[0]):
            return None
        involved = list(dict.fromkeys(shape for shape in shapes if doubled[0] in shape))
        parts: list[Part] = [f"`{call.name}` broadcasts ", *listed(involved), " to ", result]
        if call.verb:
            parts = [shapes[0], f" {call.verb} ", shapes[1], " broadcasts to ", result]
        first_is_longer = len(involved[0]) > len(involved[-1])
        parts.append(
            "; squeeze the first or unsqueeze the second"
            if first_is_longer
            else "; unsqueeze the first or squeeze the second"
        )
        suspect = None if self._names(doubled[0]) else doubled[0]
        return Problem("broadcast", tuple(parts), suspect=suspect)

    def _means_pairs(self, call: Operation, size: int) -> bool:
        """Say whether this is an idiom for all pairs, such as `x[:, None] - x`."""
        tensors = [tensor for tensor in call.tensors if size in tensor.shape]
        pasts = [self._history(tensor) for tensor in tensors]
        if not any(past.new_axis for past in pasts):
            return False
        is_vectors = min(tensor.ndim for tensor in tensors) == 2 and "loss" not in call.name
        return (
            call.name in operations.COMPARISONS
            or (is_vectors and len({tensor.shape[-1] for tensor in tensors}) == 1)
            or all(past.origin is pasts[0].origin for past in pasts)
            or not any(tensor.is_floating_point() for tensor in tensors)
            or any(name in self.survey.repeated for name in self._names(size))
        )

    def _reshape(self, source: Tensor, new: Shape) -> Problem | None:
        """A reshape that moves a dimension, which mixes up its values."""
        old = tuple(source.shape)
        if math.prod(old) != math.prod(new) or 0 in old:
            return None  # A view as another dtype.
        advice = "; to move a dimension, use transpose or permute"
        for size, parts in _groups(old, new).items():
            before = self._history(source).merged.get(size, parts)
            if before != parts and sorted(before) == sorted(parts):
                message = ("a size that was flattened from ", before, " is split into ", parts)
                advice = "; split it in the same order, and then transpose"
                return Problem("reshape", (*message, advice), suspect=size)
        moved = [size for size in old if size > 1 and size in new and _moves(size, old, new)]
        moved = [size for size in moved if len(self._names(size)) < 2]
        if not moved:
            return None
        named = [size for size in moved if self._names(size)]
        reorders = sorted(n for n in old if n > 1) == sorted(n for n in new if n > 1)
        # Where sizes are also split or merged, a fixed size could meet another by chance.
        free = [n for n in named if self._names(n)[0] not in self.survey.fixed]
        suspect = None if reorders and named else (free or named or moved)[0]
        words = ("a reshape from ", old, " to ", new, " mixes up the values", advice)
        return Problem("reshape", words, suspect=suspect)

    def _misaligned(self, call: Operation) -> Problem | None:
        """Operands that were flattened from the same dimensions, each in its own order."""
        orders: dict[int, Shape] = {}
        for tensor in call.tensors:
            for size, parts in self._history(tensor).merged.items():
                other = orders.setdefault(size, parts)
                if other != parts and sorted(other) == sorted(parts):
                    start = f"`{call.name}` pairs up values that were flattened from "
                    advice = "; transpose one of them before flattening it"
                    return Problem("reshape", (start, other, " and ", parts, advice), suspect=size)
        return None

    def _cast(self, sources: list[Tensor], dtype: torch.dtype) -> Problem | None:
        """Integers that become floats of 16 bits or fewer."""
        if not dtype.is_floating_point or dtype.itemsize > 2:
            return None
        ids = next((past.ids for past in map(self._history, sources) if past.ids), "")
        if not ids:
            return None
        exact = int(2 / torch.finfo(dtype).eps)
        message = (
            f"the integers of {ids} are cast to {dtype}, which rounds those above {exact}; cast "
            "only the floating-point tensors, as to(dtype, floating_only=True) does"
        )
        return Problem("lossy-cast", (message,))

    def _write(self, call: Operation) -> Problem | None:
        """A write that drops fractions, or rounds integers."""
        target = call.tensors[0]
        value = call.arguments[-1] if call.name == "setitem" else call.tensors[-1]
        if not isinstance(value, Tensor) or value is target:
            return None
        if target.dtype not in _WIDE_INTEGERS or not value.is_floating_point():
            return self._cast([value], target.dtype)
        if torch.equal(value, value.round()):
            return None
        message = (
            f"{value.dtype} values lose their fractions when written into a tensor of "
            f"{target.dtype}; give that tensor a floating-point dtype, or round them first"
        )
        return Problem("lossy-cast", (message,))


def _moves(size: int, old: Shape, new: Shape) -> bool:
    """Say whether a size lies after another number of elements than it did."""

    def starts(shape: Shape) -> set[int]:
        return {math.prod(shape[:at]) for at, found in enumerate(shape) if found == size}

    return not starts(old) & starts(new)


def _groups(coarse: Shape, fine: Shape) -> dict[int, Shape]:
    """For each size of `coarse` that is exactly several neighbours in `fine`, those sizes."""
    groups, rest = {}, [size for size in fine if size > 1]
    for size in coarse:
        parts: list[int] = []
        while rest and math.prod(parts) < size:
            parts.append(rest.pop(0))
        if math.prod(parts) != size:
            break
        if len(parts) > 1:
            groups[size] = tuple(parts)
    return groups

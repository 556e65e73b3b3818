"""One call of a torch function, and the families that the rules tell apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from tensordict._core.node import kind_of
from tensordict._core.types import Shape

# fmt: off
ARITHMETIC = {
    "add": "plus", "sub": "minus", "subtract": "minus", "mul": "times", "multiply": "times",
    "div": "over", "divide": "over", "truediv": "over", "true_divide": "over", "floordiv": "over",
    "floor_divide": "over", "mod": "modulo", "remainder": "modulo", "pow": "to the power of",
}
COMPARISONS = {
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "&", "or": "|",
    "xor": "^", "logical_and": "&", "logical_or": "|", "logical_xor": "^", "bitwise_and": "&",
    "bitwise_or": "|", "isclose": "close to",
}
SELECTING = {"getitem", "select", "narrow", "unbind", "split", "chunk", "diagonal"}
BROADCASTING = {
    *ARITHMETIC, *COMPARISONS, "where", "maximum", "minimum", "max", "min", "clamp", "clip", "lerp",
    "addcmul", "addcdiv", "atan2", "hypot", "logaddexp", "xlogy", "masked_fill", "mse_loss",
    "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "broadcast_tensors",
    "cosine_similarity", "pairwise_distance",
}
RESHAPING = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel"}
CASTING = {"to", "type", "type_as", "half", "bfloat16", "cat", "concat", "stack", "as_tensor"}
WRITING = {"setitem", "copy", "index_put"}
# fmt: on


class Operation(NamedTuple):
    """A call, under one name for its function, method, operator and in-place forms."""

    name: str
    tensors: list[Tensor]
    arguments: Sequence[object]

    @property
    def shapes(self) -> list[Shape]:
        """The shapes of its dense tensors."""
        return [tuple(tensor.shape) for tensor in self.tensors if kind_of(tensor).is_regular]

    @property
    def verb(self) -> str | None:
        """The word that stands between its two operands, if it is an operator."""
        binary = len(self.tensors) == 2
        return (ARITHMETIC.get(self.name) or COMPARISONS.get(self.name)) if binary else None


def operation(
    function: Callable[..., object], arguments: Sequence[object], keywords: Mapping[str, object]
) -> Operation:
    """Describe a call."""
    written = getattr(function, "__name__", "")
    name, tensors = written.strip("_"), tensors_in([*arguments, *keywords.values()])
    if written.startswith("__") and name not in BROADCASTING and name[1:] in BROADCASTING:
        name, tensors = name[1:], tensors[::-1] if name[0] == "r" else tensors  # As in `__rsub__`.
    return Operation(name, tensors, arguments)


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """The tensors among some values, and in their lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """The shape that these broadcast to, if they do. torch's own function imports SymPy."""
    rank = max(map(len, shapes), default=0)
    return tuple([max(s[-at] for s in shapes if len(s) >= at) for at in range(rank, 0, -1)])


def clash(shapes: Sequence[Shape]) -> tuple[int, int] | None:
    """The last two sizes that keep these shapes from broadcasting, if any do."""
    for at in range(1, max(map(len, shapes), default=0) + 1):
        sizes = list(dict.fromkeys(s[-at] for s in shapes if len(s) >= at and s[-at] != 1))
        if len(sizes) > 1:
            return sizes[0], sizes[1]
    return None

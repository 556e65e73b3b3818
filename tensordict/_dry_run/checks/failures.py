"""Putting an exception into words: which operation refused which shapes, and what to do."""

from __future__ import annotations

import re

from tensordict._core.types import Shape
from tensordict._dry_run.checks import operations
from tensordict._dry_run.checks.operations import Operation
from tensordict._dry_run.checks.problems import Code, Part, Problem, listed
from tensordict._typed.errors import FieldTypeError

_DTYPE = re.compile(
    r"dtype|scalar type|bool tensor|implemented for '|can't be cast|must be long|Input type|"
    r"boolean|Found type",
    re.IGNORECASE,
)
_SHAPE = re.compile(r"shape|size|dimension|\bdim\b|out of (range|bounds)", re.IGNORECASE)
_MAX_LENGTH = 400


def explain(error: BaseException, call: Operation | None) -> Problem:
    """The problem behind an exception, which `call` raised if it is not None."""
    text = first_lines(error)
    if call is not None and call.shapes:
        if _DTYPE.search(text):
            dtypes = " and ".join(dict.fromkeys(str(tensor.dtype) for tensor in call.tensors))
            message = f"`{call.name}` does not take {dtypes} here, so cast first: {text}"
            return Problem("dtype", (message,), firm=True)
        if (known := _known_failure(call)) is not None:
            return Problem("shape", tuple(known), mixes_up=True)
        parts = (f"`{call.name}` fails on ", *listed(call.shapes[:4]), f": {text}")
        return Problem("shape" if _SHAPE.search(text) else "exception", parts)
    code: Code = "shape" if _SHAPE.search(text) else "exception"
    if isinstance(error, KeyError):
        code = "wiring"
    elif isinstance(error, FieldTypeError):
        code = "field"
    firm = type(error) in (KeyError, NameError, AttributeError, ImportError, ModuleNotFoundError)
    return Problem(code, (f"{type(error).__name__}: {text}".removesuffix(": "),), firm=firm)


def first_lines(error: BaseException) -> str:
    """The message of an exception, as one line that is not too long."""
    said = error.args[0] if isinstance(error, KeyError) and error.args else None
    text = " ".join((said if isinstance(said, str) and " " in said else str(error)).split())
    return text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}..."


def _known_failure(call: Operation) -> list[Part] | None:
    """A message of our own for the usual mistakes, since torch's has numbers and no names."""
    name, shapes = call.name, call.shapes
    if name in operations.BROADCASTING:
        return _not_broadcast(call)
    if len(shapes) < 2 or not all(shapes[:2]):
        return None
    first, second = shapes[0], shapes[1]
    if name == "linear" and first[-1] != second[-1]:
        return [
            *("a linear layer that takes ", second[-1], " features is given ", first),
            "; correct the layer's sizes, or put the features last",
        ]
    inner = second[-2:][0]
    if name in ("matmul", "mm", "bmm", "mv") and first[-1] != inner:
        return [
            *(first, " @ ", second, " multiplies ", first[-1], " with ", inner),
            "; transpose an operand so that these agree",
        ]
    if re.fullmatch(r"conv\dd", name) and len(first) == len(second) > 2 and first[1] % second[1]:
        return [
            *("a convolution that takes ", second[1], " channels is given ", first),
            "; correct the layer's sizes, or put the channels second",
        ]
    if name in ("cross_entropy", "nll_loss") and first[:1] + first[2:] != second != first:
        return [
            *(f"`{name}` is given scores ", first, " and targets ", second),
            "; the classes must be the second dimension, and the others those of the targets",
        ]
    if name in ("cat", "concat", "concatenate", "stack") and len(set(shapes)) > 1:
        rule = "be equal; cat joins" if name == "stack" else "differ only where they are joined"
        advice = f"; the shapes must {rule}" + " along an existing dimension" * (name == "stack")
        return [f"`{name}` cannot join ", *listed(list(dict.fromkeys(shapes))[:4]), advice]
    return None


def _not_broadcast(call: Operation) -> list[Part] | None:
    shapes: list[Shape] = call.shapes
    sizes = operations.clash(shapes)
    if sizes is None:
        return None
    parts: list[Part] = [f"`{call.name}` cannot broadcast ", *listed(shapes)]
    if call.verb:
        parts = [shapes[0], f" {call.verb} ", shapes[1], " does not broadcast"]
    if len({len(shape) for shape in shapes if shape}) > 1:
        advice = "shapes line up from the right, so unsqueeze, or reduce with keepdim=True"
    elif sorted(shapes[0]) == sorted(shapes[-1]):
        advice = "transpose one of them"
    else:
        advice = "slice, pad or project them to one size"
    return [*parts, ", as ", sizes[0], " meets ", sizes[1], f"; {advice}"]

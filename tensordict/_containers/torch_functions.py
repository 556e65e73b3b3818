"""The `torch.*` functions that take containers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from tensordict._api.collection import TORCH_FUNCTIONS, TensorCollection
from tensordict._api.combine import C, cat, lazy_stack, stack
from tensordict._containers.tensor_operators import OPERATORS
from tensordict._core.layout import as_device
from tensordict._core.node import Node
from tensordict._core.options import LAZY_LEGACY
from tensordict._core.types import Value
from tensordict._math import equality, gradients, pairwise, reduce
from tensordict._math.operands import is_operand
from tensordict._tree import combine

# Each handler takes what its torch function takes.
Handler: TypeAlias = Callable[..., Value]

_POINTWISE = """
    abs absolute acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or
    bitwise_xor ceil clamp clamp_max clamp_min clip cos cosh div divide erf erfc exp expm1 floor
    floor_divide fmod frac ge gt isfinite isinf isnan isneginf isposinf isreal le lerp lgamma log
    log10 log1p log2 logical_and logical_not logical_or logical_xor lt maximum minimum mul multiply
    nan_to_num neg negative pow reciprocal relu remainder round rsqrt rsub sigmoid sign sin sinh
    sqrt square sub subtract tan tanh trunc
"""
_LIKE = "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
_METHODS = """
    all amax amin any broadcast_to chunk cummax cummin flatten flip fliplr flipud logsumexp
    masked_fill masked_select mean moveaxis movedim nanmean nansum narrow permute prod quantile
    repeat_interleave reshape roll rot90 softmax split squeeze sum swapaxes swapdims tensor_split
    tile transpose unbind unflatten unsqueeze detach
"""
# NumPy's names for parameters, which every function of torch takes too.
_NUMPY_KEYWORDS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "a": "input",
    "x": "input",
    "x1": "input",
    "x2": "other",
}
# The keywords that torch spells differently from the methods.
_KEYWORDS = {
    "size": "shape",
    "sizes": "unflattened_size",
    "split_size_or_sections": "split_size",
    "indices": "indices_or_sections",
    "sections": "indices_or_sections",
}


def _stack(
    tensors: Sequence[C], dim: int = 0, *, axis: int | None = None, out: C | None = None
) -> C:
    dim = dim if axis is None else axis
    if LAZY_LEGACY.value:
        return lazy_stack(tensors, dim, out=out)
    return combine.stack(tensors, dim) if out is None else stack(tensors, dim, out=out)


def _cat(tensors: Sequence[C], dim: int = 0, *, axis: int | None = None, out: C | None = None) -> C:
    dim = dim if axis is None else axis
    return combine.cat(tensors, dim) if out is None else cat(tensors, dim, out=out)


def _in_any_spelling(handler: Handler) -> Handler:
    """Let a handler take NumPy's keywords, and `out`. torch has checked that its function does."""

    def spelt(*args: Value, out: Value = None, **kwargs: Value) -> Value:
        if out is None and not kwargs:
            return handler(*args)
        result = handler(*args, **{_NUMPY_KEYWORDS.get(k, k): v for k, v in kwargs.items()})
        return result if out is None else _into(out, result)

    return spelt


def _into(out: Value, result: Value) -> Value:
    if isinstance(out, Node):
        return pairwise.into(out, result)
    raise TypeError(f"For containers, out must be one container, but got a {type(out).__name__}.")


def _pointwise(func: Handler) -> Handler:
    """The first container, wherever it stands, gives the result its structure."""

    def handler(*args: Value, out: Node | None = None, **kwargs: Value) -> Node:
        if not kwargs and isinstance(args[0], Node):
            # Given torch's own function, `pairwise` makes one call for all leaves.
            if all([isinstance(arg, Node) or type(arg) in (int, float) for arg in args[1:]]):
                return pairwise.into(out, pairwise.pointwise(args[0], func, args[1:]))
            if len(args) == 2 and is_operand(args[1]):
                return pairwise.into(out, pairwise.binary(args[0], func, args[1]))
        given: dict[int | str, Value] = dict([*enumerate(args), *kwargs.items()])
        places = [place for place, value in given.items() if isinstance(value, Node)]
        places += [place for place, value in given.items() if isinstance(value, Tensor)]

        def leaf(*values: Value) -> Value:
            filled = {**given, **dict(zip(places, values, strict=True))}
            return func(*[filled[i] for i in range(len(args))], **{k: filled[k] for k in kwargs})

        first, *others = [given[place] for place in places]
        return pairwise.into(out, pairwise.pointwise(first, leaf, others))

    return handler


def _like(func: Handler) -> Handler:
    def handler(input: Node, *args: Value, **kwargs: Value) -> Node:
        if not args and not kwargs:
            return pairwise.unary(input, func)
        device = as_device(kwargs.get("device"))
        return pairwise.unary(input, lambda leaf: func(leaf, *args, **kwargs), device=device)

    return handler


def _method(name: str) -> Handler:
    # Not looked up on the instance, where a field may hide it.
    method = getattr(TensorCollection, name)

    def handler(input: Node, *args: Value, **kwargs: Value) -> Value:
        return method(input, *args, **{_KEYWORDS.get(k, k): v for k, v in kwargs.items()})

    return handler


def _each(name: str) -> Handler:
    """`atleast_1d` and its like take any number of arguments."""
    method, func = getattr(TensorCollection, name), getattr(torch, name)

    def handler(*items: Node | Tensor) -> Value:
        results = [method(item) if isinstance(item, Node) else func(item) for item in items]
        return results[0] if len(results) == 1 else tuple(results)

    return handler


def _moment(name: str) -> Handler:
    """In torch, `unbiased` comes before `keepdim`, and may even come first."""
    method = getattr(TensorCollection, name)

    def handler(
        input: Node,
        dim: Value = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Value:
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        return method(
            input, dim, keepdim, correction=int(unbiased) if correction is None else correction
        )

    return handler


def _extreme(name: str, of_two: Handler) -> Handler:
    """`torch.max` and `torch.min` reduce one operand, or compare two."""
    reducing, comparing = _method(name), _pointwise(of_two)

    def handler(input: Value, *args: Value, **kwargs: Value) -> Value:
        two = "other" in kwargs or (len(args) > 0 and isinstance(args[0], (Node, Tensor)))
        return (comparing if two else reducing)(input, *args, **kwargs)

    return handler


def _loss(func: Handler) -> Handler:
    """A loss for each leaf."""

    def handler(input: Value, target: Value, reduction: str = "mean", **options: Value) -> Value:
        if options.get("size_average") is not None or options.get("reduce") is not None:
            raise TypeError("For containers, write reduction= in place of size_average and reduce.")
        if options.get("weight") is not None:
            raise TypeError('For containers, take reduction="none" and multiply by the weight.')
        if reduction not in ("none", "mean", "sum"):
            raise ValueError(f'reduction must be "none", "mean" or "sum", but got {reduction!r}.')
        each = functools.partial(func, reduction="none", **options)
        losses = _pointwise(each)(input, target)
        if reduction == "none":
            return losses
        return reduce.run(losses, torch.mean if reduction == "mean" else torch.sum, None)

    return handler


def _where(condition: Tensor, input: Value, other: Value, *, out: Value = None) -> Value:
    if isinstance(condition, Node):
        return _pointwise(torch.where)(condition, input, other, out=out)
    if isinstance(input, TensorCollection):
        return TensorCollection.where(input, condition, other, out=out)
    return TensorCollection.where(other, condition.logical_not(), input, out=out)


def _clone(input: Node, *, memory_format: torch.memory_format | None = None) -> Value:
    # A class may clone in its own way, but a field may also hide the method.
    own: Value = getattr(type(input), "clone", None)
    clone: Handler = own if callable(own) else TensorCollection.clone
    result = clone(input)
    if memory_format is None or memory_format is torch.preserve_format:
        return result
    return result._map_(lambda leaf: leaf.contiguous(memory_format=memory_format), True)


def _gather(
    input: TensorCollection,
    dim: Value = None,
    index: Value = None,
    *,
    axis: int | None = None,
    sparse_grad: bool = False,
    out: Value = None,
) -> Node:
    if sparse_grad:
        raise NotImplementedError("Gathering from a container gives dense gradients only.")
    return TensorCollection.gather(input, dim if axis is None else axis, index, out)


def _equality(equal: bool) -> Handler:
    def handler(input: Value, other: Value) -> Node:
        node, other = (input, other) if isinstance(input, Node) else (other, input)
        return equality.compare(node, other, equal)

    return handler


def register() -> None:
    """Fill the table that `__torch_function__` reads."""
    named: dict[str, Handler] = {
        **{name: _like(getattr(torch, name)) for name in _LIKE.split()},
        **{name: _method(name) for name in _METHODS.split()},
        **{name: _each(name) for name in ("atleast_1d", "atleast_2d", "atleast_3d")},
        **{name: _moment(name) for name in ("std", "var")},
        "max": _extreme("max", torch.maximum),
        "min": _extreme("min", torch.minimum),
        "eq": _equality(True),
        "ne": _equality(False),
        "clone": _clone,
    }
    named = {name: _in_any_spelling(handler) for name, handler in named.items()}
    named |= {name: _pointwise(getattr(torch, name)) for name in _POINTWISE.split()}
    named |= dict.fromkeys(("cat", "concat", "concatenate"), _cat)
    named |= {"stack": _stack, "where": _where, "gather": _gather}
    TORCH_FUNCTIONS.update({getattr(torch, name): handler for name, handler in named.items()})
    losses = (
        functional.mse_loss,
        functional.l1_loss,
        functional.smooth_l1_loss,
        functional.huber_loss,
    )
    TORCH_FUNCTIONS.update({loss: _loss(loss) for loss in losses})
    TORCH_FUNCTIONS.update(OPERATORS.items())
    TORCH_FUNCTIONS[torch.autograd.grad] = gradients.grad

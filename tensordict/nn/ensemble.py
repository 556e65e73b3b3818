"""Running one module with many sets of parameters at once."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from tensordict._api.collection import TensorCollection
from tensordict._api.modules import from_modules
from tensordict._containers.base import TensorDictBase
from tensordict._containers.params import TensorDictParams
from tensordict._core.layout import numel
from tensordict._core.node import Node, entry_shape
from tensordict._core.types import Shape, Value
from tensordict._modules import swapping
from tensordict._torch import pytree
from tensordict._tree import combine, walk
from tensordict._tree.write import coerce
from tensordict.nn._base import C, TensorDictModuleBase, reset_children
from tensordict.nn._entries import KeyList

__all__ = ["EnsembleModule", "functional_vmap"]


def functional_vmap(
    module: nn.Module,
    *,
    params: TensorCollection,
    args: Sequence[Value] = (),
    kwargs: Mapping[str, Value] | None = None,
    in_dims: Mapping[str, int] | None = None,
    randomness: Literal["error", "different", "same"] = "error",
    chunk_size: int | None = None,
    method: str | None = None,
    loop: bool = False,
) -> Value:
    """Call a module with each row of `params`. The batch size of `params` leads every output.

    Args:
        module: The module. Its own parameters are not used.
        params: Stacked parameters and buffers, such as those from `from_modules`.
        args: Positional inputs, the same for every row.
        kwargs: Keyword inputs, likewise unless they are in `in_dims`.
        in_dims: For a keyword input that differs by row, the dimension at which it has the batch
            size of `params`.
        randomness: What random operations do, as in `torch.vmap`.
        chunk_size: How many rows to compute together.
        method: The method to call, if not the module itself.
        loop: Call it row by row, for a module that `torch.vmap` refuses. Rows then draw
            different random numbers.
    """
    shape = params._shape_
    shared = dict(kwargs or {})
    if loop and randomness == "same":
        raise ValueError(
            "A loop cannot repeat random numbers. Pass loop=False for randomness='same'."
        )
    varying = {name: _rows_first(shared, name, dim, shape) for name, dim in (in_dims or {}).items()}

    def call(row: Node, own: dict[str, Value]) -> Value:
        # A module may write into its input, which must not keep what belongs to one row.
        positional = [_private(value) for value in args]
        named = {name: _private(value) for name, value in {**shared, **own}.items()}
        swap = swapping.swap_in(row, module)
        try:
            return (module if method is None else getattr(module, method))(*positional, **named)
        finally:
            swap.undo()

    if not shape:
        return call(params, {})
    count = numel(shape)
    rows = TensorCollection.reshape(params, count)
    if loop:
        results = [
            call(_row(rows, i), {k: _row(v, i) for k, v in varying.items()}) for i in range(count)
        ]
        stacked = pytree.tree_map(_stack, *results, is_leaf=walk.is_node)
    else:
        stacked = torch.vmap(call, randomness=randomness, chunk_size=chunk_size)(rows, varying)
    if len(shape) == 1:
        return stacked
    return pytree.tree_map(
        lambda value: _ops(value).unflatten(value, 0, shape), stacked, is_leaf=walk.is_node
    )


def _ops(value: object) -> Value:
    """The class that has the shape operations for a container or a tensor."""
    return TensorCollection if isinstance(value, Node) else Tensor


def _row(value: Value, position: int) -> Value:
    return _ops(value).__getitem__(value, position)


def _private(value: Value) -> Value:
    return coerce.shallow_copy(value) if isinstance(value, Node) else value


def _stack(*values: Value) -> Value:
    if isinstance(values[0], Node):
        return combine.stack(values, 0)
    return None if values[0] is None else torch.stack(values)


def _rows_first(inputs: dict[str, Value], name: str, dim: int, shape: Shape) -> Value:
    """An input whose dimensions for the rows of parameters are merged into a leading one."""
    if name not in inputs:
        raise KeyError(f"in_dims names {name!r}, but kwargs has only {list(inputs)}.")
    value = inputs[name]
    found = entry_shape(value)
    start = dim + len(found) if dim < 0 else dim
    if not shape or found[start : start + len(shape)] != shape:
        raise ValueError(
            f"in_dims needs params with batch dimensions that {name!r} has from dimension {dim} "
            f"on, but params has batch size {list(shape)} and {name!r} has shape {list(found)}."
        )
    ops = _ops(value)
    merged = ops.reshape(value, (*found[:start], numel(shape), *found[start + len(shape) :]))
    others = [other for other in range(len(found) - len(shape) + 1) if other != start]
    return ops.permute(merged, (start, *others))


class EnsembleModule(TensorDictModuleBase):
    """Run several independently initialised copies of a module, with `torch.vmap`.

    Their stacked parameters are `params_td`, and the result has a leading dimension for them.

    Args:
        module: The module to copy. Its own parameters take no part in a call.
        num_copies: The number of copies.
        expand_input: Whether all copies get the same input. Otherwise the input has a leading
            dimension with a row for each, as the output of another ensemble does.
    """

    in_keys: KeyList
    out_keys: KeyList
    module: TensorDictModuleBase
    params_td: TensorDictParams
    expand_input: bool

    def __init__(
        self, module: TensorDictModuleBase, num_copies: int, expand_input: bool = True
    ) -> None:
        super().__init__()
        if num_copies < 1:
            raise ValueError(f"num_copies must be at least 1, but got {num_copies}.")
        self.in_keys, self.out_keys = module.in_keys, module.out_keys
        self.module = module
        self.expand_input = expand_input
        copies = from_modules(*[module] * num_copies, lock=False)
        self.reset_parameters_recursive(copies)
        self.params_td = TensorDictParams(copies, no_convert=True)

    def forward(self, tensordict: C) -> C:
        """Return the input and outputs of each copy, stacked. The input is left as it is."""
        run = torch.vmap(
            self._run_copy_, (0, None if self.expand_input else 0), randomness="different"
        )
        result: C = run(self.params_td, tensordict)
        return result

    def _run_copy_(self, row: TensorCollection, tensordict: Node) -> Value:
        return functional_vmap(self.module, params=row, args=(tensordict,))

    def reset_parameters_recursive(
        self, parameters: TensorDictBase | None = None
    ) -> TensorDictBase:
        """Give each row of `parameters` new values, in place, and return them.

        Without an argument, that is done to `params_td`.
        """
        stacked = self.params_td if parameters is None else parameters
        for index in itertools.product(*map(range, stacked._shape_)):
            swap = swapping.swap_in(stacked.detach()[index], self.module)
            try:
                reset_children(self.module)
            finally:
                swap.undo()
        return stacked

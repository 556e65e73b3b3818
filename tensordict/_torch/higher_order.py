"""Containers in the operators that take a function, such as `checkpoint` and `torch.cond`.

Dynamo traces that function into a graph of its own. The values here are Dynamo's stand-ins for
Python objects, which it does not annotate, so they are `Any`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch._higher_order_ops.cond import cond_op

from tensordict._torch import pytree
from tensordict._torch.imports import once_imported

_LIBRARY = "tensordict."


def install(container: type) -> None:
    """Patch Dynamo, now or when it is imported, for a class and its subclasses."""

    def patch(dynamo: Any) -> None:
        for step in (
            _pass_as_objects,
            _trace_each_region,
            _branch_on_leaves,
            _outlive_the_function,
        ):
            # Where a torch has renamed something, only that use may fail, and not all of Dynamo.
            with contextlib.suppress(AttributeError):
                step(dynamo, container)

    once_imported("torch._dynamo", patch)


def _containers_in(dynamo: Any, container: type, values: Sequence[Any]) -> list[Any]:
    """The containers among some values, and within their lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, dynamo.variables.lists.BaseListVariable):
            found += _containers_in(dynamo, container, value.items)
        elif isinstance(value, dynamo.variables.ConstDictVariable):
            found += _containers_in(dynamo, container, list(value.items.values()))
        elif dynamo.utils.has_torch_function(value) and issubclass(value.python_type(), container):
            found.append(value)
    return found


def _pass_as_objects(dynamo: Any, container: type) -> None:
    """Have the operators take a container as they take any object.

    Dynamo hands the call to its `__torch_function__`, which has no way to hand it back.
    """
    overrides = dynamo.variables.torch_function
    operator = dynamo.variables.higher_order_ops.TorchHigherOrderOperatorVariable
    dispatch, inlined = overrides.dispatch_torch_function, dynamo.utils._make_inlined

    def dispatch_unless_containers(tx: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if (
            isinstance(function, operator)
            and not tx.symbolic_torch_function_state.in_torch_function_mode()
        ):
            arguments = overrides._get_all_args(args, kwargs)
            overriding = [value for value in arguments if overrides.has_torch_function(value)]
            if all(issubclass(value.python_type(), container) for value in overriding):
                for value in overriding:  # It readies their non-tensor values for being shared.
                    inlined(tx, pytree.tree_flatten)(value)
                return function._call_function(tx, args, kwargs)
        return dispatch(tx, function, args, kwargs)

    overrides.dispatch_torch_function = dispatch_unless_containers


def _trace_each_region(dynamo: Any, container: type) -> None:
    """Trace a `nested_compile_region` at each call with a container. Equal graphs are still shared.

    To skip that, Dynamo would have to compare the structures of containers as constants.
    """
    regions = dynamo.variables.invoke_subgraph
    fingerprint = regions.build_fingerprint_with_pytree

    def unknown_if_containers(tx: Any, args: Any, kwargs: Any) -> Any:
        if _containers_in(dynamo, container, [*args, *kwargs.values()]):
            return regions.InputFingerprint([], [], has_unknown=True)
        return fingerprint(tx, args, kwargs)

    regions.build_fingerprint_with_pytree = unknown_if_containers


def _branch_on_leaves(dynamo: Any, container: type) -> None:
    """Give `torch.cond` the tensors of a container, as it takes no other objects."""
    operator = dynamo.variables.higher_order_ops.CondHigherOrderVariable
    call, inlined = operator._call_function, dynamo.utils._make_inlined

    def call_on_leaves(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        args = dynamo.variables.LazyVariableTracker.realize_all(args)
        if _containers_in(dynamo, container, args[3:]):
            return inlined(tx, _cond_of_leaves)(*args)
        return call(self, tx, args, kwargs)

    operator._call_function = call_on_leaves


def _cond_of_leaves(
    pred: object, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: object
) -> Any:
    leaves, spec = pytree.tree_flatten(operands)
    return cond_op(
        pred,
        lambda *given: true_fn(*pytree.tree_unflatten(given, spec)),
        lambda *given: false_fn(*pytree.tree_unflatten(given, spec)),
        tuple(leaves),
    )


def _outlive_the_function(dynamo: Any, container: type) -> None:
    """Keep the attributes of the containers that a traced function has made.

    Dynamo forgets all assignments once the function returns, and only then takes its result apart.
    """
    effects = dynamo.side_effects.SideEffects
    keep_tensors = effects.track_runahead_tensor_and_symvar_side_effects

    def is_ours(made: Any) -> bool:
        if not isinstance(made.mutation_type, dynamo.variables.base.AttributeMutationNew):
            return False
        kind = type(getattr(made, "value", None))
        return issubclass(kind, container) or kind.__module__.startswith(_LIBRARY)

    def keep_containers_too(kept: Any, traced: Any) -> None:
        keep_tensors(kept, traced)
        for example in traced.keepalive:
            made = traced.id_to_variable[id(example)]
            if id(example) not in kept.id_to_variable and is_ours(made):
                kept.id_to_variable[id(example)] = made
                kept.keepalive.append(example)
                kept.store_attr_mutations[made] = traced.store_attr_mutations.get(made, {})
                kept.attr_mutation_kinds[made] = traced.attr_mutation_kinds.get(made, {})

    effects.track_runahead_tensor_and_symvar_side_effects = keep_containers_too

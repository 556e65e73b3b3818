"""`torch.stack` and other functions that take containers, though their stubs admit only tensors."""

from __future__ import annotations

from mypy.expandtype import expand_type
from mypy.join import join_type_list
from mypy.maptype import map_instance_to_supertype
from mypy.nodes import Expression, ListExpr, StarExpr, TupleExpr
from mypy.plugin import CheckerPluginInterface, FunctionSigContext
from mypy.typeops import tuple_fallback
from mypy.types import CallableType, Instance, NoneType, TupleType, Type, UnionType, get_proper_type

from tensordict_mypy_plugin import internals, names, schema


def join_signature(ctx: FunctionSigContext) -> CallableType:
    """Take a sequence of containers to their class. Leave any other call as it is."""
    default = ctx.default_signature
    if not ctx.args or len(ctx.args[0]) != 1:
        return default
    item = _container_type(ctx.api, ctx.args[0][0])
    if item is None:
        return default
    return _retype(default, ctx.api.named_generic_type("typing.Sequence", [item]), item)


def unary_signature(ctx: FunctionSigContext) -> CallableType:
    """Take a container to its class. Leave any other call as it is."""
    default, given = ctx.default_signature, _first_container(ctx)
    return default if given is None else _retype(default, given, given)


def loader_signature(ctx: FunctionSigContext) -> CallableType:
    """Take a container for the dataset of a `DataLoader`. Its items are of its own class."""
    default, given = ctx.default_signature, _first_container(ctx)
    if given is None:
        return default
    bound = expand_type(default, {variable.id: given for variable in default.variables})
    return bound.copy_modified(arg_types=[given, *bound.arg_types[1:]], variables=[])


def _first_container(ctx: FunctionSigContext) -> Type | None:
    """The type of the first argument, if it is a container."""
    if not ctx.args or len(ctx.args[0]) != 1:
        return None
    given = internals.peek_type(ctx.api, ctx.args[0][0])
    return given if _is_container(given) else None


def _retype(signature: CallableType, first: Type, container: Type) -> CallableType:
    """Give a signature another first parameter, and containers for its results and its `out`."""
    types = [
        UnionType([container, NoneType()]) if name == "out" else typ
        for name, typ in zip(signature.arg_names, signature.arg_types, strict=True)
    ]
    result = get_proper_type(signature.ret_type)
    if isinstance(result, Instance) and result.args:  # A tuple or a list of tensors.
        container = result.copy_modified(args=[container])
    return signature.copy_modified(arg_types=[first, *types[1:]], ret_type=container)


def _container_type(api: CheckerPluginInterface, sequence: Expression) -> Type | None:
    """The type of the items, if they are containers that can be joined."""
    if isinstance(sequence, ListExpr | TupleExpr) and sequence.items:
        first = sequence.items[0]
        # Most calls join tensors, and one item is enough to tell.
        if not isinstance(first, StarExpr) and not _is_container(internals.peek_type(api, first)):
            return None
        items = [
            _item_type(api, item.expr)
            if isinstance(item, StarExpr)
            else internals.peek_type(api, item)
            for item in sequence.items
        ]
    else:
        items = [_item_type(api, sequence)]
    containers = [item for item in items if item is not None and _is_container(item)]
    return _common_type(containers) if containers else None


def _common_type(containers: list[Type]) -> Type:
    """Their nearest base. If that is no class to stack, the first, which the others then fail."""
    common = join_type_list(containers)
    unrelated = isinstance(common, Instance) and common.type.fullname in (
        names.COLLECTION,
        names.TENSOR_CLASS,
    )
    return containers[0] if unrelated or not _is_container(common) else common


def _item_type(api: CheckerPluginInterface, sequence: Expression) -> Type | None:
    typ = internals.peek_type(api, sequence)
    instance = tuple_fallback(typ) if isinstance(typ, TupleType) else schema.as_instance(typ)
    if instance is None or not instance.type.has_base("typing.Iterable"):
        return None
    iterable = next(base for base in instance.type.mro if base.fullname == "typing.Iterable")
    return map_instance_to_supertype(instance, iterable).args[0]


def _is_container(typ: Type) -> bool:
    choices = schema.alternatives(typ)
    return bool(choices) and all(schema.derives_from(item, names.COLLECTION) for item in choices)

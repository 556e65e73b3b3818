"""Which hook mypy gets for which name.

mypy uses only the first hook that any plugin offers for a name. So a hook is offered only for the
names that concern tensordict, and other plugins keep theirs in whichever order they are listed.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mypy.nodes import SymbolNode, TypeAlias, TypeInfo, Var
from mypy.plugin import (
    AnalyzeTypeContext,
    AttributeContext,
    ClassDefContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
)
from mypy.types import FunctionLike, Instance, Type, get_proper_type

from tensordict_mypy_plugin import (
    brackets,
    classes,
    constructors,
    decorator,
    dispatch,
    keys,
    lost_writes,
    members,
    names,
    not_required,
    promote,
    schema,
    torch_functions,
    unpacking,
)


class TensorDictPlugin(Plugin):
    """Routes mypy's questions to the module of each feature."""

    def get_type_analyze_hook(self, fullname: str) -> Callable[[AnalyzeTypeContext], Type] | None:
        """The bracket form, and `NotRequired`."""
        if fullname in names.NOT_REQUIRED:
            return partial(not_required.analyze, fullname=fullname)
        node = self._definition(fullname)
        # The brackets of a generic class hold type arguments.
        if isinstance(node, TypeInfo) and not node.is_generic() and (root := schema.root_of(node)):
            return partial(brackets.analyze, info=node, root=root)
        return None

    def get_base_class_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        """Subclasses of the typed containers."""
        if fullname.startswith(names.FOREIGN_PREFIXES):
            return None
        node = self._definition(fullname)
        target = get_proper_type(node.target) if isinstance(node, TypeAlias) else None
        if isinstance(target, Instance):
            node = target.type
        # An alias that is local to a function cannot be looked up, and may stand for a container.
        if node is None or (isinstance(node, TypeInfo) and schema.root_of(node)):
            return classes.configure
        return None

    def get_class_decorator_hook(self, fullname: str) -> Callable[[ClassDefContext], None] | None:
        """`@tensorclass`."""
        return decorator.add_base if fullname == names.DECORATOR else None

    def get_class_decorator_hook_2(self, fullname: str) -> Callable[[ClassDefContext], bool] | None:
        """`@tensorclass`, in the pass that transforms dataclasses."""
        return decorator.skip_second_transform if fullname == names.DECORATOR else None

    def get_function_signature_hook(
        self, fullname: str
    ) -> Callable[[FunctionSigContext], FunctionLike] | None:
        """Constructors, torch's functions, and functions under `@dispatch`."""
        if fullname in names.TORCH_JOINS:
            return torch_functions.join_signature
        if fullname in names.TORCH_UNARY:
            return torch_functions.unary_signature
        if fullname == names.DATA_LOADER:
            return torch_functions.loader_signature
        node = self._definition(fullname)
        if isinstance(node, TypeInfo) and (root := schema.root_of(node)):
            return partial(constructors.signature, info=node, root=root)
        return dispatch.signature if dispatch.is_marked(node) else None

    def get_function_hook(self, fullname: str) -> Callable[[FunctionContext], Type] | None:
        """`**state` in a constructor call, `promote`, and the bare `@dispatch`."""
        if fullname == names.PROMOTE:
            return promote.check
        if fullname == names.DISPATCH:
            return dispatch.mark
        node = self._definition(fullname)
        return unpacking.check if isinstance(node, TypeInfo) and schema.root_of(node) else None

    def get_method_signature_hook(
        self, fullname: str
    ) -> Callable[[MethodSigContext], FunctionLike] | None:
        """Methods under `@dispatch`."""
        owner, _, method = fullname.rpartition(".")
        node = self._definition(owner)
        member = node.get(method) if isinstance(node, TypeInfo) else None
        return dispatch.signature if member and dispatch.is_marked(member.node) else None

    def get_method_hook(self, fullname: str) -> Callable[[MethodContext], Type] | None:
        """The methods that take keys, and `@dispatch(...)`."""
        owner, _, method = fullname.rpartition(".")
        if owner == names.DISPATCH and method == "__call__":
            return dispatch.mark
        # On `Self` or another type variable, mypy knows a method only as "get of AccessOps".
        if not owner and fullname.endswith(names.METHOD_OWNERS):
            method = fullname.partition(" of ")[0]
            return partial(keys.check, method=method) if method in keys.METHODS else None
        node = self._definition(owner) if method in keys.METHODS else None
        if isinstance(node, TypeInfo) and keys.applies(node, method):
            return partial(keys.check, method=method)
        return None

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        """The member `data`, and the fields of typed containers."""
        if fullname == names.DATA:
            return members.data
        owner, _, name = fullname.rpartition(".")
        node = self._definition(owner)
        if not isinstance(node, TypeInfo) or schema.is_library(node) or not schema.root_of(node):
            return None
        member = node.names[name].node if name in node.names else None
        # A property's setter may do anything with the value.
        is_field = isinstance(member, Var) and not member.is_classvar
        return lost_writes.check_attribute if is_field else None

    def _definition(self, fullname: str) -> SymbolNode | None:
        if fullname.startswith(names.FOREIGN_PREFIXES):
            return None
        symbol = self.lookup_fully_qualified(fullname)
        return symbol.node if symbol else None

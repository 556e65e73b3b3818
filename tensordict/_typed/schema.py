"""What a typed class declares: its fields, their defaults and annotations, and its options."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from types import FrameType
from typing import Any, ClassVar, NotRequired, Protocol, TypeAlias

from torch import Tensor

from tensordict._core import errors
from tensordict._core.entries.cell_view import clone_tensor
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._torch.dynamo import run_while_tracing
from tensordict._typed import hints
from tensordict._typed.check.contract import Contract
from tensordict._typed.hints import Annotation, Hint, Namespace
from tensordict._typed.options import Options

Declaration: TypeAlias = "dataclasses.Field[Any]"  # Any: each field has a type of its own.


class Field:
    """One field or `InitVar`. Subclasses share the object with the class that declares it.

    Attributes:
        declared: What `dataclasses` knows of it.
        in_order: Whether it takes a positional argument in the order of declaration.
        optional: Whether the constructor may be called without it.
        hint: Its annotation, which counts as `Any` while `problem` says why it does not resolve.
        contract: The tests for its values, made when first needed.
    """

    def __init__(self, declared: Declaration, owner: type, in_order: bool = True) -> None:
        self.name = declared.name
        self.declared = declared
        self.owner = owner
        self.in_order = in_order
        self.default: Value = declared.default
        self.factory = None if declared.default_factory is MISSING else declared.default_factory
        self.has_default = declared.default is not MISSING or self.factory is not None
        self._module = module_of(owner)
        is_marked = hints.head_of(declared.type, self._module) is NotRequired
        self.optional = self.has_default or is_marked or not declared.init
        self.hint = hints.ANYTHING
        self.problem = ""
        self.contract: Contract | None = None
        self._awaited: str | None = None

    @property
    def tests(self) -> Contract:
        """The contract, which `settle` has made before any check."""
        assert self.contract is not None
        return self.contract

    def __getstate__(self) -> dict[str, Value]:
        # cloudpickle sends a local class whole, which must not take its module along.
        return {**vars(self), "_module": {}}

    def resolve(self, frame: FrameType | None = None, use_locals: bool = True) -> None:
        """Read the annotation, with the names that the class statement in `frame` could see."""
        if self.declared.type is Tensor:
            self.hint = hints.TENSOR
            return
        if isinstance(self.declared.type, type):
            self.hint = Hint(self.declared.type)
            return
        owner, local = self.owner, {}
        if frame is not None:
            self._module = frame.f_globals
            if use_locals and frame.f_locals is not frame.f_globals:
                local.update(frame.f_locals)
        local.update({k: v for k, v in vars(owner).items() if isinstance(v, type)})
        local.update({p.__name__: p for p in getattr(owner, "__type_params__", ())})
        local[owner.__name__] = owner
        try:
            self.hint = Hint(hints.evaluate(self.declared.type, self._module, local), owner)
        except (NameError, AttributeError, TypeError, SyntaxError) as error:
            self.problem = f"the annotation of {self.name!r} does not resolve ({error})"
            self._awaited = error.name if isinstance(error, NameError) else None
        else:
            self.problem, self._awaited = "", None

    def retry(self) -> None:
        """Resolve the annotation if the name that it lacked has been defined since."""
        if self._awaited in self._module:
            self.resolve()

    def specialised(self, arguments: Mapping[object, Annotation]) -> Field:
        """The field as a subclass sees it that gives these values to type variables."""
        annotation = hints.specialised(self.hint.annotation, arguments)
        if annotation is self.hint.annotation:
            return self
        field = copy.copy(self)
        field.hint, field.contract = Hint(annotation, self.owner), None
        return field

    def initial(self, own_copy: bool) -> Value:
        """The default for a new instance, or None if there is none."""
        if self.factory is not None:
            return self.factory()
        default = self.default
        if own_copy and isinstance(default, Tensor):
            return default.clone()
        if own_copy and isinstance(default, Node):
            return default._map_(clone_tensor)
        return default if self.has_default else None


class Schema:
    """Everything that is worked out once for a class.

    Attributes:
        body: The values that the class body gave, which generated members have replaced.
        arguments: The fields and the `InitVar`s, in the order of declaration.
        uniform: The fields of a strict class whose Python object is the same in every row.
        named: The fields whose shapes name dimensions.
        nested: The fields that are annotated with one container class.
    """

    def __init__(
        self, name: str, options: Options, body: Mapping[str, Value] | None = None
    ) -> None:
        self.name = name
        self.options = options
        self.is_root = body is None
        self.body = body or {}
        self.arguments: dict[str, Field] = {}
        self.fields: dict[str, Field] = {}
        self.init_vars: dict[str, Field] = {}
        self.unresolved: list[Field] = []
        self.prepared = False
        self.has_custom_init = False
        self.uniform: tuple[str, ...] = ()
        self.named: tuple[str, ...] = ()
        self.nested: tuple[Field, ...] = ()

    def retry(self) -> None:
        """Resolve the annotations that named something defined after the class."""
        for field in self.unresolved:
            field.retry()
        self.take_stock()

    def take_stock(self) -> None:
        """Note what the annotations say, as far as they have been resolved."""
        fields = self.fields.values()
        self.unresolved = [field for field in fields if field.problem]
        self.nested = tuple([field for field in fields if field.hint.container is not None])

    def prepare(self) -> None:
        """Make the contract of each field."""
        for field in self.fields.values():
            try:
                if field.problem:
                    raise TypeError(field.problem)
                field.contract = field.contract or Contract(field.hint)
            except TypeError as error:
                raise TypeError(f"Cannot check {self.name}.{field.name}: {error}.") from None
        contracts = [(name, f.contract) for name, f in self.fields.items() if f.contract]
        self.named = tuple([name for name, contract in contracts if contract.named])
        if self.options.strict:
            self.uniform = tuple(
                [name for name, field in self.fields.items() if field.hint.uniform]
            )
        self.prepared = True

    def unknown(
        self, name: str, action: str = "set", others: Iterable[str] = ()
    ) -> errors.UnknownFieldError:
        """The error for a name that is no field, and none of `others` that would do as well."""
        hint = self.suggestion(name) or errors.suggestion(name, others)
        if name in self.body:
            hint = f" To make it one, annotate it in the class, as in `{name}: Tensor`."
        return errors.UnknownFieldError(
            f"Cannot {action} {name!r}: {self.name} has no such field.{hint} Its fields are "
            f"{errors.listing(self.fields)}."
            + (" Declare it in the class if you need it." if action == "set" and not hint else "")
        )

    def suggestion(self, name: str) -> str:
        """Offer a field of that name one level down, or else the closest field."""
        for own, field in self.fields.items():
            inner: Schema | None = getattr(field.hint.container, "_schema_", None)
            if inner is not None and name in inner.fields:
                return f" Did you mean '{own}.{name}'?"
        return errors.suggestion(name, self.fields)


class HasSchema(Protocol):
    """A typed class, as the modules below it see one."""

    _schema_: ClassVar[Schema]


@run_while_tracing
def settle(cls: type[HasSchema], for_checks: bool = False) -> None:
    """Resolve the annotations that were waiting for a name, before a class is used.

    A strict class also gets the contracts of its fields, and so does any with `for_checks`.
    """
    schema = cls._schema_
    if schema.unresolved:
        schema.retry()
    if not schema.prepared and (for_checks or schema.options.strict):
        schema.prepare()


def module_of(cls: type) -> Namespace:
    """The globals of the module that defines a class."""
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})

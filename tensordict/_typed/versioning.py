"""How one typed class takes in saved data: `__schema_version__`, `__migrate__`, and the errors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensordict._core import deprecations
from tensordict._core.errors import UnknownFieldError
from tensordict._core.node import Node, unwrapped
from tensordict._tree.versions import SchemaError
from tensordict._typed.base import Typed
from tensordict._typed.check.differences import SchemaDifferences
from tensordict._typed.errors import FieldTypeError
from tensordict._typed.schema import settle


class ClassVersioning:
    """The `Versioning` of a typed class. That protocol says what each method is for."""

    def __init__(self, cls: type[Typed]) -> None:
        self.cls = cls
        version: object = cls.__schema_version__
        if type(version) is not int or version < 1:
            raise TypeError(
                f"{cls.__name__}.__schema_version__ must be a positive int, but is {version!r}."
            )
        if "__migrate__" in vars(cls) and not isinstance(
            vars(cls)["__migrate__"], (classmethod, staticmethod)
        ):
            raise TypeError(f"{cls.__name__}.__migrate__ must be marked @classmethod.")

    @property
    def version(self) -> int:
        """Its `__schema_version__`."""
        return self.cls.__schema_version__

    @property
    def is_strict(self) -> bool:
        """Whether it has `strict=True`."""
        return self.cls._schema_.options.strict

    @property
    def has_migration(self) -> bool:
        """Whether the user has written a `__migrate__`."""
        return any("__migrate__" in vars(base) for base in self.cls.__mro__ if base is not Typed)

    def nested_classes(self) -> Mapping[str, type[Node]]:
        """The typed class that each field is annotated with, for those that have one."""
        settle(self.cls)
        return {
            field.name: kind
            for field in self.cls._schema_.nested
            if (kind := self.cls._nested_class_(field)) is not None
        }

    def migrate(self, old: Node, version: int, where: str) -> Node:
        """Run `__migrate__`, and see that its result has the right fields."""
        name = self.cls.__name__
        if not self.has_migration:
            raise SchemaError(
                f"The data in {where} has schema version {version} and {name} is at version "
                f"{self.version}, but has no __migrate__.{self._advice(old, self.version)}"
            )
        plain: Any = old  # Any: it is a TensorDict, which the layer that made it cannot name.
        try:
            new: object = self.cls.__migrate__(plain, version)
        except Exception as error:
            error.add_note(f"While migrating {where} from schema version {version} of {name}.")
            raise
        if not isinstance(new, Node) or new._is_leaf_:
            raise SchemaError(
                f"{name}.__migrate__ must return the migrated tensordict, but returned a "
                f"{type(new).__name__}."
            )
        source = unwrapped(new)
        differences = self._differences(source)
        if differences.missing or differences.refused:
            raise SchemaError(
                f"{name}.__migrate__ did not bring {where} from schema version {version} to "
                f"{self.version}. What it returned differs from the class:{differences.listing()}"
            )
        return source

    def loaded(self, source: Node, where: str) -> Node:
        """Give data of this version the class, or raise and say how the two differ."""
        try:
            instance = self.cls._ingest_(source)
        except (FieldTypeError, UnknownFieldError) as error:
            self._explain(error, source, where)
            raise
        self._notice_renaming(instance, where)
        return instance

    def unpickled(self, source: Node) -> Node:
        """The same for a pickled instance, whose `__post_init__` has had its turn."""
        instance = self.cls._shell_(source)
        try:
            if self.is_strict:
                settle(self.cls)
                instance._check_declared_()
                instance._check_entries_()
                instance._store_defaults_()
                instance._check_complete_()
            elif self.cls._is_tensorclass_ and self._looks_renamed(instance):
                instance._check_declared_()
        except (FieldTypeError, UnknownFieldError) as error:
            self._explain(error, source, "the pickle")
            raise
        self._notice_renaming(instance, "the pickle")
        return instance

    def _differences(self, source: Node) -> SchemaDifferences:
        settle(self.cls)
        return SchemaDifferences(self.cls._shell_(source), self.cls._schema_)

    def _looks_renamed(self, instance: Typed) -> bool:
        """An unknown key alone, or an unset field alone, is ordinary. Together they are not."""
        keys = instance._keys_()
        if all([key in self.cls._schema_.fields for key in keys]):
            return False
        return bool(self._differences(instance._source_).missing)

    def _notice_renaming(self, instance: Typed, where: str) -> None:
        """A `TypedTensorDict` that is not strict may hold any keys, so it only warns."""
        if not (self.is_strict or self.cls._is_tensorclass_) and self._looks_renamed(instance):
            advice = self._advice(instance._source_, self.version + 1)
            deprecations.warn(UserWarning, f"The data in {where} lacks required fields.{advice}")

    def _explain(self, error: Exception, source: Node, where: str) -> None:
        """Extend the message. The class of the error stays, as programs catch it."""
        if self._differences(source):  # Else it came from a `__post_init__`.
            advice = self._advice(source, self.version + 1)
            error.args = (f"{error}\nThe data in {where} does not suit its class.{advice}",)

    def _advice(self, source: Node, version: int) -> str:
        """List the differences, and sketch the migration to `version` that would remove them."""
        name, differences = self.cls.__name__, self._differences(source)
        found = f" It differs from {name}:{differences.listing()}" if differences else ""
        steps = [
            f"            {step}"
            for step in differences.steps() or ["...  # Convert what else has changed."]
        ]
        return "\n".join(
            [
                found,
                f"If {name} has changed since it was saved, "
                f"{'extend its migration' if self.has_migration else 'give it a migration'}:",
                f"    __schema_version__ = {version}",
                "    @classmethod",
                "    def __migrate__(cls, old: TensorDict, version: int) -> TensorDict:",
                f"        if version < {version}:",
                *steps,
                "        return old",
                "tensordict.load(path, raw=True) reads a file whatever its class.",
            ]
        )

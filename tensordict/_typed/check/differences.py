"""Every way in which stored data differs from a class, and the steps that would mend each."""

from __future__ import annotations

import difflib

from tensordict._core.node import Node, entry_shape
from tensordict._tree import walk
from tensordict._typed.check import strict
from tensordict._typed.errors import FieldTypeError
from tensordict._typed.hints import show
from tensordict._typed.schema import Field, Schema

_MAX_LISTED = 20


class SchemaDifferences:
    """Compares the entries of an instance that has not been checked with its class.

    Attributes:
        missing: The fields that it must have and lacks.
        unfilled: The fields that a strict tensorclass lacks and could give their defaults.
        unknown: Its keys that are no fields.
        refused: Those of them that the class would not take.
        unsuited: For a strict class, what is wrong with each entry that fails its annotation.
    """

    def __init__(self, node: Node, schema: Schema) -> None:
        self.node, self.schema = node, schema
        keys, is_strict = node._keys_(), schema.options.strict
        self.missing = [n for n, f in schema.fields.items() if n not in keys and self._needs(f)]
        absent = [f for n, f in schema.fields.items() if n not in keys and not f.hint.nullable]
        is_filled = is_strict and node._is_tensorclass_
        self.unfilled = [field.name for field in absent if is_filled and field.has_default]
        self.unknown = [key for key in keys if key not in schema.fields]
        self.refused = self.unknown if is_strict or node._is_tensorclass_ else []
        self.unsuited: dict[str, str] = {}
        check = strict.Check(node, schema)
        for name in [name for name in schema.fields if name in keys] if is_strict else ():
            try:
                check.add(name, node._describe_(name))
            except FieldTypeError as error:
                self.unsuited[name] = str(error)

    def __bool__(self) -> bool:
        return bool(self.missing or self.unfilled or self.refused or self.unsuited)

    def _needs(self, field: Field) -> bool:
        if self.node._is_tensorclass_ and field.hint.nullable:
            return False
        return not field.optional

    def listing(self) -> str:
        """One line for each difference."""
        fields = self.schema.fields
        lines = [f"it has {key!r} ({self._show(key)}), which is no field" for key in self.unknown]
        lines += [f"it lacks {n!r} ({show(fields[n].hint.annotation)})" for n in self.missing]
        lines += [f"it lacks {n!r}, whose default any migration fills in" for n in self.unfilled]
        lines += self.unsuited.values()
        if len(lines) > _MAX_LISTED:
            lines[_MAX_LISTED:] = [f"and {len(lines) - _MAX_LISTED} more"]
        return "".join([f"\n  - {line}" for line in lines])

    def steps(self) -> list[str]:
        """Statements for a `__migrate__`. A renaming is a guess, from the names."""
        left, steps = list(self.unknown), []
        for name in self.missing:
            alone = len(self.missing) == len(self.unknown) == 1
            close = left[:1] if alone else difflib.get_close_matches(name, left, n=1, cutoff=0.5)
            if close:
                left.remove(close[0])
            steps.append(
                f"old.rename_key_({close[0]!r}, {name!r})" if close else f"old[{name!r}] = ..."
            )
        steps += [f"del old[{key!r}]" for key in left if key in self.refused]
        steps += [f"old[{name!r}] = {self._converted(name)}" for name in self.unsuited]
        return steps[:_MAX_LISTED]

    def _converted(self, name: str) -> str:
        contract, entry = self.schema.fields[name].contract, self.node._describe_(name)
        dtypes = contract.tensors[0].dtypes if contract and contract.tensors else None
        if dtypes and not isinstance(entry, Node) and entry.dtype not in (None, *dtypes):
            return f"old[{name!r}].to({dtypes[0]})"
        return "..."

    def _show(self, key: str) -> str:
        entry = self.node._describe_(key)
        if isinstance(entry, Node) or entry.dtype is None:
            return walk.class_of(entry).__name__
        return f"{entry.dtype}, shape {list(entry_shape(entry))}"

"""Schema versions: what a save records, and how a loader brings old data up to its classes.

Files, stores and pickles all come here. What one class does with its own level, such as calling
`__migrate__`, lies behind the protocol `Versioning`, since typed classes are a higher layer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol, cast

from torch import Tensor

from tensordict._core import build
from tensordict._core.entries.stacked import is_stack, members_of, restacked
from tensordict._core.errors import show_place
from tensordict._core.node import N, Node, Reason
from tensordict._core.types import KeyPath


class SchemaError(TypeError, ValueError):
    """Saved data has another `__schema_version__` than its class, and cannot be used so."""

    __module__ = "tensordict"


class Versioning(Protocol):
    """What a typed class contributes to loading. The class holds one as `_versioning_`."""

    @property
    def version(self) -> int:
        """Its `__schema_version__`."""
        ...

    @property
    def is_strict(self) -> bool:
        """Whether data that is loaded for it must become this class and no other."""
        ...

    def nested_classes(self) -> Mapping[str, type[Node]]:
        """The typed class that each field is annotated with, for those that have one."""
        ...

    def migrate(self, old: Node, version: int, where: str) -> Node:
        """Turn the plain data of an earlier version into that of this one."""
        ...

    def loaded(self, source: Node, where: str) -> Node:
        """Give data of this version the class, or raise and say how the two differ."""
        ...

    def unpickled(self, source: Node) -> Node:
        """The same for a pickled instance, whose `__post_init__` has had its turn."""
        ...


class Saved(NamedTuple):
    """What is recorded of one container.

    Attributes:
        cls: Its class, if it has one and that was found.
        version: Its schema version. None stands for data that a migration has just made.
        children: The containers below it by key, or the members of a lazy stack as "0", "1", ...
        is_stack: Whether the children are members.
    """

    cls: type[Node] | None = None
    version: int | None = 1
    children: Mapping[str, Saved] = MappingProxyType({})
    is_stack: bool = False


_NEW = Saved(version=None)


def of_tree(node: Node) -> dict[KeyPath, int]:
    """The version of each container in a tree whose version is not 1, for a save to record."""
    return dict(_versions(node, (), own=True, typed_too=True))


def of_instance(node: Node) -> dict[KeyPath, int]:
    """The same for a pickle, in which each child that has a class records its own."""
    versioning = _versioning(type(node))
    if versioning is None or (versioning.version == 1 and not versioning.nested_classes()):
        return {}
    return dict(_versions(node, (), own=True, typed_too=False))


def ingest(cls: type[N], source: Node, where: object) -> N:
    """Give loaded data that needs no migration its class."""
    versioning = _versioning(cls)
    if versioning is None:
        return cls._ingest_(source)
    return cast("N", versioning.loaded(source, str(where)))


def unpickled(cls: type[Node], source: Node, stamp: Mapping[KeyPath, int] | None = None) -> Node:
    """Give an unpickled container its class. `stamp` is what `of_instance` gave."""
    versioning = _versioning(cls)
    if versioning is None:
        return object.__new__(cls)._wrap_(source, Reason.SHELL)
    if stamp or versioning.version != 1 or versioning.nested_classes():
        saved = _stamped(source, stamp or {}, ())._replace(cls=cls)
        migration = Migration(saved, cls, "the pickle")
        if migration.needed:
            return migration.run(source._map_(_off_the_file))
    return versioning.unpickled(source)


class Migration:
    """One load of data that may be older than its classes. Making one reads no data.

    Args:
        saved: What is recorded of the root.
        asked: The class on which the loader was called.
        where: The file or store, for messages.

    Attributes:
        needed: Whether any container is older than its class.

    Raises:
        SchemaError: If any container is newer than its class.
    """

    def __init__(self, saved: Saved, asked: type[Node] | None, where: object) -> None:
        self.saved, self.asked, self.where = saved, asked, str(where)
        self.cls = self._class_for(saved, asked if _versioning(asked) else None, False, ())
        self.outdated = list(self._outdated(saved, self.cls, False, ()))
        self.needed = bool(self.outdated)
        # By the id of each container that a `__migrate__` is shown, which may move it elsewhere.
        # Holding the container keeps its id from being used again.
        self._shown: dict[int, tuple[Node, Saved]] = {}

    def writing_refused(self) -> SchemaError:
        """The error for opening outdated data so that it can be written to."""
        path, cls, version = self.outdated[0]
        root = (self.cls or cls).__name__
        return SchemaError(
            f"Cannot open {self.where} for writing: the {cls.__name__}{show_place(path)} was saved "
            f"at schema version {version}, and the class is at {_version(cls)}. Open it "
            f"read-only, or rewrite it first with tensordict.upgrade(path, {root})."
        )

    def run(self, raw: Node) -> Node:
        """Migrate a plain tree in memory, from the inside out, and give it its classes."""
        result = self._with_classes(*self._migrated(raw, self.saved, self.cls, False, ()), ())
        return result if self.cls or self.asked is None else self.asked._ingest_(result)

    def _class_for(
        self, saved: Saved, annotated: type[Node] | None, forced: bool, path: KeyPath
    ) -> type[Node] | None:
        """Choose between the class that was recorded and the one that the program asks for."""
        if annotated is None or (saved.cls is not None and issubclass(saved.cls, annotated)):
            return saved.cls
        versioning = _versioning(annotated)
        if saved.cls is None or forced or (versioning is not None and versioning.is_strict):
            return annotated
        # A class that would have to migrate the data is taken for the successor of the saved one.
        return annotated if any(self._outdated(saved, annotated, True, path)) else saved.cls

    def _outdated(
        self, saved: Saved, cls: type[Node] | None, forced: bool, path: KeyPath
    ) -> Iterator[tuple[KeyPath, type[Node], int]]:
        if cls is not None and saved.version is not None and self._is_old(saved, cls, path):
            yield path, cls, saved.version
        forced = forced or cls is not saved.cls
        for key, child in saved.children.items():
            if saved.is_stack:
                member = _as_member(child, saved, cls)
                yield from self._outdated(member, cls or member.cls, forced, (*path, key))
            else:
                kind = self._class_for(child, _annotated(cls, key), forced, (*path, key))
                yield from self._outdated(child, kind, forced, (*path, key))

    def _is_old(self, saved: Saved, cls: type[Node] | None, path: KeyPath) -> bool:
        versioning = _versioning(cls)
        if cls is None or versioning is None or saved.version is None:
            return False
        if saved.version > versioning.version:
            raise SchemaError(
                f"The data{show_place(path)} in {self.where} has schema version {saved.version}, "
                f"which is newer than version {versioning.version} of {cls.__name__}. Update the "
                "program, or read it without a class through load(path, raw=True)."
            )
        return saved.version < versioning.version

    def _migrated(
        self, node: Node, saved: Saved, cls: type[Node] | None, forced: bool, path: KeyPath
    ) -> tuple[Node, Saved]:
        """A new plain tree at the versions of its classes, and the record of those classes."""
        if node._source_ is not None and _versioning(type(node)) is not None:
            # An instance, from a pickle or from a `__migrate__`, is up to date.
            node, saved, cls = node._source_, _NEW, type(node)
        if node._source_ is not None:
            return node, _NEW  # Parameters and their like stay as they are.
        forced = forced or (cls is not saved.cls and saved.version is not None)
        if is_stack(node):
            return self._migrated_stack(node, saved, cls, forced, path)
        versioning, children = _versioning(cls), saved.children
        if versioning is not None and saved.version is not None and self._is_old(saved, cls, path):
            # Until the migration has run, a key need not mean what the class means by it.
            node, children = self._with_children(node, children, cls, None, path)
            for key, child in _children(node):
                self._shown[id(child)] = child, children[key]
            node, forced = versioning.migrate(node, saved.version, self._place(path)), True
        node, children = self._with_children(node, children, cls, forced, path)
        return node, Saved(cls, _version(cls) if versioning else saved.version, children)

    def _with_children(
        self,
        node: Node,
        records: Mapping[str, Saved],
        cls: type[Node] | None,
        forced: bool | None,
        path: KeyPath,
    ) -> tuple[Node, dict[str, Saved]]:
        """Copy a container, with its children migrated. With `forced` None, saved classes win."""
        entries, children = dict(node._read_all_()), {}
        for key, child in _children(node):
            saved = self._shown.get(id(child), (child, records.get(key, _NEW)))[1]
            annotated = _annotated(cls, key)
            if forced is None:
                kind = saved.cls or annotated
            else:
                kind = self._class_for(saved, annotated, forced, (*path, key))
            entries[key], children[key] = self._migrated(
                child, saved, kind, bool(forced), (*path, key)
            )
        return build.dense(entries, node._shape_, node._device_, node._names_), children

    def _migrated_stack(
        self, stack: Node, saved: Saved, cls: type[Node] | None, forced: bool, path: KeyPath
    ) -> tuple[Node, Saved]:
        """Migrate each member, as they may differ in shape and in keys."""
        members, children = [], {}
        for position, member in enumerate(members_of(stack)):
            key = str(position)
            # A stack may have been saved as the dense container that it reads as.
            own = saved.children.get(key, _NEW) if saved.is_stack else saved._replace(cls=None)
            own = _as_member(own, saved, cls)
            member, own = self._migrated(member, own, cls or own.cls, forced, (*path, key))
            members.append(member)
            children[key] = own if cls is None else own._replace(cls=None)
        version = _version(cls) if _versioning(cls) else saved.version
        return restacked(stack, members), Saved(cls, version, children, True)

    def _with_classes(self, node: Node, saved: Saved, path: KeyPath) -> Node:
        if saved.is_stack:
            pairs = zip(members_of(node), saved.children.items(), strict=True)
            members = [self._with_classes(m, own, (*path, key)) for m, (key, own) in pairs]
            node = restacked(node, members)
        else:
            for key, child in list(_children(node)) if saved.children else ():
                node._bind_(key, self._with_classes(child, saved.children[key], (*path, key)))
        return node if saved.cls is None else ingest(saved.cls, node, self._place(path))

    def _place(self, path: KeyPath) -> str:
        return f"{self.where}{show_place(path)}"


def _off_the_file(tensor: Tensor) -> Tensor:
    """A mapped tensor is pickled as its file, which a migration must not write to."""
    return tensor.clone() if hasattr(tensor, "filename") else tensor


def _versioning(cls: type | None) -> Versioning | None:
    return getattr(cls, "_versioning_", None)


def _version(cls: type | None) -> int:
    versioning = _versioning(cls)
    return 1 if versioning is None else versioning.version


def _annotated(cls: type | None, key: str) -> type[Node] | None:
    versioning = _versioning(cls)
    return None if versioning is None else versioning.nested_classes().get(key)


def _as_member(member: Saved, stack: Saved, cls: type[Node] | None) -> Saved:
    """The members of a stack that has a class are of that class, and of its version."""
    return member if cls is None else member._replace(cls=stack.cls, version=stack.version)


def _children(node: Node) -> Iterator[tuple[str, Node]]:
    """The containers directly below one, unread. A typed one gives them the annotated classes."""
    for key in node._keys_():
        child = node._describe_(key)
        if isinstance(child, Node) and not child._is_leaf_:
            yield key, child


def _versions(
    node: Node, path: KeyPath, own: bool, typed_too: bool
) -> Iterator[tuple[KeyPath, int]]:
    if own and _version(type(node)) != 1:
        yield path, _version(type(node))
    for position, member in enumerate(members_of(node)):
        # If the stack has a class, that speaks for its members.
        yield from _versions(member, (*path, str(position)), node._source_ is None, typed_too)
    for key, child in () if is_stack(node) else _children(node):
        stored = child if typed_too or node._source_ is None else node._source_._describe_(key)
        if typed_too or _versioning(type(stored)) is None:
            yield from _versions(child, (*path, key), True, typed_too)


def _stamped(node: Node, stamp: Mapping[KeyPath, int], path: KeyPath) -> Saved:
    """The record of an unpickled tree. The instances in it have seen to their own versions."""
    members = [(str(position), member) for position, member in enumerate(members_of(node))]
    below = members if is_stack(node) else _children(node)
    children = {
        key: _stamped(child, stamp, (*path, key))
        for key, child in below
        if _versioning(type(child)) is None
    }
    return Saved(None, stamp.get(path, 1), children, is_stack(node))

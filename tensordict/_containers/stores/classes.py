"""Giving a store that was just opened its class, and migrating data of an earlier schema."""

from __future__ import annotations

from tensordict._backends.catalog import Group
from tensordict._backends.session import Session
from tensordict._containers.stores.external import ExternalTensorDict
from tensordict._containers.stores.lazy_store import LazyStackedTensorDictStore
from tensordict._core.node import Node
from tensordict._tree import versions


def as_stored(
    store: ExternalTensorDict | LazyStackedTensorDictStore, asked: type[Node] | None, hint: str = ""
) -> Node:
    """The store in the typed class asked for, or else in the one that it records.

    Data that is older than its classes is read whole and migrated, and the store is closed. `hint`
    is added to the error for doing so with a writable store.
    """
    session = store._session_
    asked = asked if hasattr(asked, "_schema_") else None
    where, is_stack = session.driver.where, isinstance(store, LazyStackedTensorDictStore)
    saved = _saved(session, session.root, asked is None)._replace(is_stack=is_stack)
    try:
        migration = versions.Migration(saved, asked, where)
        if migration.needed and session.driver.writable:
            refusal = migration.writing_refused()
            raise versions.SchemaError(f"{refusal}{hint}")
    except versions.SchemaError:
        session.close()  # An open HDF5 file would stand in the way of the upgrade.
        raise
    if migration.needed:
        session.is_raw = True
        raw = store._load_(None)
        session.close()
        return migration.run(raw)
    cls = asked or session.class_of(session.root)
    return store if cls is None else versions.ingest(cls, store, where)


def _saved(session: Session, group: Group, finds_class: bool = True) -> versions.Saved:
    cls = session.typed_class(group.kind) if finds_class and group.kind is not None else None
    children = {k: _saved(session, e) for k, e in group.entries.items() if isinstance(e, Group)}
    return versions.Saved(cls, group.schema_version, children)

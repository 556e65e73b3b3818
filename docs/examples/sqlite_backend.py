"""A complete backend: containers in an SQLite database, one row for each entry."""

import json
import os
import sqlite3

import torch

from tensordict import TensorDict
from tensordict.backend import (
    Block,
    Contents,
    Driver,
    ExternalTensorDict,
    Group,
    KeyPath,
    Leaf,
    Region,
)


class SqliteDriver(Driver):
    """A leaf has its bytes in the column `data`, and a group has NULL there."""

    def __init__(self, filename: str | os.PathLike[str]) -> None:
        super().__init__(where=os.fspath(filename))
        self.db = sqlite3.connect(filename, check_same_thread=False)
        self.db.execute("CREATE TABLE IF NOT EXISTS entries (path PRIMARY KEY, about, data)")

    def load(self) -> Group:
        """Describe the tree. A group was inserted before its entries."""
        root, self.version = Group(), self.db.execute("PRAGMA data_version").fetchone()
        query = "SELECT path, about, data IS NULL FROM entries ORDER BY path != '[]', rowid"
        for text, about, is_group in self.db.execute(query):
            path = tuple(json.loads(text))
            if not is_group:
                root.add(path, Leaf.from_json(about, self.place(path)))
            elif path:
                root.add(path, Group.from_header(json.loads(about), self.place(path)))
            else:
                root = Group.from_header(json.loads(about), self.where)
        return root

    def is_current(self) -> bool:
        """Whether no other connection has written since."""
        return bool(self.version == self.db.execute("PRAGMA data_version").fetchone())

    def read(self, path: KeyPath, leaf: Leaf, region: Region) -> Block:
        """Read a whole leaf. The container picks the rows."""
        found = self.db.execute("SELECT data FROM entries WHERE path = ?", [json.dumps(path)])
        return self.from_bytes(path, leaf, found.fetchone()[0])

    def put(self, path: KeyPath, leaf: Leaf, contents: Contents) -> None:
        """Add or replace a leaf."""
        self._store(path, leaf.to_json(), bytes(self.to_bytes(path, contents)))

    def put_group(self, path: KeyPath, group: Group) -> None:
        """Add a group, or record its new layout."""
        self._store(path, json.dumps(group.header()), None)

    def _store(self, path: KeyPath, about: str, data: bytes | None) -> None:
        self.db.execute(
            "INSERT INTO entries VALUES (?, ?, ?) "
            "ON CONFLICT DO UPDATE SET about = excluded.about, data = excluded.data",
            [json.dumps(path), about, data],
        )

    def delete(self, path: KeyPath) -> None:
        """Remove a leaf or an empty group."""
        self.db.execute("DELETE FROM entries WHERE path = ?", [json.dumps(path)])

    def transaction(self) -> sqlite3.Connection:
        """Commit all writes of one call, or roll them back."""
        return self.db

    def close(self) -> None:
        """Close the database."""
        self.db.close()

    def __reduce__(self) -> tuple[type["SqliteDriver"], tuple[str]]:
        return SqliteDriver, (self.where,)


if __name__ == "__main__":
    data = ExternalTensorDict(SqliteDriver(":memory:"), batch_size=[4])
    data[1] = TensorDict(x=torch.ones(2), name="second")
    data.add_(1)
    print(data["x"][:, 0].tolist(), list(data["name"]))
    data.close()

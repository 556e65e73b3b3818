"""The errors of backends. They are exported from `tensordict.backend`, and print so."""

from __future__ import annotations

from tensordict._io.values import DamagedDataError, StaleHandleError


class ConflictError(RuntimeError):
    """Another handle changed the store. A driver raises it to have the call made again."""

    __module__ = "tensordict.backend"


class ClosedError(KeyError, ValueError, RuntimeError):
    """A container was used after `close()`."""

    __module__ = "tensordict.backend"


class ReadOnlyStoreError(PermissionError, ValueError, RuntimeError):
    """A store that is open for reading only was written to."""

    __module__ = "tensordict.backend"


class MissingFilenameError(TypeError, KeyError):
    """A file format was asked for without a file."""

    __module__ = "tensordict.backend"


class NoStoreError(KeyError, DamagedDataError):
    """There is no store with this id, or none any more."""

    __module__ = "tensordict.backend"


class StoreKindError(DamagedDataError):
    """A store is a lazy stack or has shards where that was not expected, or the reverse."""

    __module__ = "tensordict.backend"


def stale(where: str, event: str = "was saved over after it was opened") -> StaleHandleError:
    """The error for a handle that no longer knows what the store `where` holds."""
    return StaleHandleError(f"{where} {event}. Open it again: reopening gives the current data.")

"""Non-tensor values as JSON that loses nothing, and as pickles when the reader allows them.

`encode` leaves plain JSON as it is and writes other common types as `{"$td": kind, "v": ...}`.
`approximate` gives what PyPI's tensordict would store, for the field that it reads.
"""

from __future__ import annotations

import base64
import collections
import datetime
import json
import pathlib
import pickle
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from tensordict._core.errors import MAX_DEPTH
from tensordict._core.types import Value

Json: TypeAlias = Any  # Parsed JSON has no static type until it has been checked.

_TAG = "$td"
_SCALARS = frozenset([str, int, float, bool, type(None)])
_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": collections.OrderedDict}
_DTYPES = {str(v): v for v in vars(torch).values() if isinstance(v, torch.dtype)}


class DamagedDataError(ValueError, RuntimeError):
    """Stored data is incomplete, contradicts itself or exceeds a limit."""


class PickleRefusedError(RuntimeError, ValueError):
    """Stored data holds a pickle, and `allow_pickle=True` was not passed."""


class StaleHandleError(RuntimeError):
    """Stored data has changed in a way that this handle cannot follow. Open it again."""

    __module__ = "tensordict.backend"


class Pickled:
    """Stands for a value that was left unread because it is a pickle."""


class NotEncodableError(TypeError, ValueError, RuntimeError):
    """A format has no way to hold a value."""


def damaged(where: object, problem: str) -> DamagedDataError:
    """The error for a fault in the file `where`."""
    return DamagedDataError(f"{where} is damaged: {problem}.")


def outdated(where: object, change: str = "was replaced by a save") -> StaleHandleError:
    """The error for using a container after the data that it was opened on has gone."""
    return StaleHandleError(
        f"{where} {change} since this container was opened. Reopen it with load_memmap() or "
        "memmap_refresh_(), or work on a clone()."
    )


def dtype_named(name: object, where: object) -> torch.dtype:
    """The dtype that `str` spells as `name`, such as `"torch.float32"`."""
    dtype = _DTYPES.get(name) if isinstance(name, str) else None
    if dtype is None or name.startswith(("torch.qint", "torch.quint")):  # type: ignore[attr-defined]  # It is a str if it was found.
        raise damaged(where, f"{name!r:.60} is not a dtype that can be stored")
    return dtype


def parse_json(text: bytes | str, where: object) -> Json:
    """Parse the JSON of the file `where`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(where, f"it does not hold valid JSON ({error})") from None


def is_plain(value: Value, depth: int = 0, *, tags: bool = True) -> bool:
    """Say whether JSON gives the value back exactly. Without `tags`, `decode` must do so too."""
    kind = type(value)
    if kind in _SCALARS:
        return True
    if depth > MAX_DEPTH:
        return False
    if kind is dict and (tags or _TAG not in value) and all(type(key) is str for key in value):
        value = value.values()
    elif kind is not list:
        return False
    return _SCALARS.issuperset(map(type, value)) or all(
        is_plain(item, depth + 1, tags=tags) for item in value
    )


def approximate(value: Value, depth: int = 0) -> Json:
    """The value with lists for its tuples. Raises `NotEncodableError` unless that is JSON."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth <= MAX_DEPTH and kind in (list, tuple, torch.Size):
        return [approximate(item, depth + 1) for item in value]
    if depth <= MAX_DEPTH and kind is dict and all(type(key) is str for key in value):
        return {key: approximate(item, depth + 1) for key, item in value.items()}
    raise NotEncodableError(f"JSON cannot hold a value of type {kind.__name__}.")


def encode(value: Value, depth: int = 0) -> Json:
    """JSON from which `decode` rebuilds the value, types included, or `NotEncodableError`."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth > MAX_DEPTH:
        raise NotEncodableError(f"A value is nested more than {MAX_DEPTH} levels deep.")
    if kind is list:
        return [encode(item, depth + 1) for item in value]
    if kind is dict and _TAG not in value and all(type(key) is str for key in value):
        return {key: encode(item, depth + 1) for key, item in value.items()}
    if kind in _COLLECTIONS.values():
        return {_TAG: kind.__name__, "v": [encode(item, depth + 1) for item in value]}
    if kind in _MAPPINGS.values():
        pairs = [[encode(k, depth + 1), encode(v, depth + 1)] for k, v in value.items()]
        return {_TAG: kind.__name__, "v": pairs}
    name = "scalar" if isinstance(value, np.generic) else _NAMES.get(kind)
    if name is None:
        raise NotEncodableError(f"Only a pickle can hold a value of type {kind.__qualname__}.")
    return {_TAG: name, "v": _CODECS[name][1](value)}


def decode(data: Json, where: object) -> Value:
    """Undo `encode`. It runs no code that the data names."""
    try:
        return _decode(data)
    except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        raise damaged(where, f"a value cannot be decoded ({error!r:.200})") from None


def _decode(data: Json) -> Value:
    if type(data) is list:
        return [_decode(item) for item in data]
    if type(data) is not dict:
        return data
    if _TAG not in data:
        return {key: _decode(item) for key, item in data.items()}
    name, content = data[_TAG], data["v"]
    kind = _COLLECTIONS.get(name) or _MAPPINGS.get(name)
    return kind(_decode(content)) if kind else _CODECS[name][2](content)


def pickled(value: Value, key: object) -> bytes:
    """Pickle the value of the entry `key`."""
    try:
        return pickle.dumps(value)
    except (pickle.PickleError, TypeError, AttributeError, RecursionError) as error:
        raise NotEncodableError(
            f"The value of {key!r} cannot be saved: neither JSON nor pickle can hold it ({error})."
        ) from error


def unpickled(data: bytes, allow_pickle: bool | None, where: object) -> Value:
    """Load the pickle `where`, if the caller has said that it is trusted."""
    if allow_pickle is not True:
        raise PickleRefusedError(
            f"{where} holds a pickled value, and loading a pickle can run any code. Pass "
            "allow_pickle=True if you trust where it came from."
        )
    try:
        return pickle.loads(data)
    except (pickle.PickleError, EOFError, ValueError, LookupError) as error:
        raise damaged(where, f"its pickle cannot be read ({error})") from error


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _from_array(array: Value) -> Json:
    if array.dtype.kind not in "biufcSUMm" or not array.dtype.itemsize:
        raise NotEncodableError(f"Only a pickle can hold NumPy data of dtype {array.dtype}.")
    return [array.dtype.str, list(array.shape), _text(array.tobytes())]


def _to_array(data: Json) -> Value:
    dtype, shape, text = data
    return np.frombuffer(base64.b64decode(text), str(dtype)).reshape(shape).copy()


def _from_time(value: datetime.datetime | datetime.time) -> str:
    if value.fold or not isinstance(value.tzinfo, datetime.timezone | None):
        raise NotEncodableError("Only a pickle can hold a time with a named time zone.")
    return value.isoformat()


_CODECS: dict[str, tuple[type, Callable[[Value], Json], Callable[[Json], Value]]] = {
    "bytes": (bytes, _text, base64.b64decode),
    "complex": (complex, lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    "range": (range, lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    "path": (type(pathlib.Path()), str, pathlib.Path),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, _from_time, datetime.time.fromisoformat),
    "datetime": (datetime.datetime, _from_time, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "size": (torch.Size, list, torch.Size),
    "dtype": (torch.dtype, str, _DTYPES.__getitem__),
    "device": (torch.device, str, torch.device),
    "array": (np.ndarray, _from_array, _to_array),
    "scalar": (np.generic, _from_array, lambda data: _to_array(data)[()]),
}
_NAMES = {kind: name for name, (kind, _, _) in _CODECS.items()}

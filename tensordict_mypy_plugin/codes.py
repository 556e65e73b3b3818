"""The plugin's error codes, and the wording that its messages share."""

import difflib
from collections.abc import Iterable
from typing import Final

from mypy.errorcodes import ErrorCode

_CATEGORY: Final = "tensordict"

OPTION: Final = ErrorCode("tensordict-option", "Check the options of a class", _CATEGORY)
FIELD: Final = ErrorCode("tensordict-field", "Check the fields that a class declares", _CATEGORY)
KEY: Final = ErrorCode("tensordict-key", "Check that a literal key names a field", _CATEGORY)
EXTRA_KEY: Final = ErrorCode(
    "tensordict-extra-key", "Check for new keys in a TypedTensorDict", _CATEGORY, sub_code_of=KEY
)
VALUE: Final = ErrorCode("tensordict-value", "Check a value that is written by key", _CATEGORY)
FROZEN: Final = ErrorCode("tensordict-frozen", "Check writes by key to a frozen class", _CATEGORY)
UNPACK: Final = ErrorCode("tensordict-unpack", "Check **state in a constructor call", _CATEGORY)
PROMOTE: Final = ErrorCode("tensordict-promote", "Check the fields given to promote()", _CATEGORY)
LOST_WRITE: Final = ErrorCode(
    "tensordict-lost-write", "Check for assignments to a field of indexed rows", _CATEGORY
)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message that offers the closest known name, or nothing if none is close."""
    close = difflib.get_close_matches(name, sorted(known), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""

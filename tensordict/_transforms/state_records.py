"""Where a state dict keeps what is no tensor.

Its `_metadata` attribute has a record for each level, under the level's dotted name: the batch size
and the device and, at the top of each dict, the non-tensor values by name.
"""

from typing import Any, TypeAlias

Record: TypeAlias = dict[str, Any]  # Any: sizes, devices and the user's values.

SINGLE = "_non_tensor"
"""In a record, the values that hold for a whole batch. An unset field has None."""

UNSET = "_unset"
"""In a record, the names among those that are unset fields, and so no entries."""

PER_ROW = "_per_row"
"""In a record, the shape and the flat list of each entry with a value for each row."""

VALUES_ITEM = "__non_tensor"
"""The item that holds the values where `_metadata` is lost: in a distributed checkpoint."""

"""How the constructors get `batch_size` and the other keywords that are not fields.

`dataclass_transform` builds a constructor from fields alone. So each keyword is declared as a
pseudo-field with an alias. Its own name is a dunder: editors list those last, and the property
`batch_size` keeps its type.
"""

from typing import Any

def keyword(*, alias: str, default: object, kw_only: bool) -> Any:  # Any suits every annotation.
    """Declare a pseudo-field that the constructor takes under the name `alias`."""

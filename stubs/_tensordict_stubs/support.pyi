from typing import Any, _ProtocolMeta

# The classes have no metaclass at run time, so an ABC or a protocol may be among their bases.
class AnyBaseMeta(_ProtocolMeta): ...

def keyword(*, alias: str, default: object, kw_only: bool) -> Any:  # Any suits every annotation.
    """Declare a pseudo-field that the constructor takes under the name `alias`.

    `dataclass_transform` builds a constructor from fields alone, so `batch_size` and its like must
    pass for fields. Their own names are dunders: editors list those last, and the property
    `batch_size` keeps its type.
    """

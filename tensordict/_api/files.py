"""Public names of storage in files and in shared memory."""

# The module must be imported before the function of the same name takes its place.
import tensordict.memmap  # noqa: F401
from tensordict._formats.archive import (
    is_memmap_archive,
    pack_memmap,
    refresh_archive_checksums,
    unpack_memmap,
)
from tensordict._formats.mapped import MemoryMappedTensor
from tensordict._formats.safetensors import from_safetensors, to_safetensors
from tensordict._formats.survey import verify_saved
from tensordict._formats.values import DamagedDataError
from tensordict._ops.file_functions import (
    append_memmap,
    from_consolidated,
    load,
    load_memmap,
    memmap,
    save,
)

__all__ = [
    "DamagedDataError",
    "MemoryMappedTensor",
    "append_memmap",
    "from_consolidated",
    "from_safetensors",
    "is_memmap_archive",
    "load",
    "load_memmap",
    "memmap",
    "pack_memmap",
    "refresh_archive_checksums",
    "save",
    "to_safetensors",
    "unpack_memmap",
    "verify_saved",
]

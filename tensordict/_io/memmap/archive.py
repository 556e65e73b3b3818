"""The archive: a memmap directory in one zip file, whose tensors can be mapped where they lie."""

from __future__ import annotations

import bz2
import contextlib
import io
import lzma
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from tensordict._core.layout import CPU
from tensordict._core.node import Node
from tensordict._core.types import PathLike
from tensordict._io import atomic, storages
from tensordict._io.building import TreeBuilder
from tensordict._io.format import Glimpse, LoadOptions, Opened, SaveOptions
from tensordict._io.memmap import manifests, mapped, text
from tensordict._io.memmap.directory import read_tree, value_files
from tensordict._io.memmap.folder import GROWING, Folder, owned_files, read_whole
from tensordict._io.memmap.manifests import MANIFEST
from tensordict._io.memmap.reader import Reader
from tensordict._io.progress import on_threads, progress_bar
from tensordict._io.sharing import guarded
from tensordict._io.storages import Mode, bytes_of
from tensordict._io.stored import SavedBytes, SavedTensor, SavedTree, blocks_in, items_in
from tensordict._io.stored_json import check_size
from tensordict._io.values import damaged

SUFFIX = ".tdz"
MAX_INFLATED_MANIFEST = 64 << 20

_ALIGNMENT = 64
_METHODS = {
    "stored": zipfile.ZIP_STORED,
    "deflate": zipfile.ZIP_DEFLATED,
    "bzip2": zipfile.ZIP_BZIP2,
    "lzma": zipfile.ZIP_LZMA,
}
# The most that each method can shrink data by.
_MAX_RATIO = {zipfile.ZIP_DEFLATED: 1040, zipfile.ZIP_LZMA: 7200, zipfile.ZIP_BZIP2: 1_500_000}
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CENTRAL_HEADER = struct.Struct("<28xHHH12x")
_ZIP64_EXTRA = 20
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError),
    *(RuntimeError, UnicodeError, OverflowError),
)


def method_named(compression: str | int | None) -> int:
    """The zipfile constant of a compression."""
    method = (
        _METHODS.get(compression or "stored") if not isinstance(compression, int) else compression
    )
    if method is None or method not in _METHODS.values():
        raise ValueError(f"compression must be one of {list(_METHODS)}, but got {compression!r}.")
    return method


def _write(
    path: PathLike,
    members: Mapping[str, bytes | SavedBytes],
    method: int,
    level: int | None,
    bar: bool,
) -> None:
    total = sum(member.nbytes for member in members.values() if isinstance(member, SavedBytes))
    with (
        open(path, "wb") as file,
        zipfile.ZipFile(file, "w") as archive,
        progress_bar(total, bar) as advance,
    ):
        for name, member in members.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = 0o100644 << 16
            if isinstance(member, bytes):
                archive.writestr(info, member)
                continue
            start = file.tell() + _LOCAL_HEADER.size + len(name.encode()) + 4 + _ZIP64_EXTRA
            info.extra = struct.pack(f"<2sH{-start % _ALIGNMENT}x", b"td", -start % _ALIGNMENT)
            info.compress_type = zipfile.ZIP_STORED if _is_manifest(name) else method
            info._compresslevel = level  # type: ignore[attr-defined]  # Public only from Python 3.13.
            with archive.open(info, "w", force_zip64=True) as stream:
                member.write(stream, advance)
            info.extra = b""


def _is_manifest(name: str) -> bool:
    return name.rpartition("/")[2] == MANIFEST


def write(tree: SavedTree, path: PathLike, options: SaveOptions) -> None:
    """Write an archive, whole or not at all."""
    method = method_named(options.compression)
    manifests.place(tree, "", options.robust_key)
    files, indexed = value_files(tree, options.checksums)
    members: dict[str, bytes | SavedBytes] = {MANIFEST: b""}
    members |= manifests.group_files(tree, options.robust_key) | files
    members |= {block.name: block for block in blocks_in(tree) if block.nbytes}
    with atomic.replacing_file(path) as staged:
        if not options.existsok and os.path.exists(path):
            raise mapped.in_the_way(path)
        for number, item in enumerate(indexed):  # They go by way of the disk, not of memory.
            with open(spill := f"{staged}.{number}", "xb") as file:
                index = text.write_indexed(item, file)
            heap = storages.mapped_file(spill, torch.uint8, (os.path.getsize(spill),), Tensor)
            members |= {item.folder + MANIFEST: SavedBytes.of(heap), index.name: index}
        _write(staged, members, method, None, options.progress)


def save(
    tree: SavedTree,
    path: PathLike,
    options: SaveOptions,
    mode: Mode = None,
) -> Node:
    """Write an archive, and return a container that maps it."""
    with atomic.exclusive(path):  # So that the file that is mapped is the one just written.
        write(tree, path, options)
        with reading(path, mode) as source:
            source.map_tensors(tree, options.num_threads, content=True)
            for item, _, _ in manifests.values_in(tree):
                text.read_from_index(item, source)
    result = TreeBuilder(device=CPU, rebuilds=True).run(tree)
    return guarded(tree, result, path) if mode == "r+" else result


def recognises(glimpse: Glimpse) -> bool:
    """Say whether a file is a zip file."""
    return glimpse.head.startswith(b"PK")


def read(path: PathLike, options: LoadOptions) -> Opened:
    """Map the data in an archive. Compressed tensors are inflated into memory."""
    with reading(path, options.mode) as source:
        reader = Reader(source, options.robust_key, options.allow_pickle, options.lenient)
        tree = reader.descend(options.subpath)
        source.map_tensors(tree, options.num_threads, options.content)
    method = max(info.compress_type for info in source.members.values())
    opened = Opened(
        tree, options.subpath, options=SaveOptions(robust_key=reader.escaped, compression=method)
    )
    if options.mode == "r+":
        opened.writes_through, opened.attach = True, lambda node: guarded(tree, node, path)
    return opened


def verify(path: PathLike, tree: SavedTree, progress: bool) -> int:
    """Compare every member with its checksum, and return the number of tensors."""
    with reading(path) as source:
        total = sum(info.file_size for info in source.members.values())
        with progress_bar(total, progress) as advance:
            for name in source.members:
                for chunk in source.chunks(name):
                    advance(len(chunk))
    return sum(isinstance(item, SavedTensor) for _, item in items_in(tree))


class Archive:
    """`SavedFiles` in a zip file."""

    def __init__(self, archive: zipfile.ZipFile, data: Tensor, path: str, writable: bool) -> None:
        self.archive, self.data, self.path, self.writable = archive, data, path, writable
        self.content = bytes_of(data)
        files = [info for info in archive.filelist if info.filename[-1:] != "/"]
        self.members = {info.filename: info for info in files}
        if len(self.members) < len(files):
            raise damaged(path, "two of its members have the same name")
        for name in self.members:
            if not manifests.is_safe_path(name):
                raise damaged(path, f"the member {name!r} would lie outside its folder")
        self.children: dict[str, set[str]] = {}

    def where(self, name: str) -> str:
        """What to call a member."""
        return f"{self.path}/{name}"

    def has(self, name: str) -> bool:
        """Say whether a member exists."""
        return name in self.members

    def listing(self, folder: str) -> list[str]:
        """The names directly in a folder."""
        for name in () if self.children else self.members:
            parts = name.split("/")
            for depth, part in enumerate(parts):
                self.children.setdefault("".join(f"{p}/" for p in parts[:depth]), set()).add(part)
        return list(self.children.get(folder, ()))

    def member(self, name: str) -> tuple[zipfile.ZipInfo, int]:
        """The record of a member, checked against the real size, and where its bytes start."""
        info = self.members.get(name)
        if info is None:
            raise damaged(self.path, f"the member {name} is missing")
        at = info.header_offset
        fits = 0 <= at <= len(self.content) - _LOCAL_HEADER.size
        mark, name_size, extra_size = (
            _LOCAL_HEADER.unpack_from(self.content, at) if fits else (b"", 0, 0)
        )
        if mark != b"PK\x03\x04":
            raise damaged(self.where(name), "its header is not where the index says")
        at += _LOCAL_HEADER.size
        spelling = (
            name.encode() if info.flag_bits & 0x800 or name.isascii() else name.encode("cp437")
        )
        if self.content[at : at + name_size] != spelling or info.flag_bits & 1:
            raise damaged(self.where(name), "its header differs from the index, or it is encrypted")
        start = at + name_size + extra_size
        limit = info.compress_size * _MAX_RATIO.get(info.compress_type, 1)
        if start + info.compress_size > self.archive.start_dir or info.file_size > limit:
            raise damaged(
                self.where(name), f"the archive has no room for its {info.file_size} bytes"
            )
        return info, start

    def chunks(self, name: str) -> Iterator[bytes]:
        """The content of a member, checked against its size and its checksum."""
        info, start = self.member(name)
        size = crc = 0
        with self.blaming(name), self.stream(info, start) as stream:
            # zipfile limits what one step inflates only for deflate.
            step = 4096 if info.compress_type == zipfile.ZIP_LZMA else 1 << 20
            while size <= info.file_size and (chunk := stream.read(step)):
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
                if size <= info.file_size:
                    yield chunk
        if (size, crc) != (info.file_size, info.CRC):
            raise damaged(self.where(name), "it does not match its size or its checksum")

    def stream(self, info: zipfile.ZipInfo, start: int) -> IO[bytes]:
        """Open a member."""
        if info.compress_type == zipfile.ZIP_BZIP2:
            return bz2.open(io.BytesIO(self.content[start : start + info.compress_size]))
        return self.archive.open(info)

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Name the member in the errors of the decompressors."""
        try:
            yield
        except _ZIP_ERRORS as error:
            hint = " (after writes in place, call refresh_archive_checksums)" * (
                "CRC" in str(error)
            )
            raise damaged(self.where(name), f"{error}{hint}") from None

    def size(self, name: str) -> int:
        """The size of a member."""
        return self.member(name)[0].file_size

    def read(self, name: str, limit: int | None = None) -> bytes:
        """The content of a manifest or a pickle, or its first `limit` bytes."""
        info, start = self.member(name)
        is_part = limit is not None and limit <= info.file_size
        check_size(0 if is_part else info.file_size, self.where(name))
        if info.compress_type:
            if info.file_size > MAX_INFLATED_MANIFEST:
                raise damaged(self.where(name), "it would inflate beyond the limit of 64 MiB")
            return b"".join(self.chunks(name))[:limit]
        content = bytes(self.content[start : start + info.file_size][:limit])
        if not is_part and zlib.crc32(content) != info.CRC:
            raise damaged(self.where(name), "it does not match its size or its checksum")
        return content

    def map_tensors(self, tree: SavedTree, num_threads: int, content: bool) -> None:
        """Give each block its source. Without `content`, compressed values stay unread."""
        blocks = blocks_in(tree)
        if not any([info.compress_type for info in self.members.values()]):
            for block in blocks:
                block.source = self.tensor(block)
            return
        leaves = [item for _, item in items_in(tree) if isinstance(item, SavedTensor)]
        unread = {leaf.blocks["data"] for leaf in leaves if not content and leaf.form != "strided"}
        infos = [self.members.get(block.name) for block in blocks if block not in unread]
        inflated = sum(info.file_size for info in infos if info and info.compress_type)
        self.check_memory(inflated)
        tensors = on_threads(
            lambda block: self.tensor(block, block not in unread), blocks, num_threads
        )
        for block, tensor in zip(blocks, tensors, strict=True):
            block.source = tensor

    def check_memory(self, nbytes: int) -> None:
        """Refuse to inflate more than the machine has."""
        if nbytes > storages.memory_size():
            raise damaged(
                self.path,
                f"it would inflate to {nbytes} bytes, beyond the limit of this machine's memory. "
                "If it is sound, extract it with unpack_memmap()",
            )

    def tensor(self, block: SavedBytes, content: bool = True) -> Tensor:
        """The tensor of a block: mapped if it is stored and aligned, else a copy."""
        nbytes, name = block.nbytes, block.name
        if not nbytes and name not in self.members:
            return torch.empty(block.shape, dtype=block.dtype, device="cpu")
        info, start = self.member(name)
        if info.file_size != nbytes:
            raise damaged(
                self.where(name), f"it has {info.file_size} bytes, but {nbytes} are expected"
            )
        if not info.compress_type and start % block.dtype.itemsize == 0:
            return storages.section(self.data, start, block.dtype, block.shape)
        if self.writable:
            raise RuntimeError(
                f"mode='r+' needs uncompressed and aligned tensors, but {self.where(name)} is not. "
                "Load it and save it again without compression."
            )
        if not info.compress_type:
            data = self.data[start : start + nbytes].clone()
        elif content:
            data = self.inflated(name, nbytes)
        else:
            return torch.empty(block.shape, dtype=block.dtype, device="meta")
        return storages.typed_view(data, block.dtype, block.shape)

    def inflated(self, name: str, nbytes: int) -> Tensor:
        """The bytes of a compressed member."""
        self.check_memory(nbytes)
        data = storages.empty(nbytes)
        target, at = bytes_of(data), 0
        for chunk in self.chunks(name):
            target[at : at + len(chunk)] = chunk
            at += len(chunk)
        return data


@contextlib.contextmanager
def reading(path: PathLike, mode: Mode = None) -> Iterator[Archive]:
    """Open an archive. Writes to its tensors reach the file only with `"r+"`."""
    with (
        storages.opened(path, mode or "r") as file,
        open(file.descriptor, "rb", closefd=False) as stream,
    ):
        try:
            archive = zipfile.ZipFile(stream)
        except (*_ZIP_ERRORS, ValueError) as error:
            raise damaged(path, f"it is not a zip archive, or is cut short ({error})") from None
        with archive:
            source = Archive(archive, file.mapped(file.size), file.path, mode == "r+")
            if not source.has(MANIFEST) and any(n.endswith("/data.pkl") for n in source.members):
                raise ValueError(f"{path} was written by torch.save. Open it with torch.load.")
            source.member(MANIFEST)
            yield source


def is_memmap_archive(path: PathLike) -> bool:
    """Say whether a path is a zip file with a `meta.json` at its top."""
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return MANIFEST in archive.namelist()
    except (*_ZIP_ERRORS, ValueError):
        return False


def pack_memmap(
    prefix: PathLike,
    archive_path: PathLike,
    *,
    compression: str | int | None = None,
    compresslevel: int | None = None,
    progress: bool = False,
) -> Path:
    """Put the files of a memmap directory into an archive, and return its path.

    Args:
        prefix: The directory. It is checked, and neither pickles nor classes are loaded.
        archive_path: The file to write, outside the directory.
        compression: `"stored"`, `"deflate"`, `"bzip2"` or `"lzma"`, for the tensors.
        compresslevel: The level of that method.
        progress: Show a progress bar.
    """
    method = method_named(compression)
    if not (atomic.current(prefix) / MANIFEST).is_file():
        raise ValueError(f"{prefix} is not a memmap directory: it has no {MANIFEST}.")
    if Path(archive_path).resolve().is_relative_to(Path(prefix).resolve()):
        raise ValueError(f"The archive {archive_path} must lie outside the directory {prefix}.")

    def gather(source: Folder) -> dict[str, bytes | SavedBytes]:
        tree = read_tree(source, Reader(source, lenient=True))
        blocks = {block.name: block for block in blocks_in(tree)}
        members: dict[str, bytes | SavedBytes] = {MANIFEST: b""}
        for name in sorted({*atomic.files_in(source.root), *blocks}):
            if name not in blocks and _is_manifest(name) and source.size(name) < text.MUCH_TEXT:
                members[name] = source.read(name)
            elif not name.endswith(GROWING):
                block = blocks.get(name) or _raw_block(source, name)
                block.source = source.tensor(block)
                members |= {name: block} if block.nbytes or name not in blocks else {}
        return members

    members = read_whole(prefix, None, gather)
    with atomic.replacing_file(archive_path) as staged:
        _write(staged, members, method, compresslevel, progress)
    return Path(archive_path)


def _raw_block(source: Folder, name: str) -> SavedBytes:
    return SavedBytes((source.size(name),), torch.uint8, name=name)


def unpack_memmap(archive_path: PathLike, prefix: PathLike, *, progress: bool = False) -> Path:
    """Extract an archive, checking its checksums, and return the directory.

    It replaces the data in `prefix` as a save does. `progress` shows a progress bar.
    """
    with reading(archive_path) as source:
        source.map_tensors(Reader(source, lenient=True).tree(""), 0, content=False)
        total = sum(source.member(name)[0].file_size for name in source.members)
        with (
            atomic.replacing_folder(prefix, _owned_or_same(source)) as staged,
            progress_bar(total, progress) as advance,
        ):
            if total > shutil.disk_usage(staged).free:
                raise OSError(f"{archive_path} holds {total} bytes, more than {prefix} has free.")
            for name in source.members:
                if any(part.endswith(atomic.WORK) for part in name.split("/")):
                    raise damaged(archive_path, f"the member {name!r} has a reserved name")
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                with open(staged / name, "xb") as file:
                    for chunk in source.chunks(name):
                        advance(file.write(chunk))
    return Path(prefix)


def _owned_or_same(source: Archive) -> atomic.Owned:
    """A file of the user's may give way to a member with the same content."""

    def is_same(path: Path, name: str) -> bool:
        info = source.members[name]
        fits = path.is_file() and path.stat().st_size == info.file_size
        if not fits:
            return False
        with open(path, "rb") as file:
            return all(file.read(len(chunk)) == chunk for chunk in source.chunks(name))

    def owned(target: Path, incoming: Collection[str]) -> set[str]:
        names = set(owned_files(target, incoming))
        return names | {name for name in set(incoming) - names if is_same(target / name, name)}

    return owned


def refresh_archive_checksums(archive_path: PathLike) -> Path:
    """Bring the checksums of an archive up to date after writes in place, and return its path."""
    with reading(archive_path, "r+") as source:
        content, record = source.content, source.archive.start_dir
        for info in source.archive.infolist():
            if not info.is_dir() and not info.compress_type:
                start = source.member(info.filename)[1]
                crc = zlib.crc32(content[start : start + info.file_size])
                struct.pack_into("<I", content, info.header_offset + 14, crc)
                struct.pack_into("<I", content, record + 16, crc)
            record += _CENTRAL_HEADER.size + sum(_CENTRAL_HEADER.unpack_from(content, record))
    atomic.sync(archive_path)
    return Path(archive_path)

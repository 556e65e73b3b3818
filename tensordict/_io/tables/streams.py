"""Opening the files of tables: by path or as a stream, compressed or not."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

from tensordict._core.extras import require
from tensordict._core.types import PathLike
from tensordict._io import atomic

File: TypeAlias = PathLike | IO[str] | IO[bytes]
Keywords: TypeAlias = dict[str, Any]  # Any: they go on to pandas or pyarrow.


def name_of(file: File) -> str:
    """What to call a file in a message."""
    return os.fspath(file) if isinstance(file, (str, os.PathLike)) else "the stream"


@contextlib.contextmanager
def opened(file: File, mode: str, **options: object) -> Iterator[IO[Any]]:
    """Open a file as pandas does, so that compression and streams work alike everywhere."""
    common = require("pandas.io.common", "tables")
    with common.get_handle(file, mode, is_text="b" not in mode, **options) as handles:
        yield handles.handle


def read_utf8(file: File, options: Keywords) -> bytes:
    """The text of a file as UTF-8. The options that this uses are taken out of `options`."""
    encoding, errors = options.pop("encoding", None), options.pop("encoding_errors", "strict")
    access = {key: options.pop(key) for key in ("compression", "storage_options") if key in options}
    with opened(file, "rb", **{"compression": "infer", **access}) as stream:
        data: bytes | str = stream.read()
    if isinstance(data, str):
        return data.removeprefix("\ufeff").encode()
    encoding = encoding or json.detect_encoding(data)
    if encoding != "utf-8" or not data.isascii():
        try:
            data = data.decode(encoding, errors).removeprefix("\ufeff").encode()
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            error.reason = (
                f"line {line} of {name_of(file)} is not {encoding} text. Pass the file's encoding, "
                "such as encoding='cp1252' for what Excel saves in Western Europe and America"
            )
            raise
    if b"\0" in data:
        raise ValueError(
            f"{name_of(file)} holds NUL bytes, so it is not {encoding} text. If it is UTF-16, pass "
            "encoding='utf-16-le'."
        )
    return data


def compression_of(file: File) -> object:
    """The `compression` that suits a name. pandas would call the member of `x.tar.gz` so too."""
    stem = re.fullmatch(r"(.+)\.tar\.(?:gz|bz2|xz)", os.path.basename(name_of(file)))
    return "infer" if stem is None else {"method": "tar", "archive_name": stem[1]}


@contextlib.contextmanager
def replacing(file: File, in_place: bool = False) -> Iterator[File]:
    """Where to write, so that a local file is replaced whole or not at all, unless `in_place`."""
    path = os.path.expanduser(file) if isinstance(file, (str, os.PathLike)) else None
    if (
        path is None
        or in_place
        or "://" in path
        or (os.path.exists(path) and not os.path.isfile(path))
    ):
        yield file
        return
    with atomic.replacing_file(path) as staged:
        # Through a link, the name that the caller gave is the one that chooses the compression.
        yield (named := staged.with_name(os.path.basename(path)))
        named.replace(staged)

"""Former home of these names."""

from typing import Any

from tensordict._io.tables import csv_files, json_files, parquet
from tensordict._io.tables.streams import File

__all__ = ["File"]


def read_csv(file: Any, options: Any) -> Any:
    """See `csv_files.read`."""
    return csv_files.read(file, options)


def write_csv(frame: Any, file: Any, escape: bool, options: Any) -> None:
    """See `csv_files.write`."""
    csv_files.write(frame, file, escape, options.pop("progress", False), options)


def read_json(file: Any, lines: bool, options: Any) -> Any:
    """See `json_files.read`."""
    return json_files.read(file, lines, options)


def write_json(frame: Any, file: Any, lines: bool, options: Any) -> None:
    """See `json_files.write`."""
    json_files.write(frame, file, lines, options.pop("progress", False), options)


read_parquet = parquet.read


def write_parquet(frame: Any, file: Any, options: Any) -> None:
    """See `parquet.write`."""
    from tensordict._convert import frames
    from tensordict._tree.ingest import Wanted

    parquet.write(frames.from_frame(frame, Wanted()), file, None, False, options)

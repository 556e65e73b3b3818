"""The commands that look at saved data, or convert it."""

from __future__ import annotations

import argparse
import sys

from tensordict._api import formats
from tensordict._api.file_functions import convert_saved
from tensordict._cli.schema import schema_source
from tensordict._cli.tree import tree_lines


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add `inspect`, `schema` and `convert`."""
    inspect = commands.add_parser("inspect", help="print saved data, with shapes and sizes")
    inspect.add_argument("path")
    inspect.add_argument("--verify", action="store_true", help="check the data for damage")
    inspect.add_argument("--progress", action="store_true", help="show a bar while checking")
    schema = commands.add_parser("schema", help="print a TensorClass for saved data")
    schema.add_argument("path")
    schema.add_argument("--name", help="the name of the class")
    convert = commands.add_parser("convert", help="write saved data in another format")
    convert.add_argument("path")
    convert.add_argument("target")
    names = [row.name for row in formats.FORMATS]
    convert.add_argument("--format", choices=names, help="by default, that of the target's suffix")
    convert.add_argument("--progress", action="store_true", help="show a bar while writing")


def run(options: argparse.Namespace) -> int:
    """Run one of the commands. The exit status is 1 if the data is missing or damaged."""
    try:
        {"inspect": _inspect, "schema": _schema, "convert": _convert}[options.command](options)
    except (OSError, ValueError, RuntimeError, ImportError, LookupError, TypeError) as error:
        place = "" if options.path in str(error) else f"{options.path}: "
        print(f"error: {place}{error}", file=sys.stderr)
        return 1
    return 0


def _inspect(options: argparse.Namespace) -> None:
    format = formats.format_of(options.path)
    with formats.surveyed(format, options.path) as tree:
        print("\n".join(tree_lines(tree, format.name)))
        if not options.verify:
            return
        checked = formats.verify(format, options.path, tree, options.progress)
    if format.open is not None:
        print("No damage found: every entry was read.")
    elif checked:
        print(f"No damage found: sizes agree, and so do the checksums of {checked} tensors.")
    else:
        print(
            "No damage found: sizes agree. "
            "There are no checksums; save with checksums=True for them."
        )


def _schema(options: argparse.Namespace) -> None:
    with formats.surveyed(formats.format_of(options.path), options.path) as tree:
        print(schema_source(tree, options.name), end="")


def _convert(options: argparse.Namespace) -> None:
    convert_saved(options.path, options.target, format=options.format, progress=options.progress)

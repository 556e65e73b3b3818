"""The command line: its commands and their arguments."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from tensordict._cli import data
from tensordict._dry_run import command
from tensordict._dry_run.findings import FORMATS
from tensordict._dry_run.search import TIMEOUT


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 if a check fails, or data is missing or damaged."""
    options = _parser().parse_args(arguments)
    if options.command == "check":
        return command.main(options.paths, options.format, options.timeout)
    return data.run(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m tensordict",
        description="Check code for shape mistakes, or look at a memmap directory, an archive, or "
        "a consolidated, safetensors, HDF5 or Zarr file. inspect and schema load no pickle and "
        "import no saved class.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="run the code marked @dry_run on tiny tensors")
    check.add_argument("paths", nargs="+", metavar="PATH", help="a file, a folder or a package")
    check.add_argument("--format", choices=list(FORMATS), default="text")
    check.add_argument(
        "--timeout",
        type=_seconds,
        default=TIMEOUT,
        metavar="SECONDS",
        help="the time limit of each dry run (default: %(default)g)",
    )
    data.add_commands(commands)
    return parser


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) <= 86400:
        raise argparse.ArgumentTypeError(f"expected seconds above 0 and up to 86400, not {text!r}")
    return float(text)

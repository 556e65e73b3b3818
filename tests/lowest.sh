#!/bin/sh
# Runs tests on the lowest version of each library that pyproject.toml admits.
# Usage: tests/lowest.sh PYTHON [ARGUMENTS OF PYTEST]
# The versions go into a folder in front of PYTHON's own. torch is at its lowest there already.
set -eu
python=$1
shift
cd "$(dirname "$0")/.."
pins=$("$python" - <<'END'
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for group in [project["dependencies"], *project["optional-dependencies"].values()]:
    print(*[need.replace(">=", "==") for need in group if not need.startswith(("torch", "tensordict"))])
END
)
folder=$PWD/.cache/lowest-$(echo "$pins $("$python" --version)" | cksum | cut -d' ' -f1)
if [ ! -d "$folder" ]; then
    rm -rf "$folder.partial"
    # shellcheck disable=SC2086  # Each pin is an argument.
    "$python" -m pip install --quiet --only-binary :all: --target "$folder.partial" $pins
    # The newest typing-extensions stays, since pytest's plugins need it.
    rm -r "$folder.partial"/typing_extensions*
    mv "$folder.partial" "$folder"
fi
[ $# -gt 0 ] || set -- tests/backends tests/files tests/convert/test_tables.py -k "not contract"
PYTHONPATH=$folder${PYTHONPATH:+:$PYTHONPATH} "$python" -m pytest -q "$@"

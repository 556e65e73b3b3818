#!/bin/sh
# Runs pyrefly with its shape types on the typed containers, as docs/typing.md sets it up.
# The stubs go into a folder of their own, since mypy crashes on them.
# Usage: typing-tests/pyrefly_shapes.sh [PYTHON]
set -eu
version=1.4.0
python=${1:-python}
here=$(cd "$(dirname "$0")" && pwd)
TYPING_TESTS_SHAPES="$here/../.mypy_cache/pyrefly-shapes-$version"
export TYPING_TESTS_SHAPES
if [ ! -d "$TYPING_TESTS_SHAPES/torch-stubs" ]; then
    "$python" -m pip install --quiet --no-deps --target "$TYPING_TESTS_SHAPES" \
        "pyrefly-torch-stubs==$version" "pyrefly-shape-extensions==$version"
fi
"$python" -m pytest "$here/test_pyrefly_shapes.py"

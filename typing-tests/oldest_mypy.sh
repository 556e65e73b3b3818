#!/bin/sh
# Runs the plugin's tests on the oldest mypy that docs/typing.md claims.
# Usage: typing-tests/oldest_mypy.sh [PYTHON]
set -eu
version=1.20.2
python=${1:-python}
here=$(cd "$(dirname "$0")" && pwd)
TYPING_TESTS_MYPY="$here/../.mypy_cache/mypy-$version"
export TYPING_TESTS_MYPY
if [ ! -d "$TYPING_TESTS_MYPY/mypy" ]; then
    "$python" -m pip install --quiet --target "$TYPING_TESTS_MYPY" "mypy==$version"
    # mypy refuses a search path on which this file hides its own stub.
    rm "$TYPING_TESTS_MYPY/typing_extensions.py"
fi
PYTHONPATH="$TYPING_TESTS_MYPY" "$python" -m mypy --version | grep -F "mypy $version"
"$python" -m pytest "$here/test_cases.py" "$here/test_plugin.py" -k "plugin- or test_plugin.py"

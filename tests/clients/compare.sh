#!/usr/bin/env bash
# Run each client on this package and on PyPI's tensordict, and compare what they print.
# Usage: compare.sh PYTHON PEER_FOLDER CLIENTS_FOLDERS
set -uo pipefail
python=$1 peer=$2 clients=$3 status=0
results() { PYTHONPATH=$1 "$python" -W ignore "$2" | grep -v '\[torchrl\]'; }
for script in "$(dirname "$0")"/[a-z]*.py; do
    if expected=$(results "$peer:$clients" "$script") &&
        found=$(results "$clients" "$script") &&
        diff <(echo "$expected") <(echo "$found"); then
        echo "$(basename "$script"): the same results"
    else
        echo "$(basename "$script"): FAILED"
        status=1
    fi
done
exit $status

#!/usr/bin/env bash
# TorchRL's wheel is linked against one torch build. Its prioritised sampler needs the extension,
# so compile the sources that the wheel ships against the torch in use.
# Usage: rebuild_torchrl.sh PYTHON CLIENTS_FOLDER
set -euo pipefail
python=$1 package=$2/torchrl
torch=$("$python" -c 'import torch; print(torch.__path__[0])')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
suffix=$("$python" -c 'import sysconfig; print(sysconfig.get_config_var("EXT_SUFFIX"))')
g++ -std=c++20 -O0 -shared -fPIC -w -DTORCH_EXTENSION_NAME=_torchrl \
    -I"$headers" -I"$torch/include" -I"$torch/include/torch/csrc/api/include" \
    "$package"/csrc/{pybind,utils}.cpp -o "$package/_torchrl$suffix" \
    -L"$torch/lib" -lc10 -ltorch -ltorch_cpu -ltorch_python

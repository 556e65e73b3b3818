"""The mypy plugin for tensordict. Enable it with `plugins = ["tensordict_mypy_plugin"]`.

It is a package of its own so that mypy can load it without importing torch.
"""

import hashlib
from pathlib import Path

from mypy.plugin import Plugin

from tensordict_mypy_plugin.routing import TensorDictPlugin

# mypy drops its cache when this file or this value changes. It does not look at the other modules.
__version__: str = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()


def plugin(version: str) -> type[Plugin]:
    """The entry point that mypy calls with its version."""
    # Older releases drop the flags of an alias such as `TensorClass["frozen"]` in silence.
    if tuple(map(int, version.split(".")[:2])) < (1, 20):
        raise RuntimeError(f"tensordict_mypy_plugin needs mypy 1.20 or later, but got {version}.")
    return TensorDictPlugin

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
    return TensorDictPlugin

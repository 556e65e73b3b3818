"""An import path of PyPI's tensordict that TorchRL uses. `tensordict._compat.nn` fills it."""

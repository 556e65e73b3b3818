"""An import path of PyPI's tensordict that TorchRL uses. `tensordict._compat` fills it."""

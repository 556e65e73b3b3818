"""Importing this module ties the containers to torch, and adds the adapters for other libraries."""

from tensordict._compat import methods, nn  # noqa: F401  `nn` installs its own.
from tensordict._containers import data_parallel, loading, torch_functions, vmap  # noqa: F401  As do these three.

vmap.install()
methods.install()

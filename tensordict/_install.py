"""Ties the containers to torch and to pickle. docs/import_effects.md lists each effect."""

import sys

from tensordict import _pickle
from tensordict._compat import methods, pickles
from tensordict._containers import loading, torch_functions, vmap
from tensordict._core.node import Node
from tensordict._distributed import checkpoints
from tensordict._torch import patches
from tensordict._tree import walk


def install() -> None:
    """Run once, when the package has all its names."""
    torch_functions.register()
    patches.install(
        Node,
        vmap=vmap.with_containers,
        tensors_of=walk.tensors,
        collate=loading.default_collate,
        to_save=checkpoints.to_save,
        loading=checkpoints.loading,
    )
    pickles.install()
    methods.install()  # After all other methods are added, since it exempts them from type checks.
    _pickle.install()
    for module in ("tensordict", "tensordict.nn", "tensordict.utils"):
        _pickle.publish(sys.modules[module], keep=Node)

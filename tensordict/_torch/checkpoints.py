"""Hooks around `torch.distributed.checkpoint`, which has none for a container within a state."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

from tensordict._torch.imports import once_imported

StateDict: TypeAlias = dict[str, Any]  # Any: tensors, other values, and dicts and lists of them.
StoredNames: TypeAlias = Callable[[], Collection[str] | None]
Loading: TypeAlias = Callable[[StateDict, StoredNames], contextlib.AbstractContextManager[None]]


def install(to_save: Callable[[StateDict], StateDict], loading: Loading) -> None:
    """Patch the package, now or when it is imported.

    Args:
        to_save: Gives what to save in place of a state.
        loading: Surrounds the filling of a state. It can ask which items the checkpoint has.
    """

    def patch(package: Any) -> None:  # Any: a module.
        saver, loader = package.state_dict_saver, package.state_dict_loader
        gather, fill = saver._stateful_to_state_dict, loader._load_state_dict

        def load(state_dict: StateDict, storage_reader: Any, *args: Any, **kwargs: Any) -> None:
            with loading(state_dict, functools.cache(lambda: _names_in(storage_reader))):
                fill(state_dict, storage_reader, *args, **kwargs)

        saver._stateful_to_state_dict = lambda state_dict: to_save(gather(state_dict))
        loader._load_state_dict = load

    once_imported("torch.distributed.checkpoint", patch)


def _names_in(reader: Any) -> Collection[str] | None:  # Any: a `StorageReader`.
    try:
        names: Collection[str] = reader.read_metadata().state_dict_metadata
    except OSError:  # Each rank has metadata of its own, or torch is about to report the fault.
        return None
    return names

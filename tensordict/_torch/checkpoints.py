"""Hooks around `torch.distributed.checkpoint`, which has none for a container within a state."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeAlias

_PACKAGE = "torch.distributed.checkpoint"

State: TypeAlias = dict[str, Any]  # Any: tensors, other values, and dicts and lists of them.
StoredNames: TypeAlias = Callable[[], Collection[str] | None]
Loading: TypeAlias = Callable[[State, StoredNames], contextlib.AbstractContextManager[None]]


def install(to_save: Callable[[State], State], loading: Loading) -> None:
    """Patch the package, now or when it is imported. Importing it here would take a second.

    Args:
        to_save: Gives what to save in place of a state.
        loading: Surrounds the filling of a state. It can ask which items the checkpoint has.
    """

    def patch(package: Any) -> None:  # Any: a module.
        saver, loader = package.state_dict_saver, package.state_dict_loader
        gather, fill = saver._stateful_to_state_dict, loader._load_state_dict

        def load(state_dict: State, storage_reader: Any, *args: Any, **kwargs: Any) -> None:
            with loading(state_dict, functools.cache(lambda: _names_in(storage_reader))):
                fill(state_dict, storage_reader, *args, **kwargs)

        saver._stateful_to_state_dict = lambda state_dict: to_save(gather(state_dict))
        loader._load_state_dict = load

    if _PACKAGE in sys.modules:
        patch(sys.modules[_PACKAGE])
    else:
        sys.meta_path.insert(0, _AfterImport(_PACKAGE, patch))


def _names_in(reader: Any) -> Collection[str] | None:  # Any: a `StorageReader`.
    try:
        names: Collection[str] = reader.read_metadata().state_dict_metadata
    except OSError:  # Each rank has metadata of its own, or torch is about to report the fault.
        return None
    return names


class _AfterImport:
    """A finder that lets the others find one module, and calls a function once that has run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self.name, self.then, self.is_asking = name, then, False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Answer for that module only."""
        if name != self.name or self.is_asking:
            return None
        self.is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)  # Any: a method of its loader is replaced.
        finally:
            self.is_asking = False
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]  # As above.

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        if module.__name__ == self.name:  # In a frozen program, one loader serves all modules.
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)
            self.then(module)

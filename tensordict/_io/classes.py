"""Saving the class of a container by name, and finding it again without running foreign code."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator

from tensordict._core.node import Node
from tensordict._core.options import Setting, Switch
from tensordict._io.sources import module_defining

IMPORT_CLASSES: Setting[bool] = Setting(True)


class set_import_classes(Switch[bool]):
    """Choose whether loading may import the module that defines a saved class. It is on by default.

    With False, a saved class is found only if the program has already defined it. That holds for
    every file format and store, but not for pickles, which run whatever they name.
    """

    def __init__(self, mode: bool) -> None:
        super().__init__(IMPORT_CLASSES, mode)


def class_name(cls: type) -> str:
    """Spell a class as `module.Name`."""
    return f"{cls.__module__}.{cls.__qualname__}"


def ingests(cls: type[Node]) -> bool:
    """Say whether a class gives itself to the data that is loaded for it."""
    return getattr(cls._ingest_, "__func__", None) is not vars(Node)["_ingest_"].__func__


def is_typed(cls: type[Node]) -> bool:
    """Say whether this is a class of the user's, which is saved by name."""
    return not cls.__module__.startswith("tensordict.") and ingests(cls)


def plain_name(saved: str) -> str:
    """Spell `module:Name` or `<class 'module.Name'>` as `module.Name`."""
    return saved.removeprefix("<class '").removesuffix("'>").replace(":", ".")


def find_class(saved: str, preferred: type | None = None) -> type[Node] | None:
    """The container class that a saved name stands for, or None.

    Args:
        saved: `module.Name`, `module:Name` or `<class 'module.Name'>`.
        preferred: The class on which the loader was called. It wins if its own name matches.
    """
    name = plain_name(saved)
    last = name.rpartition(".")[2]
    if preferred is not None and issubclass(preferred, Node) and preferred.__name__ == last:
        return preferred
    found = _defined(name)
    # Importing runs code, so a name in a file must not be enough to import just any module.
    if found is None and IMPORT_CLASSES.value and (module := module_defining(name)) is not None:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
        found = _defined(name)
    return found


def _defined(name: str) -> type[Node] | None:
    """Look among the container classes that exist. A name bound in its module comes first."""
    module, _, last = name.rpartition(".")
    bound = getattr(sys.modules.get(module), "__dict__", {}).get(last)
    if isinstance(bound, type) and issubclass(bound, Node):
        return bound
    matches = [cls for cls in _subclasses(Node) if cls.__name__ == last and class_name(cls) == name]
    if not matches and module == "__mp_main__":  # What a spawned process calls `__main__`.
        return _defined(f"__main__.{last}")
    return matches[-1] if matches else None


def _subclasses(cls: type[Node]) -> Iterator[type[Node]]:
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _subclasses(subclass)

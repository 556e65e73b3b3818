"""The rule for a `TensorDictModule` that reads a key which nobody wrote, and carries on."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Sequence

from torch import nn

from tensordict._core.errors import listing, show_key, suggestion
from tensordict._core.keys import as_path
from tensordict._core.node import Node
from tensordict._dry_run.checks.problems import Problem
from tensordict._tree import walk
from tensordict.nn import TensorDictModule


def unwritten_key(module: nn.Module, arguments: Sequence[object]) -> Problem | None:
    """What is wrong with the input of a module that is about to be called, if anything.

    The module would pass None for a missing key. That is no mistake where its function has a
    default for that argument, unless the key looks like a misspelling.
    """
    if not isinstance(module, TensorDictModule):
        return None
    data = arguments[0] if arguments else None
    if type(module).forward is not TensorDictModule.forward or not isinstance(data, Node):
        return None
    present = [".".join(path) for path, _ in walk.walk(data, True, True, walk.is_leaf_nontensor)]
    read = [".".join(as_path(key)) for key in module.in_keys]
    unread = [key for key in present if key not in read]
    for position, key in enumerate(module.in_keys):
        path = as_path(key)
        holder = walk.owner_of(data, path)
        if holder is not None and path[-1] in (*holder._keys_(), *holder._unset_fields_()):
            continue
        misspelt = difflib.get_close_matches(read[position], unread, cutoff=0.75)
        if misspelt or not _takes_none(module, position):
            inner = getattr(module.module, "__name__", type(module.module).__name__)
            advice = suggestion(read[position], present) or " Correct the key, or write it first."
            message = (
                f"the module around {inner} reads {show_key(path)}, which nothing has written; "
                f"its input has {listing(present)}.{advice}"
            )
            return Problem("wiring", (message,), firm=True)
    return None


def _takes_none(module: TensorDictModule, position: int) -> bool:
    function = getattr(module.module, module.method or "forward", module.module)
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):  # A built-in function has no signature.
        return False
    names = module._keywords_ or list(parameters)
    found = parameters.get(names[position]) if position < len(names) else None
    written = "" if found is None else str(found.annotation)
    return found is not None and (
        found.default is None or "None" in written or "Optional" in written
    )

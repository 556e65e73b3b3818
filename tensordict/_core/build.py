"""Constructors of the concrete containers, for the layers that lie below them.

Operations return a `TensorDict`, which inherits those operations. Each class fills its slot here
once, when it is imported, so that no import has to point upward.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from tensordict._core.entries.cell_view import NonTensorNode
    from tensordict._core.node import Entry, Node
    from tensordict._core.types import Names, Shape

dense: Callable[[dict[str, Entry], Shape, torch.device | None, Names], Node]
"""Takes entries, batch size, device and names. It checks nothing and keeps the dict."""

lazy: Callable[[list[Node], int, str | None], Node]
"""Takes members, the stack dimension and its name. It checks nothing and keeps the list."""

non_tensor_data: type[NonTensorNode]
meta_data: type[NonTensorNode]
non_tensor_stack: type[NonTensorNode]

mapped_tensor: type[torch.Tensor]
"""`MemoryMappedTensor`, which torch treats as a plain tensor."""

tensor_attrs: Callable[..., Node]
"""The class of the leaves that `attrs()` returns."""

"""The stores and hooks of an `nn.Module`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from torch import Tensor, nn

if TYPE_CHECKING:
    from collections.abc import MutableMapping

    TensorStore = MutableMapping[str, Tensor | None]


def parameters_of(module: nn.Module) -> TensorStore:
    """The module's own parameters. Unlike `setattr`, a write here takes any tensor."""
    return module._parameters  # type: ignore[return-value]  # torch.func puts plain tensors there too.


def buffers_of(module: nn.Module) -> TensorStore:
    """The module's own buffers."""
    return module._buffers


def children_of(module: nn.Module) -> dict[str, nn.Module | None]:
    """The submodules by name. Unlike `named_children`, it keeps those that occur twice."""
    return module._modules


def forward_hooks_of(module: nn.Module) -> dict[int, Callable[..., object]]:
    """The hooks that run after `forward`, by the number of their handle."""
    return module._forward_hooks


def load_pre_hooks_of(module: nn.Module) -> Iterable[Callable[..., object]]:
    """The hooks that run before the module's part of `load_state_dict`."""
    return module._load_state_dict_pre_hooks.values()


def has_call_hooks(module: nn.Module) -> bool:
    """Whether calling the module runs any hook of its own, forward or backward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def mark_as_buffer(tensor: Tensor) -> Tensor:
    """Make a tensor pass for an `nn.Buffer`, whose constructor would cut it from its graph."""
    vars(tensor).update(_is_buffer=True, persistent=True)
    return tensor

"""A whole container as one buffer, for a rank that knows nothing of it."""

from __future__ import annotations

import pickle
from typing import NamedTuple

import torch
from torch import Tensor

from tensordict._core.node import Node
from tensordict._io import consolidated
from tensordict._tree import walk


class Label(NamedTuple):
    """What goes ahead of the buffer.

    Attributes:
        manifest: Pickled apart, so that a rank that cannot unpickle it still takes the buffer.
        size: The length of the buffer.
        device_type: Where the tensors belong. The index would differ between ranks.
    """

    manifest: bytes
    size: int
    device_type: str


class Parcel(NamedTuple):
    """A packed container."""

    label: Label
    buffer: Tensor


def pack(node: Node, wire_device: torch.device, home: torch.device | None = None) -> Parcel:
    """Consolidate a container on `wire_device`, to be unpacked on a device like `home`."""
    if not isinstance(node, Node):
        raise TypeError(f"Expected a container to send, but got a {type(node).__name__}.")
    first = next((tensor.device for tensor in walk.stored_tensors(node)), None)
    home = home or node._device_ or first or torch.device("cpu")
    manifest, buffer = consolidated.pack(node, wire_device)
    # A class that was defined in a function cannot be pickled, but can be found by its name.
    manifest.classes = {
        name: cls for name, cls in manifest.classes.items() if "<locals>" not in name
    }
    return Parcel(Label(pickle.dumps(manifest), len(buffer), home.type), buffer)


def unpack(label: Label, buffer: Tensor, device: torch.device | None = None) -> Node:
    """Views of a buffer, which may have padding at its end."""
    manifest = pickle.loads(label.manifest)
    manifest.has_device |= device is not None
    return consolidated.unpack(manifest, buffer[: label.size].to(device or label.device_type))

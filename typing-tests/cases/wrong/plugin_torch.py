"""Broken calls of the torch functions that the plugin retypes. They must not crash it."""
# checkers: plugin

from typing import Any

import torch
from torch.utils.data import DataLoader

from right.models import obs, t


def odd(anything: Any, nothing: tuple[()], perhaps: list[None]) -> None:
    torch.stack([])
    torch.stack(nothing)
    torch.cat(*anything, **anything)
    torch.cat([obs, anything, *anything])
    torch.stack(perhaps)  # expect: broken-call
    torch.stack([*3, obs])  # expect: broken-call
    torch.stack(obs)  # expect: broken-call
    torch.stack({obs})  # expect: broken-call
    torch.stack([obs], out=t)  # expect: broken-call
    torch.stack()  # expect: broken-call
    torch.zeros_like(obs, "a")  # expect: broken-call
    DataLoader(obs, batch_size="all")  # expect: broken-call

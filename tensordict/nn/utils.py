"""The switches of `tensordict.nn`, and named functions that make a tensor positive."""

from __future__ import annotations

from collections.abc import Callable
from typing import overload

import torch
from torch import Tensor, nn

from tensordict._core.errors import listing, suggestion
from tensordict._pickle import pickled_as
from tensordict.nn._switches import (
    composite_lp_aggregate,
    set_composite_lp_aggregate,
    set_skip_existing,
    skip_existing,
)

__all__ = [
    "add_custom_mapping",
    "biased_softplus",
    "composite_lp_aggregate",
    "expln",
    "inv_softplus",
    "mappings",
    "set_composite_lp_aggregate",
    "set_skip_existing",
    "skip_existing",
]

# From here on torch's softplus is the identity, and exp() would soon overflow.
_SOFTPLUS_THRESHOLD = 20
_BIASED_PREFIX = "biased_softplus_"


@overload
def inv_softplus(bias: float) -> float: ...
@overload
def inv_softplus(bias: Tensor) -> Tensor: ...
def inv_softplus(bias: float | Tensor) -> float | Tensor:
    """Invert softplus. The result stays finite for values that softplus cannot reach."""
    value = bias if isinstance(bias, Tensor) else torch.tensor(float(bias), device="cpu")
    inverse = value.clamp_max(_SOFTPLUS_THRESHOLD).expm1().clamp_min(1e-6).log()
    result = torch.where(value > _SOFTPLUS_THRESHOLD, value, inverse)
    return result if isinstance(bias, Tensor) else result.item()


class biased_softplus(nn.Module):
    """A softplus that maps zero to `bias` and never falls below `min_val`."""

    def __init__(self, bias: float, min_val: float = 0.01) -> None:
        super().__init__()
        self.bias: float = inv_softplus(bias - min_val)
        self.min_val: float = min_val

    def forward(self, x: Tensor) -> Tensor:
        """Map each element."""
        return nn.functional.softplus(x + self.bias) + self.min_val


def expln(x: Tensor) -> Tensor:
    """Compute `exp(x)` up to zero, and `1 + log(1 + x)` above it."""
    # The branch that is not taken must stay finite, or it would spoil the gradient.
    return torch.where(x <= 0, x.clamp_max(0).exp(), x.clamp_min(0).log1p() + 1)


@pickled_as("identity")
def _identity(x: Tensor) -> Tensor:
    return x


_MAPPINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "softplus": nn.functional.softplus,
    "exp": torch.exp,
    "relu": torch.relu,
    "expln": expln,
    "none": _identity,
}


def mappings(key: str) -> Callable[[Tensor], Tensor]:
    """Return an elementwise function by name.

    The names are `softplus`, `exp`, `relu`, `expln`, `none`, those given to
    `add_custom_mapping`, and `biased_softplus`, which may end in `_<bias>` or `_<bias>_<min_val>`.
    """
    if key in _MAPPINGS:
        return _MAPPINGS[key]
    if key == "biased_softplus":
        return biased_softplus(1.0)
    if not key.startswith(_BIASED_PREFIX):
        known = [*_MAPPINGS, "biased_softplus"]
        raise NotImplementedError(
            f"There is no mapping {key!r}, only {listing(known)}.{suggestion(key, known)}"
        )
    try:
        return biased_softplus(*map(float, key.removeprefix(_BIASED_PREFIX).split("_")))
    except (TypeError, ValueError):
        raise ValueError(
            f"Expected one or two numbers, as in 'biased_softplus_1.0_0.01', but got {key!r}."
        ) from None


def add_custom_mapping(name: str, mapping: Callable[[Tensor], Tensor]) -> None:
    """Make `mappings(name)` return this function."""
    _MAPPINGS[name] = mapping

"""The point distribution, and layers that give a normal distribution its parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from tensordict._core.types import DeviceLike, ShapeLike
from tensordict.nn.utils import mappings

__all__ = ["AddStateIndependentNormalScale", "Delta", "NormalParamExtractor"]


class NormalParamExtractor(nn.Module):
    """Cut the last dimension in two: a location, and a scale that is made positive.

    Args:
        scale_mapping: The name, for `mappings`, of the function that makes the scale.
        scale_lb: The smallest scale.
    """

    def __init__(self, scale_mapping: str = "biased_softplus_1.0", scale_lb: float = 1e-4) -> None:
        super().__init__()
        self.scale_mapping: Callable[[Tensor], Tensor] = mappings(scale_mapping)
        self.scale_lb: float = scale_lb

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Return the location and scale from the first tensor, followed by the other tensors."""
        loc, scale = tensors[0].chunk(2, -1)
        return (loc, self.scale_mapping(scale).clamp_min(self.scale_lb), *tensors[1:])


class AddStateIndependentNormalScale(nn.Module):
    """Pair a location with a learned scale that is the same for every input.

    Args:
        scale_shape: The trailing dimensions of the location that have a scale of their own.
        scale_mapping: The name, for `mappings`, of the function that makes it positive.
        scale_lb: The smallest scale.
        device: Where it is kept.
        make_param: False keeps it in a buffer, so that it is not trained.
        init_value: Its first value, before the mapping.
    """

    state_independent_scale: Tensor

    def __init__(
        self,
        scale_shape: ShapeLike | None = None,
        *,
        scale_mapping: str = "exp",
        scale_lb: float = 1e-4,
        device: DeviceLike | None = None,
        make_param: bool = True,
        init_value: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = [scale_shape] if isinstance(scale_shape, int) else scale_shape or ()
        self.scale_shape: torch.Size = torch.Size(sizes)
        self.scale_mapping: str = scale_mapping
        self.scale_lb: float = scale_lb
        self._mapping = mappings(scale_mapping)
        scale = torch.full(self.scale_shape, float(init_value), device=device)
        self.state_independent_scale = nn.Parameter(scale) if make_param else nn.Buffer(scale)

    def forward(self, loc: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Return `loc`, a scale of its shape, and the other tensors."""
        if loc.shape[loc.ndim - len(self.scale_shape) :] != self.scale_shape:
            raise RuntimeError(
                f"Expected a location whose shape ends in {list(self.scale_shape)}, but got shape "
                f"{list(loc.shape)}."
            )
        scale = self._mapping(self.state_independent_scale.expand_as(loc))
        return (loc, scale.clamp_min(self.scale_lb), *others)


class Delta(Distribution):
    """A distribution that always gives `param`, with its gradient.

    Args:
        param: The value.
        atol: The absolute tolerance of `log_prob`, which is `inf` at the value and else `-inf`.
        rtol: Its relative tolerance.
        batch_shape: The leading part of the value's shape.
        event_shape: The rest of it. If neither is given, the last dimension.
    """

    # torch declares a property, which its own distributions replace with a dict too.
    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012  # pyright: ignore[reportIncompatibleMethodOverride]

    def __init__(
        self,
        param: Tensor,
        atol: float = 1e-6,
        rtol: float = 1e-6,
        batch_shape: Sequence[int] | None = None,
        event_shape: Sequence[int] | None = None,
    ) -> None:
        self.param: Tensor = param
        self.atol: float = atol
        self.rtol: float = rtol
        event_ndim = len(event_shape) if event_shape else 1
        split = len(batch_shape) if batch_shape else max(param.ndim - event_ndim, 0)
        super().__init__(
            torch.Size(batch_shape or param.shape[:split]),
            torch.Size(event_shape or param.shape[split:]),
        )

    def update(self, param: Tensor) -> None:
        """Give another value from now on, with the same batch and event shapes."""
        self.param = param

    def log_prob(self, value: Tensor) -> Tensor:
        """Return `inf` for each event that is close to the value, and `-inf` for the others."""
        close = (value - self.param).abs() <= self.atol + self.rtol * self.param.abs()
        for _ in self.event_shape:
            close = close.all(-1)
        return torch.where(close, torch.inf, -torch.inf)

    def sample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Return the value, expanded by `sample_shape`."""
        return self.param.expand((*(sample_shape or ()), *self.param.shape))

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """The same as `sample`."""
        return self.sample(sample_shape)

    @property
    def mode(self) -> Tensor:
        """The value."""
        return self.param

    @property
    def mean(self) -> Tensor:
        """The value."""
        return self.param

    @property
    def deterministic_sample(self) -> Tensor:
        """The value."""
        return self.param

"""A normal distribution restricted to an interval."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution, constraints
from torch.distributions.utils import broadcast_all

__all__ = ["TruncatedNormal", "TruncatedStandardNormal"]

_LOG_SQRT_TAU = 0.5 * math.log(math.tau)
# Stands in for an infinite bound, in standard deviations. The density there is exactly zero.
_FAR = 50.0


def _density(z: Tensor) -> Tensor:
    return torch.exp(-0.5 * z.square() - _LOG_SQRT_TAU)


def _lower_tail(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(-z / math.sqrt(2))


class TruncatedNormal(Distribution):
    """The normal distribution with `loc` and `scale`, conditioned on lying between `a` and `b`.

    A bound may be infinite. Samples carry gradients.
    """

    # torch declares a property, which its own distributions replace with a dict too.
    arg_constraints: dict[str, constraints.Constraint] = {  # noqa: RUF012  # pyright: ignore[reportIncompatibleMethodOverride]
        "loc": constraints.real,
        "scale": constraints.positive,
    }
    has_rsample: bool = True
    eps: float = 1e-6  # The least scale.

    loc: Tensor
    scale: Tensor
    a: Tensor
    b: Tensor

    def __init__(
        self,
        loc: Tensor | float,
        scale: Tensor | float,
        a: Tensor | float,
        b: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.loc, spread, self.a, self.b = broadcast_all(loc, scale, a, b)
        self.scale = spread.clamp_min(self.eps)
        if not is_compiling() and not (self.a < self.b).all():
            raise ValueError(f"Expected a < b everywhere, but got a={a} and b={b}.")
        self._low, self._high = self._standard(self.a), self._standard(self.b)
        # An interval above the mean is mirrored, as only the lower tail is precise in floats.
        self._side = torch.where(self._low > 0, -1, 1)
        self._start = _lower_tail(self._side * self._low)
        mass = (_lower_tail(self._side * self._high) - self._start).abs()
        self._mass = mass.clamp_min(torch.finfo(mass.dtype).tiny)
        super().__init__(self.loc.shape, validate_args=validate_args)

    def _standard(self, value: Tensor) -> Tensor:
        finite = value.isfinite()
        z = (torch.where(finite, value, self.loc) - self.loc) / self.scale
        return torch.where(finite, z, value.sign() * _FAR)

    def _edge_terms(self) -> tuple[Tensor, Tensor]:
        """What the bounds add to the first and second moment of a standard normal."""
        low, high = _density(self._low), _density(self._high)
        return (low - high) / self._mass, (self._low * low - self._high * high) / self._mass

    @property
    def support(self) -> constraints.Constraint:
        """The interval."""
        interval: constraints.Constraint = constraints.interval(self.a, self.b)  # type: ignore[no-untyped-call]  # In torch.
        return interval

    @property
    def auc(self) -> Tensor:
        """The probability of the interval before truncation."""
        return self._mass

    @property
    def mean(self) -> Tensor:
        """The mean after truncation."""
        return self.loc + self.scale * self._edge_terms()[0]

    @property
    def mode(self) -> Tensor:
        """The point of the interval that is nearest to `loc`."""
        return self.loc.clamp(self.a, self.b)

    @property
    def deterministic_sample(self) -> Tensor:
        """The mean."""
        return self.mean

    @property
    def variance(self) -> Tensor:
        """The variance after truncation."""
        first, second = self._edge_terms()
        return self.scale.square() * (1 + second - first.square())

    def entropy(self) -> Tensor:
        """The entropy, in nats."""
        return _LOG_SQRT_TAU + (self.scale * self._mass).log() + 0.5 * (1 + self._edge_terms()[1])

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a sample below `value`."""
        covered = _lower_tail(self._side * self._standard(value)) - self._start
        return (self._side * covered / self._mass).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        """The quantile at the probability `value`."""
        z = self._side * torch.special.ndtri(self._start + self._side * value * self._mass)
        quantile: Tensor = self.loc + self.scale * z
        return quantile.clamp(self.a, self.b)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density, which is `-inf` outside the interval."""
        if self._validate_args:
            self._validate_sample(value)
        z = (value - self.loc) / self.scale
        inside = -0.5 * z.square() - _LOG_SQRT_TAU - self.scale.log() - self._mass.log()
        return torch.where((value < self.a) | (value > self.b), -torch.inf, inside)

    def rsample(self, sample_shape: Sequence[int] | None = None) -> Tensor:
        """Draw values by inverting the distribution function."""
        margin = torch.finfo(self._mass.dtype).eps
        uniform = self._mass.new_empty(self._extended_shape(torch.Size(sample_shape or ())))
        return self.icdf(uniform.uniform_(margin, 1 - margin))


class TruncatedStandardNormal(TruncatedNormal):
    """The normal distribution with mean 0 and scale 1, conditioned on lying between `a` and `b`."""

    def __init__(
        self, a: Tensor | float, b: Tensor | float, validate_args: bool | None = None
    ) -> None:
        low, high = broadcast_all(a, b)
        if low.dtype != high.dtype:
            raise ValueError(
                f"Expected a and b in one dtype, but got {low.dtype} and {high.dtype}."
            )
        super().__init__(0.0, 1.0, low, high, validate_args)

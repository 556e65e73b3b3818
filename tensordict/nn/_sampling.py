"""Getting a value from any distribution, and drawing it from a given generator."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.distributions import Independent, constraints

from tensordict._core import deprecations
from tensordict._core.types import Value
from tensordict.nn._switches import InteractionType

# Any: distributions are duck-typed. Their samples may be tensors, tuples or containers, and
# several of the methods used here are optional.
AnyDistribution = Any


def draw(dist: AnyDistribution, shape: torch.Size) -> Value:
    """Sample, with gradients where the distribution offers them."""
    return dist.rsample(shape) if dist.has_rsample else dist.sample(shape)


def score(dist: AnyDistribution, sample: Value) -> Value:
    """The log-probability of a sample. The parts of a tuple are separate arguments."""
    return dist.log_prob(*sample) if isinstance(sample, tuple) else dist.log_prob(sample)


def draw_and_score(
    dist: AnyDistribution, shape: torch.Size, gradients: bool
) -> tuple[Value, Value]:
    """A sample and its log-probability, in one step if the distribution has a method for that."""
    joint = "rsample_and_log_prob" if gradients else "sample_and_log_prob"
    if hasattr(dist, joint):
        sample, log_prob = getattr(dist, joint)(shape)
        return sample, log_prob
    sample = dist.rsample(shape) if gradients else dist.sample(shape)
    return sample, score(dist, sample)


def statistic(dist: AnyDistribution, kind: InteractionType, estimate_size: int | None) -> Value:
    """The value for any interaction type but `RANDOM`.

    A mean without a closed form is estimated from `estimate_size` samples, if that is given.
    """
    if kind is InteractionType.DETERMINISTIC:
        value = getattr(dist, "deterministic_sample", None)
        if value is not None:
            return value
        kind = _deterministic_kind(dist)
    try:
        return getattr(dist, kind.value)
    except (AttributeError, NotImplementedError) as error:
        if kind is not InteractionType.MEAN or estimate_size is None:
            raise NotImplementedError(
                f"{type(dist).__name__} has no {kind.value}. Choose another interaction type."
            ) from error
    return draw(dist, torch.Size([estimate_size])).mean(0)


def _deterministic_kind(dist: AnyDistribution) -> InteractionType:
    while isinstance(dist, Independent):
        dist = dist.base_dist
    if type(dist).__module__.startswith("torch.distributions."):
        return InteractionType.MODE if dist.has_enumerate_support else InteractionType.MEAN
    try:
        unbounded = isinstance(dist.support, type(constraints.real))
    except (AttributeError, NotImplementedError):
        unbounded = True
    kind = InteractionType.MEAN if unbounded else InteractionType.MODE
    deprecations.warn(
        UserWarning,
        f"{type(dist).__name__} does not say which value is its deterministic one, so its "
        f"{kind.value} is used. Give it a deterministic_sample property.",
    )
    return kind


def use_generator(generator: torch.Generator | None) -> contextlib.AbstractContextManager[None]:
    """Make a block draw from `generator`, and leave the global stream as it was.

    torch's distributions take no generator, so its state is lent to the global one.
    """
    return contextlib.nullcontext() if generator is None or is_compiling() else _lend(generator)


@contextlib.contextmanager
def _lend(generator: torch.Generator) -> Iterator[None]:
    device = generator.device
    if device.type == "cpu":
        read, write = torch.get_rng_state, torch.set_rng_state
    else:  # These two are all that CUDA, MPS and XPU have in common.
        backend = torch.get_device_module(device)
        read = functools.partial(backend.get_rng_state, device=device)
        write = functools.partial(backend.set_rng_state, device=device)
    saved = read()
    write(generator.get_state())
    try:
        yield
    finally:
        advanced = read()
        write(saved)
        generator.set_state(advanced)

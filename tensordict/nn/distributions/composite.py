"""A distribution over containers, with one component for each key."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._core import deprecations
from tensordict._core.errors import show_key
from tensordict._core.keys import NestedKey, as_path, unravel_key, unravel_key_list
from tensordict._core.node import Node, as_child
from tensordict._core.types import Shape, Value
from tensordict._tree import walk
from tensordict.nn import _sampling
from tensordict.nn._base import C
from tensordict.nn._entries import read, suffixed, write
from tensordict.nn._switches import InteractionType, composite_lp_aggregate

__all__ = ["CompositeDistribution"]

V = TypeVar("V")

# Any: a mapping is invariant in its keys, so no other type admits both dict[str, V] and
# dict[tuple[str, str], V].
ByKey = Mapping[Any, V]

LOG_PROB_SUFFIX = "_log_prob"
SUMMED_LOG_PROB_KEY = "sample_log_prob"


class CompositeDistribution(Distribution, Mapping[NestedKey, Distribution]):
    """Independent distributions that are sampled and scored together, as a `TensorDict`.

    It is also a mapping from the keys of a sample to the components.

    Args:
        params: Holds, under each name, a container of that component's arguments. Its batch
            size becomes the batch shape.
        distribution_map: The class, or any factory, of each component by name.
        name_map: The key of a component's sample, where that differs from its name.
        extra_kwargs: Further arguments of components, by name.
        log_prob_key: Where `log_prob_composite` puts the sum. `"sample_log_prob"` by default.
        entropy_key: Where `entropy_composite` puts the sum. `"entropy"` by default.
    """

    # torch declares a property, which its own distributions replace with a dict too.
    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012  # pyright: ignore[reportIncompatibleMethodOverride]

    dists: dict[NestedKey, Distribution]
    _log_prob_key: NestedKey | None
    _entropy_key: NestedKey | None

    def __init__(
        self,
        params: TensorCollection,
        distribution_map: ByKey[Callable[..., Distribution]],
        *,
        name_map: ByKey[NestedKey] | None = None,
        extra_kwargs: ByKey[Mapping[str, Value]] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> None:
        extra = _by_shortest_key(extra_kwargs)
        components = {
            name: factory(**_arguments(params, name), **extra.get(name, {}))
            for name, factory in _by_shortest_key(distribution_map).items()
        }
        self._assemble(params, components, name_map, log_prob_key, entropy_key)

    @classmethod
    def from_distributions(
        cls,
        params: TensorCollection,
        distributions: ByKey[Distribution],
        *,
        name_map: ByKey[NestedKey] | None = None,
        log_prob_key: NestedKey | None = None,
        entropy_key: NestedKey | None = None,
    ) -> Self:
        """Combine finished distributions. Only the batch size of `params` is read."""
        self = cls.__new__(cls)
        self._assemble(params, _by_shortest_key(distributions), name_map, log_prob_key, entropy_key)
        return self

    def _assemble(
        self,
        params: Node,
        components: dict[NestedKey, Distribution],
        name_map: ByKey[NestedKey] | None,
        log_prob_key: NestedKey | None,
        entropy_key: NestedKey | None,
    ) -> None:
        keys = sample_keys(components, name_map)
        self.dists = dict(zip(keys, components.values(), strict=True))
        self._log_prob_key, self._entropy_key = log_prob_key, entropy_key
        Distribution.__init__(self, torch.Size(params._shape_), validate_args=False)

    @property
    def log_prob_key(self) -> NestedKey:
        """Where `log_prob_composite` puts the sum. Assigning None restores the default."""
        return unravel_key(self._log_prob_key or SUMMED_LOG_PROB_KEY)

    @log_prob_key.setter
    def log_prob_key(self, key: NestedKey | None) -> None:
        self._log_prob_key = key

    @property
    def entropy_key(self) -> NestedKey:
        """Where `entropy_composite` puts the sum. Assigning None restores the default."""
        return unravel_key(self._entropy_key or "entropy")

    @entropy_key.setter
    def entropy_key(self, key: NestedKey | None) -> None:
        self._entropy_key = key

    def __setstate__(self, state: dict[str, object]) -> None:
        for name, value in state.items():  # Older pickles have the two keys by their public names.
            setattr(self, name, value)

    def __getitem__(self, item: NestedKey) -> Distribution:
        return self.dists[unravel_key(item)]

    def __iter__(self) -> Iterator[NestedKey]:
        return iter(self.dists)

    def __len__(self) -> int:
        return len(self.dists)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.dists})"

    # Values. torch declares tensors for all of these, hence the ignores.

    def _each(self, value_of: Callable[[Distribution], Value], shape: Shape = ()) -> TensorDict:
        values = {key: value_of(dist) for key, dist in self.dists.items()}
        return _container(values, (*shape, *self.batch_shape))

    # Here and below, torch declares tensors where a composite has containers.
    def sample(self, shape: Sequence[int] | None = None) -> TensorDict:  # type: ignore[override]
        """Draw from each component."""
        size = torch.Size(shape or ())
        return self._each(lambda dist: dist.sample(size), size)

    def rsample(self, shape: Sequence[int] | None = None) -> TensorDict:  # type: ignore[override]
        """Draw from each component, with gradients."""
        size = torch.Size(shape or ())
        return self._each(lambda dist: dist.rsample(size), size)

    @property
    def mode(self) -> TensorDict:  # type: ignore[override]
        """The mode of each component."""
        return self._each(lambda dist: dist.mode)

    @property
    def mean(self) -> TensorDict:  # type: ignore[override]
        """The mean of each component."""
        return self._each(lambda dist: dist.mean)

    @property
    def deterministic_sample(self) -> TensorDict:
        """The value of each component under `InteractionType.DETERMINISTIC`."""
        return self._each(lambda d: _sampling.statistic(d, InteractionType.DETERMINISTIC, None))

    # Scores. Each is a container or a tensor as `composite_lp_aggregate()` says, hence `Value`.

    def sample_and_log_prob(self, shape: Sequence[int] | None = None) -> tuple[TensorDict, Value]:
        """Draw a sample, and score it as `log_prob` does."""
        return self._draw_and_score(torch.Size(shape or ()), gradients=False)

    def rsample_and_log_prob(self, shape: Sequence[int] | None = None) -> tuple[TensorDict, Value]:
        """Draw a sample with gradients, and score it as `log_prob` does."""
        return self._draw_and_score(torch.Size(shape or ()), gradients=True)

    def _draw_and_score(self, size: torch.Size, gradients: bool) -> tuple[TensorDict, Value]:
        shape = (*size, *self.batch_shape)
        samples, scores = {}, {}
        for key, dist in self.dists.items():
            sample, log_prob = _sampling.draw_and_score(dist, size, gradients)
            samples[key], scores[suffixed(key, LOG_PROB_SUFFIX)] = sample, log_prob
        parts = _container(scores, shape)
        return _container(samples, shape), total(parts) if composite_lp_aggregate() else parts

    def _log_probs(self, sample: Node) -> TensorDict:
        scores = {
            suffixed(key, LOG_PROB_SUFFIX): dist.log_prob(read(sample, key))
            for key, dist in self.dists.items()
        }
        return _container(scores, sample._shape_)

    def log_prob(self, sample: TensorCollection) -> Value:  # type: ignore[override]
        """Return a `<key>_log_prob` entry for each component or, when aggregating, their sum."""
        parts = self._log_probs(sample)
        return total(parts) if composite_lp_aggregate() else parts

    def log_prob_composite(
        self, sample: TensorCollection, *, include_sum: bool | None = None
    ) -> Value:
        """Return the `<key>_log_prob` entries. When aggregating, they are written into `sample`.

        `include_sum` adds their sum, as aggregating does by default.
        """
        parts = _with_sum(self._log_probs(sample), self.log_prob_key, include_sum)
        if not composite_lp_aggregate():
            return parts
        scores = walk.leaves(parts)
        write(sample, list(scores), list(scores.values()))
        return sample

    def entropy(
        self,
        samples_mc: int = 1,
        *,
        aggregate_probabilities: bool | None = None,
        include_sum: bool | None = None,
    ) -> Value:
        """Return a `<key>_entropy` entry for each component or, when aggregating, their sum.

        Args:
            samples_mc: How many samples estimate an entropy that has no closed form.
            aggregate_probabilities: Deprecated. `set_composite_lp_aggregate` decides.
            include_sum: Whether the entries come with their sum.
        """
        if aggregate_probabilities is not None:
            deprecations.warn(
                DeprecationWarning,
                "aggregate_probabilities has no effect. Use set_composite_lp_aggregate().",
            )
        if composite_lp_aggregate():
            return total(self.entropy_composite(samples_mc, include_sum=False))
        return self.entropy_composite(samples_mc, include_sum=include_sum)

    def entropy_composite(
        self, samples_mc: int = 1, *, include_sum: bool | None = None
    ) -> TensorDict:
        """Return the `<key>_entropy` entries, and their sum if asked or when aggregating."""
        values = {suffixed(k, "_entropy"): _entropy(d, samples_mc) for k, d in self.dists.items()}
        return _with_sum(_container(values, tuple(self.batch_shape)), self.entropy_key, include_sum)

    def cdf(self, sample: C) -> C:  # type: ignore[override]
        """Write a `<key>_cdf` entry for each component into `sample`."""
        values = [dist.cdf(read(sample, key)) for key, dist in self.dists.items()]
        write(sample, [suffixed(key, "_cdf") for key in self.dists], values)
        return sample

    def icdf(self, sample: C) -> C:  # type: ignore[override]
        """Write `<key>_icdf` entries into `sample`, from `<key>_cdf` or else from `<key>`."""
        values = []
        for key, dist in self.dists.items():
            level = read(sample, suffixed(key, "_cdf"), None)
            values.append(dist.icdf(dist.cdf(read(sample, key)) if level is None else level))
        write(sample, [suffixed(key, "_icdf") for key in self.dists], values)
        return sample


def sample_keys(components: ByKey[object], name_map: ByKey[NestedKey] | None) -> list[NestedKey]:
    """The key at which each component is sampled."""
    renamed = _by_shortest_key(name_map)
    keys = unravel_key_list([renamed.get(name, name) for name in _by_shortest_key(components)])
    if len(set(keys)) < len(keys):
        raise ValueError(f"Each component needs a key of its own, but name_map gives {keys}.")
    return keys


def total(parts: Node) -> Tensor:
    """The sum of all entries over all but the batch dimensions."""
    ndim = len(parts._shape_)
    sums = [t.flatten(ndim).sum(-1) if t.ndim > ndim else t for t in walk.tensors(parts)]
    return sum(sums[1:], sums[0])


def _with_sum(parts: TensorDict, key: NestedKey, include_sum: bool | None) -> TensorDict:
    if composite_lp_aggregate() if include_sum is None else include_sum:
        write(parts, [key], [total(parts)])
    return parts


def _entropy(dist: Distribution, samples: int) -> Tensor:
    try:
        return dist.entropy()
    except NotImplementedError:
        return -dist.log_prob(_sampling.draw(dist, torch.Size([samples]))).mean(0)


def _by_shortest_key(by_key: ByKey[V] | None) -> dict[NestedKey, V]:
    return {} if by_key is None else {unravel_key(key): value for key, value in by_key.items()}


def _arguments(params: Node, name: NestedKey) -> dict[str, Value]:
    group = as_child(read(params, name))
    if group is None:
        raise TypeError(
            f"Expected a container of distribution arguments at {show_key(as_path(name))}, such "
            "as {'loc': ..., 'scale': ...}, but found a leaf."
        )
    return {key: read(group, key) for key in group._keys_()}


def _container(values: dict[NestedKey, Value], shape: Shape) -> TensorDict:
    return TensorDict(values, shape)

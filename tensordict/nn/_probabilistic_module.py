"""`ProbabilisticTensorDictModule`: from the parameters of a distribution to a value of it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributions import Distribution

from tensordict._api.collection import TensorCollection
from tensordict._core import deprecations, shapes
from tensordict._core.entries import non_tensor
from tensordict._core.errors import show_key
from tensordict._core.keys import NestedKey, as_path, key_tree
from tensordict._core.node import Node
from tensordict._core.types import ShapeLike, Value
from tensordict._tree import structure, walk
from tensordict._tree.write import assign
from tensordict.nn import _entries, _sampling
from tensordict.nn._base import TensorDictModuleBase
from tensordict.nn._dispatch import dispatched
from tensordict.nn._entries import IGNORED, KeyList, Keys, key_list, read, suffixed, write
from tensordict.nn._switches import (
    InteractionType,
    composite_lp_aggregate,
    interaction_type,
    set_composite_lp_aggregate,
    set_skip_existing,
)
from tensordict.nn.distributions import composite
from tensordict.nn.distributions.composite import LOG_PROB_SUFFIX, CompositeDistribution
from tensordict.nn.distributions.continuous import Delta
from tensordict.nn.distributions.discrete import OneHotCategorical

AGGREGATION_CHANGED = (
    "This {} was built while composite_lp_aggregate() was {}, but it is now {}, which changes its "
    "log-probability keys. Call set_composite_lp_aggregate(...).set() before building modules."
)
_BY_NAME: dict[str, Callable[..., Distribution]] = {
    "delta": Delta,
    "onehotcategorical": OneHotCategorical,
}
_MAX_SEED = 2**62  # As on PyPI's tensordict, so that a seeded run draws the same numbers.


class ProbabilisticTensorDictModule(TensorDictModuleBase):
    """Build a distribution from entries of a container, and write a value of it.

    Args:
        in_keys: The keys of its arguments, each passed under its last part, or a dict from
            argument names to keys.
        out_keys: Where the value goes, or each part of it. A `CompositeDistribution` writes at
            the keys of its components, which are the default.
        default_interaction_type: Which value is taken outside `set_interaction_type`.
        distribution_class: The class of the distribution, or any factory.
        distribution_kwargs: Further arguments for it.
        return_log_prob: Whether the log-probability of the value is written too.
        log_prob_keys: Its key for each output, instead of `<key>_log_prob`.
        log_prob_key: Its key, for a single output or while log-probabilities are aggregated.
        cache_dist: Deprecated. No distribution is kept.
        n_empirical_estimate: How many samples estimate a mean that has no closed form.
        num_samples: Leading dimensions to add to the result, with a value for each element.
        generator: The source of randomness: a generator, a seed, or the key of an entry that
            holds either. A seed in an entry is replaced by the next one.
    """

    in_keys: KeyList
    dist_keys: list[str]
    default_interaction_type: InteractionType
    distribution_class: Callable[..., Distribution]
    distribution_kwargs: Mapping[str, Value]
    return_log_prob: bool
    cache_dist: bool = False
    n_empirical_estimate: int
    num_samples: torch.Size | None

    if TYPE_CHECKING:  # `_compat` adds it.

        def _dist_sample(
            self, dist: Distribution, interaction_type: InteractionType | None = None
        ) -> Value: ...

    def __init__(
        self,
        in_keys: Keys | Mapping[str, NestedKey],
        out_keys: Keys | None = None,
        *,
        default_interaction_type: InteractionType | str = InteractionType.DETERMINISTIC,
        distribution_class: Callable[..., Distribution] | str = Delta,
        distribution_kwargs: Mapping[str, Value] | None = None,
        return_log_prob: bool = False,
        log_prob_keys: Sequence[NestedKey] | None = None,
        log_prob_key: NestedKey | None = None,
        cache_dist: bool = False,
        n_empirical_estimate: int = 1000,
        num_samples: ShapeLike | None = None,
        generator: torch.Generator | int | NestedKey | None = None,
    ) -> None:
        super().__init__()
        if cache_dist:
            deprecations.warn(DeprecationWarning, "cache_dist has no effect. Call get_dist().")
        self.cache_dist = cache_dist
        if isinstance(in_keys, Mapping):
            self.in_keys = key_list(list(in_keys.values()), "in_keys")
            self.dist_keys = list(in_keys)
        else:
            self.in_keys = key_list(in_keys, "in_keys")
            self.dist_keys = [as_path(key)[-1] for key in self.in_keys]
        self.distribution_class = _factory(distribution_class)
        self.distribution_kwargs = {} if distribution_kwargs is None else distribution_kwargs
        self._out_keys = (
            self._default_keys_() if out_keys is None else key_list(out_keys, "out_keys")
        )
        self.default_interaction_type = InteractionType(default_interaction_type)
        self.return_log_prob = return_log_prob
        self.n_empirical_estimate = n_empirical_estimate
        sizes = [num_samples] if isinstance(num_samples, int) else num_samples
        self.num_samples = None if sizes is None else torch.Size(sizes)
        self._aggregates_ = composite_lp_aggregate()
        self._score_keys_ = self._choose_score_keys_(log_prob_keys, log_prob_key)
        self._generator_ = _generator_or_key(generator)

    # Keys.

    def _default_keys_(self) -> list[NestedKey]:
        components = self.distribution_kwargs.get("distribution_map")
        if components is None:
            return [IGNORED]
        return composite.sample_keys(components, self.distribution_kwargs.get("name_map"))

    def _choose_score_keys_(
        self, several: Sequence[NestedKey] | None, one: NestedKey | None
    ) -> list[NestedKey]:
        if several is not None and (one is not None or self._aggregates_):
            raise RuntimeError(
                "log_prob_keys cannot be combined with log_prob_key or with "
                "set_composite_lp_aggregate(True). Pass log_prob_key alone."
            )
        if self._aggregates_:
            keys = key_list([one or composite.SUMMED_LOG_PROB_KEY], "log_prob_key")
        elif several is not None or one is not None:
            if isinstance(several, tuple) and len(self._out_keys) > 1:
                several = list(several)  # For a single output, a tuple is one nested key.
            keys = key_list([one] if one is not None else several or [], "log_prob_keys")
            if len(keys) != len(self._out_keys):
                raise RuntimeError(
                    f"Expected log_prob_keys with a key for each of {self._out_keys}, but got "
                    f"{keys}."
                )
        else:
            return [suffixed(key, LOG_PROB_SUFFIX) for key in self._out_keys]
        if self.return_log_prob:
            _check_apart(keys, self._out_keys)
        return keys

    def _visible_out_keys_(self) -> list[NestedKey]:
        scores = self._score_keys_ if self.return_log_prob else []
        return [*self._out_keys, *[key for key in scores if key not in self._out_keys]]

    def _select_(self, out_keys: Iterable[NestedKey]) -> None:
        raise RuntimeError(
            f"{type(self).__name__} always writes all its outputs. Put it in a "
            "TensorDictSequential and select there."
        )

    def _check_aggregation_(self) -> None:
        if composite_lp_aggregate() != self._aggregates_:
            name, before = type(self).__name__, self._aggregates_
            raise RuntimeError(AGGREGATION_CHANGED.format(name, before, not before))

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """Where log-probabilities are written: a key for each output, or one for their sum."""
        self._check_aggregation_()
        return self._score_keys_

    @property
    def log_prob_key(self) -> NestedKey:
        """The one key in `log_prob_keys`."""
        keys = self.log_prob_keys
        if len(keys) != 1:
            raise RuntimeError(
                f"There are several log-probability keys, {keys}: use log_prob_keys."
            )
        return keys[0]

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The keys of the distribution's arguments."""
        return list(self.in_keys)

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The keys of the value, without those of its log-probability."""
        return list(self._out_keys)

    # The distribution.

    def get_dist(self, tensordict: TensorCollection) -> Distribution:
        """Build the distribution. None is passed for an argument whose entry is missing."""
        arguments = {
            name: read(tensordict, key, None)
            for name, key in zip(self.dist_keys, self.in_keys, strict=True)
        }
        try:
            return self.distribution_class(**arguments, **self.distribution_kwargs)
        except Exception as error:
            if not is_compiling():
                error.add_note(self._explain_failure_(tensordict))
            raise

    def _explain_failure_(self, tensordict: Node) -> str:
        name = _entries.describe(self, self.in_keys, self.out_keys)
        missing = _entries.absent(tensordict, self.in_keys)
        if missing:
            raise MissingArgumentError(_entries.missing_inputs(name, tensordict, missing))
        return (
            f"{name} passed the arguments {self.dist_keys}. To pass entries under other names, "
            "give in_keys as a dict from argument to key."
        )

    def build_dist_from_params(self, tensordict: TensorCollection) -> Distribution:
        """The same as `get_dist`."""
        return self.get_dist(tensordict)

    def log_prob(self, tensordict: TensorCollection, *, dist: Distribution | None = None) -> Value:
        """Score the value that the container holds, under `dist` or else `get_dist(tensordict)`.

        The result is a tensor. For a composite distribution it is a container with the
        `log_prob_keys`, unless those are aggregated.
        """
        if dist is None:
            dist = self.get_dist(tensordict)
        if not isinstance(dist, CompositeDistribution):
            return _sampling.score(dist, self._stored_value_(tensordict, dist))
        self._check_aggregation_()
        parts = _score_by_part(dist, tensordict)
        if not self._aggregates_:
            return self._renamed_(parts)
        assign.Update().run(tensordict, parts)
        return composite.total(parts)

    def _stored_value_(self, tensordict: Node, dist: Distribution) -> Value:
        if isinstance(dist, CompositeDistribution):
            return structure.select(tensordict, key_tree(dist.dists), strict=True)
        values = [read(tensordict, key) for key in self._out_keys]
        return values[0] if len(values) == 1 else tuple(values)

    def _renamed_(self, parts: Node) -> Node:
        """Move log-probabilities from their default keys to those that were asked for."""
        if self._aggregates_:
            return parts
        defaults = [suffixed(key, LOG_PROB_SUFFIX) for key in self._out_keys]
        pairs = zip(defaults, self._score_keys_, strict=True)
        moves = {as_path(old): as_path(new) for old, new in pairs if old != new}
        return structure.without_empty(structure.rename(parts, moves, False)) if moves else parts

    # Calling.

    @dispatched
    @set_skip_existing(None)
    def forward(
        self,
        tensordict: TensorCollection,
        tensordict_out: Node | None = None,
        _requires_sample: bool = True,
    ) -> Node:
        """Write a value, into `tensordict_out` if given. `num_samples` makes a new container.

        A sequence that has already written the value passes `_requires_sample=False`.
        """
        target = tensordict if tensordict_out is None else tensordict_out
        dist = self.get_dist(tensordict)
        if not _requires_sample:
            if self.return_log_prob:
                value = self._stored_value_(tensordict, dist)
                self._write_score_(target, _score_by_part(dist, value))
            return target
        generator, advance = self._find_generator_(tensordict)
        with _sampling.use_generator(generator):
            value, log_prob = self._value_and_score_(dist)
        if advance is not None:
            advance(generator)
        if self.num_samples is not None:
            shape = target._shape_
            target = target._transform_(shapes.expand(shape, (*self.num_samples, *shape)))
        self._write_value_(target, value)
        if log_prob is not None:
            self._write_score_(target, log_prob)
        return target

    def _value_(self, dist: Distribution, kind: InteractionType | None) -> Value:
        kind = kind or self.default_interaction_type
        size = self.num_samples or torch.Size()
        if kind is InteractionType.RANDOM:
            return _sampling.draw(dist, size)
        value = _sampling.statistic(dist, kind, self.n_empirical_estimate)
        if not size:
            return value
        if isinstance(value, tuple):
            return tuple([part.expand((*size, *part.shape)) for part in value])
        return value.expand((*size, *value.shape))

    def _value_and_score_(self, dist: Distribution) -> tuple[Value, Value]:
        kind = interaction_type() or self.default_interaction_type
        if not self.return_log_prob:
            return self._value_(dist, kind), None
        if kind is not InteractionType.RANDOM:
            value = self._value_(dist, kind)
            return value, _score_by_part(dist, value)
        with _by_part(dist):
            return _sampling.draw_and_score(
                dist, self.num_samples or torch.Size(), dist.has_rsample
            )

    def _write_value_(self, target: Node, value: Value) -> None:
        if isinstance(value, Node):
            return assign.Update().run(target, value)
        parts = value if isinstance(value, tuple) else (value,)
        if len(parts) != len(self._out_keys):
            raise RuntimeError(
                f"The distribution gave {len(parts)} value(s) for the out_keys {self._out_keys}."
            )
        return write(target, self._out_keys, parts)

    def _write_score_(self, target: Node, log_prob: Value) -> None:
        keys = self.log_prob_keys
        if not isinstance(log_prob, Node):
            return write(target, [self.log_prob_key], [log_prob])
        assign.Update().run(target, self._renamed_(log_prob))
        return write(target, keys, [composite.total(log_prob)]) if self._aggregates_ else None

    def _find_generator_(
        self, tensordict: Node
    ) -> tuple[torch.Generator | None, Callable[[Any], None] | None]:  # Any: that same generator.
        """The generator of one call, and the function that stores its next seed, if it has one."""
        key = self._generator_
        if key is None or is_compiling():
            return None, None
        source = key if isinstance(key, torch.Generator) else read(tensordict, key, None)
        if (
            isinstance(key, torch.Generator)
            or source is None
            or isinstance(source, torch.Generator)
        ):
            return source, None
        if not isinstance(source, int) and not (isinstance(source, Tensor) and source.numel() == 1):
            raise TypeError(f"Expected a generator or one seed at {key!r}, but got {source!r}.")
        tensors = [read(tensordict, name, None) for name in self.in_keys]
        tensors = [walk.tensors(t)[0] if isinstance(t, Node) else t for t in tensors]
        device = next((t.device for t in tensors if isinstance(t, Tensor)), None)

        def advance(generator: torch.Generator) -> None:
            seed = torch.randint(_MAX_SEED, (), generator=generator, device=generator.device)
            _write_seed(tensordict, key, source, seed)

        return torch.Generator(device).manual_seed(int(source)), advance

    def _repr_fields_(self) -> dict[str, object]:
        options = (
            "distribution_class",
            "distribution_kwargs",
            "default_interaction_type",
            "num_samples",
        )
        return {**super()._repr_fields_(), **{name: getattr(self, name) for name in options}}


class MissingArgumentError(KeyError, TypeError, ValueError):
    """A distribution failed for want of an entry. It is also what the distribution would raise."""


def _by_part(dist: Distribution) -> contextlib.AbstractContextManager[None]:
    """Make a composite distribution score each component by itself."""
    if not (isinstance(dist, CompositeDistribution) and composite_lp_aggregate()):
        return contextlib.nullcontext()
    return set_composite_lp_aggregate(False, thread_local=not is_compiling())


def _score_by_part(dist: Distribution, value: Value) -> Value:
    with _by_part(dist):
        return _sampling.score(dist, value)


def _write_seed(tensordict: Node, key: NestedKey, old: Tensor | int, seed: Tensor) -> None:
    if isinstance(old, Tensor):
        write(tensordict, [key], [seed.to(old.device).reshape(old.shape)])
    else:
        write(tensordict, [key], [non_tensor.single(int(seed), tensordict._shape_)])


def _factory(distribution_class: Callable[..., Distribution] | str) -> Callable[..., Distribution]:
    found = (
        _BY_NAME.get(distribution_class.lower())
        if isinstance(distribution_class, str)
        else distribution_class
    )
    if not callable(found):
        raise TypeError(
            f"distribution_class must be callable or one of {list(_BY_NAME)}, but got "
            f"{distribution_class!r}."
        )
    return found


def _generator_or_key(
    generator: torch.Generator | int | NestedKey | None,
) -> torch.Generator | NestedKey | None:
    if isinstance(generator, int):
        return torch.Generator().manual_seed(generator)
    if generator is None or isinstance(generator, torch.Generator):
        return generator
    return as_path(generator)


def _check_apart(score_keys: Sequence[NestedKey], sample_keys: Sequence[NestedKey]) -> None:
    for score in map(as_path, score_keys):
        for sample in map(as_path, sample_keys):
            if score[: len(sample)] == sample[: len(score)]:
                raise ValueError(
                    f"The log-probability at {show_key(score)} would overwrite the sample at "
                    f"{show_key(sample)}. Choose another key."
                )

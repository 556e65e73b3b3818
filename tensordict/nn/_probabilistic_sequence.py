"""`ProbabilisticTensorDictSequential`: a sequence that can hand out its distribution."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch.distributions import Distribution
from typing_extensions import deprecated

from tensordict._api.collection import TensorCollection
from tensordict._core.keys import NestedKey, key_tree
from tensordict._core.node import Node
from tensordict._core.types import Value
from tensordict._tree.write import assign, coerce
from tensordict.nn import _entries
from tensordict.nn._base import C, TensorDictModuleBase
from tensordict.nn._entries import Inplace, Keys, key_list
from tensordict.nn._probabilistic_module import ProbabilisticTensorDictModule
from tensordict.nn._switches import InteractionType, interaction_type, set_interaction_type
from tensordict.nn.distributions.composite import CompositeDistribution
from tensordict.nn.sequence import NamedSteps, Steps, TensorDictSequential, as_container, steps_in


class ProbabilisticTensorDictSequential(TensorDictSequential):
    """A sequence with probabilistic modules, which also offers `get_dist` and `log_prob`.

    Args:
        *modules: As for `TensorDictSequential`. Usually only the last one is probabilistic.
        partial_tolerant: Whether to skip a module whose inputs are missing.
        return_composite: Whether its distribution joins those of all probabilistic modules, or
            is that of the last module. By default they are joined unless the last is the only one.
        selected_out_keys: The outputs to keep.
        inplace: Where the outputs go.
    """

    return_composite: bool

    if TYPE_CHECKING:  # `_compat` adds it.

        @property
        @deprecated("Use get_dist_params().")
        def det_part(self) -> TensorDictSequential:
            """A sequence of all modules but the last."""
            ...

    def __init__(
        self,
        *modules: Steps,
        partial_tolerant: bool = False,
        return_composite: bool | None = None,
        selected_out_keys: Keys | None = None,
        inplace: Inplace = None,
    ) -> None:
        steps = as_container(modules)
        self._composite_option_ = return_composite
        self._inspect_(steps_in(steps))
        # A subclass may mix in a sequence that takes only separate modules and these options.
        given: Any = [steps] if isinstance(steps, torch.nn.ModuleDict) else steps  # Any: as above.
        super().__init__(*given, partial_tolerant=partial_tolerant, inplace=inplace)
        if selected_out_keys is not None:
            self._select_(key_list(selected_out_keys, "selected_out_keys"))

    def _inspect_(self, steps: list[TensorDictModuleBase]) -> None:
        """Check the modules, and work out what depends on them."""
        if not steps:
            raise ValueError(f"{type(self).__name__} needs at least one module.")
        *earlier, last = steps
        if self._composite_option_ is False and not _is_probabilistic(last):
            raise TypeError(
                "With return_composite=False the last module must be probabilistic, but it is a "
                f"{type(last).__name__}."
            )
        joins = not _is_probabilistic(last) or any(_is_probabilistic(step) for step in earlier)
        self.return_composite = (
            joins if self._composite_option_ is None else self._composite_option_
        )
        written = [key for step in earlier for key in step.out_keys]
        sampled = last.dist_sample_keys if _is_probabilistic(last) else []
        self._presampled_ = bool(sampled) and all(key in written for key in sampled)

    def _replace_steps_(self, named: NamedSteps) -> None:
        self._inspect_([step for _, step in named])
        super()._replace_steps_(named)

    def _class_for_(self, named: NamedSteps) -> type[TensorDictSequential]:
        probabilistic = any(_is_probabilistic(module) for _, module in named)
        return super()._class_for_(named) if probabilistic else TensorDictSequential

    # What the probabilistic modules have in common, from the last to the first.

    def _samplers_(self) -> list[ProbabilisticTensorDictModule]:
        found: list[ProbabilisticTensorDictModule] = []
        for step in reversed(self._steps_()):
            if isinstance(step, ProbabilisticTensorDictSequential):
                found += step._samplers_()
            elif isinstance(step, ProbabilisticTensorDictModule):
                found.append(step)
        return found

    def _last_sampler_(self) -> ProbabilisticTensorDictModule:
        samplers = self._samplers_()
        if not samplers:
            raise RuntimeError(f"This {type(self).__name__} has no probabilistic module.")
        return samplers[0]

    @property
    def log_prob_keys(self) -> list[NestedKey]:
        """The log-probability keys of the probabilistic modules, from the last to the first."""
        return [key for module in self._samplers_() for key in module.log_prob_keys]

    @property
    def log_prob_key(self) -> NestedKey:
        """The one key in `log_prob_keys`. With several, there is no such attribute."""
        keys = self.log_prob_keys
        if len(keys) != 1:
            raise AttributeError(f"The log-probability keys are {keys}: use log_prob_keys.")
        return keys[0]

    @property
    def dist_params_keys(self) -> list[NestedKey]:
        """The keys of the distributions' arguments, from the last module to the first."""
        return [key for module in self._samplers_() for key in module.dist_params_keys]

    @property
    def dist_sample_keys(self) -> list[NestedKey]:
        """The keys of the sampled values, from the last module to the first."""
        return [key for module in self._samplers_() for key in module.dist_sample_keys]

    @property
    def num_samples(self) -> tuple[int, ...]:
        """The leading dimensions that a call adds to the batch size."""
        return tuple([size for module in self._samplers_() for size in module.num_samples or ()])

    @property
    def default_interaction_type(self) -> InteractionType | None:
        """That of the last module that has one, or else `interaction_type()`."""
        for step in reversed(self._steps_()):
            default: InteractionType | None = getattr(step, "default_interaction_type", None)
            if default is not None:
                return default
        return interaction_type()

    # Running.

    def _run_all_(self, tensordict: Node, kwargs: dict[str, Value]) -> Node:
        # An outer sequence that has written the value passes this on, as it does to a sampler.
        requires_sample = kwargs.pop("_requires_sample", True)
        tensordict = self._run_earlier_(tensordict, kwargs, not self.return_composite)
        last = self._steps_()[-1]
        if self._presampled_ or (not requires_sample and _is_probabilistic(last)):
            return self._run_step_(last, tensordict, {"_requires_sample": False})
        return self._run_step_(last, tensordict, _options_for(last, kwargs))

    def _run_earlier_(self, tensordict: Node, kwargs: dict[str, Value], share_type: bool) -> Node:
        """Run all modules but the last. With `share_type`, its default applies to them too."""
        block: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if share_type and interaction_type() is None:
            local = not torch.compiler.is_compiling()
            block = set_interaction_type(self.default_interaction_type, thread_local=local)
        with block:
            for step in self._steps_()[:-1]:
                tensordict = self._run_step_(step, tensordict, _options_for(step, kwargs))
        return tensordict

    def get_dist_params(self, tensordict: C, tensordict_out: C | None = None, **kwargs: Value) -> C:
        """Run all modules but the last. With `tensordict_out`, the input is left as it is."""
        scratch = tensordict if tensordict_out is None else coerce.shallow_copy(tensordict)
        result: Any = self._run_earlier_(scratch, kwargs, True)  # Any: steps return their input.
        if tensordict_out is not None:
            keys = [key for step in self._steps_()[:-1] for key in step.out_keys]
            assign.Update().run(tensordict_out, result, key_tree(keys))
            return tensordict_out
        same: C = result
        return same

    def build_dist_from_params(self, tensordict: TensorCollection) -> Distribution:
        """Build the last distribution from arguments that the container already holds."""
        return self._last_sampler_().get_dist(tensordict)

    def get_dist(
        self,
        tensordict: TensorCollection,
        tensordict_out: TensorCollection | None = None,
        **kwargs: Value,
    ) -> Distribution:
        """Run the modules that compute the arguments, and return the distribution.

        Intermediate entries go into `tensordict_out` or else the input. A composite result writes
        none, and each of its components is conditional on a draw from those before it.
        """
        if self.return_composite:
            return self._joint_(tensordict, kwargs, keep_values=False)
        parameters = self.get_dist_params(tensordict, tensordict_out, **kwargs)
        return self._last_step_().get_dist(parameters)

    def _last_step_(self) -> ProbabilisticTensorDictModule | ProbabilisticTensorDictSequential:
        return self._steps_()[-1]  # type: ignore[return-value]  # Unless `return_composite`.

    def _flat_steps_(self, contributes: bool = True) -> Iterator[tuple[Value, bool]]:
        """Each module, nested ones included, and whether it is part of the distribution."""
        steps = self._steps_()
        for position, step in enumerate(steps):
            counts = contributes and (self.return_composite or position == len(steps) - 1)
            if isinstance(step, ProbabilisticTensorDictSequential):
                yield from step._flat_steps_(counts)
            else:
                yield step, counts and isinstance(step, ProbabilisticTensorDictModule)

    def _joint_(
        self, tensordict: TensorCollection, kwargs: dict[str, Value], keep_values: bool
    ) -> CompositeDistribution:
        self._last_sampler_()
        scratch: Any = coerce.shallow_copy(tensordict)  # Any: steps return containers.
        components: dict[NestedKey, Distribution] = {}
        steps = list(self._flat_steps_())
        for position, (step, counts) in enumerate(steps):
            if counts:
                dist = step.get_dist(scratch)
                joint = isinstance(dist, CompositeDistribution)
                components.update(dist.dists if joint else {step.dist_sample_keys[0]: dist})
                if position == len(steps) - 1:
                    break
                if keep_values and not _entries.absent(scratch, step.dist_sample_keys):
                    # Drawn all the same, so that a seeded run matches one on PyPI's tensordict.
                    step._value_(dist, interaction_type())
                    continue
            scratch = self._run_step_(step, scratch, _options_for(step, kwargs))
        return CompositeDistribution.from_distributions(tensordict, components)

    def log_prob(
        self,
        tensordict: TensorCollection,
        tensordict_out: TensorCollection | None = None,
        *,
        dist: Distribution | None = None,
        **kwargs: Value,
    ) -> Value:
        """Score the values that the container holds, each given the ones before it.

        The result is as in `ProbabilisticTensorDictModule.log_prob`. With `tensordict_out`,
        intermediate entries stay out of the input.
        """
        if tensordict_out is not None:
            tensordict = coerce.shallow_copy(tensordict)
        if not self.return_composite:
            dist = self.get_dist(tensordict, **kwargs) if dist is None else dist
            return self._last_step_().log_prob(tensordict, dist=dist)
        joint: Any = (
            self._joint_(tensordict, kwargs, True) if dist is None else dist
        )  # Any: as below.
        scores = joint.log_prob(tensordict)  # A container, or its sum when aggregating.
        if isinstance(scores, Node):
            for module in self._samplers_():
                scores = module._renamed_(scores)
        return scores


def _is_probabilistic(
    module: object,
) -> TypeGuard[ProbabilisticTensorDictModule | ProbabilisticTensorDictSequential]:
    return isinstance(module, (ProbabilisticTensorDictModule, ProbabilisticTensorDictSequential))


def _options_for(module: object, kwargs: dict[str, Value]) -> dict[str, Value]:
    return {} if isinstance(module, ProbabilisticTensorDictModule) else kwargs

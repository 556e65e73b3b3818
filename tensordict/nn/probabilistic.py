"""Modules that build a distribution from a container and write a value of it."""

from tensordict.nn._probabilistic_module import ProbabilisticTensorDictModule
from tensordict.nn._probabilistic_sequence import ProbabilisticTensorDictSequential
from tensordict.nn._switches import InteractionType, interaction_type, set_interaction_type

__all__ = [
    "InteractionType",
    "ProbabilisticTensorDictModule",
    "ProbabilisticTensorDictSequential",
    "interaction_type",
    "set_interaction_type",
]

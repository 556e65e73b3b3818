"""Keys take their shortest spelling, wherever they are declared."""

import torch
from torch.distributions import Normal

from tensordict import TensorDict
from tensordict.nn import (
    CompositeDistribution,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
)

NORMAL = {"loc": torch.zeros(2), "scale": torch.ones(2)}


def test_in_the_body_of_a_class_and_assigned_over_it():
    class Declared(TensorDictModuleBase):
        in_keys = [("a",), ("n", ("b",))]
        out_keys = []

    module = Declared()
    module.out_keys = [(("c",),)]
    assert (module.in_keys, module.out_keys, Declared.out_keys) == (["a", ("n", "b")], ["c"], [])


def test_a_tuple_of_log_prob_keys():
    components = {"u": Normal, ("arm", "v"): Normal}
    module = ProbabilisticTensorDictModule(
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": components},
        return_log_prob=True,
        log_prob_keys=("u_lp", ("arm", ("v_lp",))),
    )
    result = module(TensorDict(params=dict.fromkeys(components, NORMAL)))
    assert module.log_prob_keys == ["u_lp", ("arm", "v_lp")] and ("arm", "v_lp") in result


def test_the_keys_of_the_sums_of_a_composite():
    dist = CompositeDistribution(TensorDict(u=NORMAL), {"u": Normal}, log_prob_key=("a", ("b",)))
    assert dist.log_prob_key == ("a", "b")
    dist.log_prob_key, dist.entropy_key = None, ("h",)
    assert (dist.log_prob_key, dist.entropy_key) == ("sample_log_prob", "h")


def test_a_nested_sequence_keeps_a_value_that_was_written_before_it():
    sampler = ProbabilisticTensorDictModule(
        ["loc", "scale"], "x", distribution_class=Normal, return_log_prob=True
    )
    policy = ProbabilisticTensorDictSequential(
        TensorDictModule(lambda loc: loc + 5, "loc", "x"),
        ProbabilisticTensorDictSequential(sampler),
    )
    result = policy(TensorDict(NORMAL))
    assert result["x"].tolist() == [5, 5] and (result["x_log_prob"] < -13).all()

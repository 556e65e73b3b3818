import math

import pytest
import torch
from torch import distributions as D
from torch.testing import assert_close

from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    CompositeDistribution,
    NormalParamExtractor,
    OneHotCategorical,
    TruncatedNormal,
    add_custom_mapping,
    inv_softplus,
    mappings,
    rand_one_hot,
    set_composite_lp_aggregate,
)
from tensordict.nn.distributions import Delta


def test_mappings():
    zero = torch.zeros(())
    at_zero = {"biased_softplus": 1, "biased_softplus_2_0.5": 2, "expln": 1, "none": 0, "exp": 1}
    for name, expected in at_zero.items():
        assert mappings(name)(zero).item() == pytest.approx(expected)
    x = torch.tensor([-1.0, 200.0], requires_grad=True)
    assert torch.autograd.grad(mappings("expln")(x).sum(), x)[0].isfinite().all()
    assert_close(inv_softplus(mappings("softplus")(x)), x)
    add_custom_mapping("squared", torch.square)
    assert mappings("squared") is torch.square
    with pytest.raises(NotImplementedError, match="Did you mean 'softplus'"):
        mappings("softpls")
    with pytest.raises(ValueError, match="one or two numbers"):
        mappings("biased_softplus_1_2_3")


def test_layers_for_normal_parameters():
    loc, scale, other = NormalParamExtractor("relu", 0.5)(torch.tensor([1.0, 2, -3, 4]), None)
    assert (loc.tolist(), scale.tolist(), other) == ([1, 2], [0.5, 4], None)
    learned = AddStateIndependentNormalScale(2, init_value=1)
    assert_close(learned(torch.zeros(3, 2))[1], torch.full((3, 2), math.e))
    assert len(list(learned.parameters())) == 1
    assert len(list(AddStateIndependentNormalScale(make_param=False).buffers())) == 1
    with pytest.raises(RuntimeError, match=r"\[2\].*\[3\]"):
        learned(torch.zeros(3))


def test_delta():
    value = torch.zeros(2, 3)
    delta = Delta(value)
    assert delta.mean is delta.mode is delta.deterministic_sample is value
    assert delta.rsample((4,)).shape == (4, 2, 3)
    assert delta.log_prob(torch.eye(3)[1:] * torch.tensor([[0], [1]])).tolist() == [
        math.inf,
        -math.inf,
    ]
    assert Delta(value, batch_shape=[2, 3]).log_prob(value).shape == (2, 3)
    assert Delta(value, event_shape=[2, 3]).log_prob(value).shape == ()


def test_one_hot():
    probs = torch.tensor([0.1, 0.2, 0.7], requires_grad=True)
    dist = OneHotCategorical(probs=probs[:, None])
    draws = [
        dist.sample((4000,)),
        dist.rsample((4000,)),
        rand_one_hot(probs.expand(4000, 3), do_softmax=False),
        rand_one_hot(probs.log().expand(4000, 3)),
    ]
    for drawn in draws:
        assert (drawn.sum(-1) == 1).all()
        assert_close(drawn.float().mean(0), probs, atol=0.03, rtol=0)
    assert draws[1].requires_grad
    assert dist.deterministic_sample.tolist() == [0, 0, 1]
    assert_close(dist.log_prob(dist.mode), probs[2].log())


@pytest.mark.parametrize(("a", "b"), [(-1, 2), (12, 14), (-14, -12), (0, math.inf)])
def test_truncated_normal_against_integration(a, b):
    loc = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    dist = TruncatedNormal(loc, 2.0, a, b)
    grid = torch.linspace(a, min(b, 30), 20001, dtype=torch.float64)
    density = D.Normal(loc, 2.0).log_prob(grid).exp()
    density = density / torch.trapezoid(density, grid)
    mean = torch.trapezoid(density * grid, grid)
    close = {"atol": 1e-4, "rtol": 1e-4}
    assert_close(dist.log_prob(grid).exp(), density, **close)
    assert_close(dist.deterministic_sample, mean, **close)
    assert_close(dist.variance, torch.trapezoid(density * (grid - mean) ** 2, grid), **close)
    assert_close(dist.entropy(), -torch.trapezoid(density * density.log(), grid), **close)
    assert_close(dist.mode, grid[density.argmax()], atol=1e-2, rtol=0)
    assert_close(dist.icdf(dist.cdf(grid[100])), grid[100])
    drawn = dist.rsample((4000,))
    assert_close(drawn.mean(), mean, atol=0.08, rtol=0)
    assert torch.autograd.grad(drawn.sum(), loc)[0].isfinite()


def test_truncated_normal_outside_its_interval():
    assert TruncatedNormal(0, 1, -1, 1, validate_args=False).log_prob(torch.tensor(2)) == -math.inf
    with pytest.raises(ValueError, match="a < b"):
        TruncatedNormal(0, 1, 1, -1)


def composite(**options):
    params = TensorDict(
        c={"loc": torch.ones(3, 2)}, n={"d": {"logits": torch.eye(3)}}, batch_size=[3]
    )
    kinds = {"c": D.Normal, ("n", "d"): D.Categorical}
    return CompositeDistribution(params, kinds, extra_kwargs={"c": {"scale": 2.0}}, **options)


def test_composite_values():
    dist = composite(name_map={("c",): "x"})
    assert (list(dist), len(dist)) == (["x", ("n", "d")], 2)
    assert dist.sample((5,)).batch_size == (5, 3)
    assert (dist.mode == dist.deterministic_sample).all()
    assert dist.mean["x"].tolist() == [[1, 1]] * 3
    assert "Normal" in repr(dist)


def test_composite_scores():
    dist = composite()
    sample, joint = dist.sample_and_log_prob((5,))
    normal, category = dist["c"].log_prob(sample["c"]), dist["n", "d"].log_prob(sample["n", "d"])
    assert (joint == dist.log_prob(sample)).all()
    assert_close(joint["n", "d_log_prob"], category)
    summed = dist.log_prob_composite(sample, include_sum=True)["sample_log_prob"]
    assert_close(summed, normal.sum(-1) + category)
    entropies = dist.entropy(include_sum=True)
    assert_close(entropies["c_entropy"], dist["c"].entropy())
    with set_composite_lp_aggregate(True):
        assert_close(dist.log_prob(sample), summed)
        assert dist.log_prob_composite(sample) is sample
        assert_close(sample["sample_log_prob"], summed)
        with pytest.warns(DeprecationWarning, match="set_composite_lp_aggregate"):
            assert_close(dist.entropy(aggregate_probabilities=False), entropies["entropy"])


def test_composite_of_finished_distributions():
    loc = torch.zeros(3, requires_grad=True)
    shifted = D.TransformedDistribution(D.Normal(loc, 1), D.AffineTransform(1, 1))
    dist = CompositeDistribution.from_distributions(TensorDict(batch_size=[3]), {"x": shifted})
    assert dist.rsample_and_log_prob()[0]["x"].requires_grad
    assert_close(dist.entropy(4000)["x_entropy"], D.Normal(loc, 1).entropy(), atol=0.05, rtol=0)
    sample = dist.rsample()
    assert_close(dist.icdf(sample.copy())["x_icdf"], sample["x"])
    assert_close(dist.icdf(dist.cdf(sample).exclude("x"))["x_icdf"], sample["x"])


def test_composite_mistakes():
    with pytest.raises(ValueError, match="key of its own"):
        composite(name_map={"c": ("n", "d")})
    with pytest.raises(KeyError, match="'c'"):
        CompositeDistribution(TensorDict(), {"c": D.Normal})
    with pytest.raises(TypeError, match="leaf"):
        CompositeDistribution(TensorDict(c=torch.zeros(1)), {"c": D.Normal})


def test_delta_takes_another_value():
    delta = Delta(torch.zeros(2))
    delta.update(torch.ones(2))
    assert delta.sample().tolist() == [1, 1]


def test_auc_is_the_probability_of_the_interval():
    normal = torch.distributions.Normal(1.0, 2.0)
    expected = normal.cdf(torch.tensor(4.0)) - normal.cdf(torch.tensor(2.0))
    torch.testing.assert_close(TruncatedNormal(1.0, 2.0, 2.0, 4.0).auc, expected)

import pytest
import torch
from torch import distributions as D
from torch.testing import assert_close

from tensordict import NonTensorData, TensorDict
from tensordict.nn import (
    CompositeDistribution,
    TensorDictModule,
    TensorDictSequential,
    set_composite_lp_aggregate,
    set_interaction_type,
)
from tensordict.nn import ProbabilisticTensorDictModule as Sampler
from tensordict.nn import ProbabilisticTensorDictSequential as Policy

LOC, SCALE = torch.arange(3.0), torch.ones(3)
NORMAL = D.Normal(LOC, SCALE)


def data(**more):
    torch.manual_seed(0)
    return TensorDict(loc=LOC, scale=SCALE, batch_size=[3], **more)


def normal(out="x", loc="loc", **options):
    options.setdefault("distribution_class", D.Normal)
    return Sampler({"loc": loc, "scale": "scale"}, out, **options)


def first_draw(*shape):
    torch.manual_seed(0)
    return NORMAL.rsample(shape)


def test_interaction_types():
    module = normal(distribution_class=D.LogNormal, default_interaction_type="mode")
    dist = D.LogNormal(LOC, SCALE)
    assert_close(module(data())["x"], dist.mode)
    for kind, expected in [
        ("mean", dist.mean),
        ("deterministic", dist.mean),
        ("random", first_draw().exp()),
    ]:
        with set_interaction_type(kind):
            assert_close(module(data())["x"], expected)
    with set_interaction_type("median"), pytest.raises(NotImplementedError, match="median"):
        module(data())


def test_deterministic_values():
    def bits(logits):
        return D.Independent(D.Bernoulli(logits=logits), 1)

    def shifted(loc, scale):
        return D.TransformedDistribution(D.Normal(loc, scale), D.AffineTransform(1, 1))

    assert Sampler("logits", "x", distribution_class=bits)(LOC - 0.5).tolist() == [0, 1, 1]
    assert Sampler(("n", "param"), "x", distribution_class="Delta")(n_param=LOC) is LOC
    estimated = normal(distribution_class=shifted, n_empirical_estimate=50)(data())["x"]
    assert_close(estimated, first_draw(50).mean(0) + 1)


@pytest.mark.parametrize(("base", "kind"), [(D.Normal, "mean"), (D.LogNormal, "mode")])
def test_an_unknown_distribution_warns(base, kind):
    with pytest.warns(UserWarning, match=kind):
        value = normal(distribution_class=type("Mine", (base,), {}))(LOC, SCALE)
    assert_close(value, getattr(base(LOC, SCALE), kind))


@pytest.mark.parametrize("kind", ["random", "mean"])
def test_log_probabilities_and_several_samples(kind):
    module = normal(("n", "x"), return_log_prob=True, num_samples=4, default_interaction_type=kind)
    given = data()
    result = module(given)
    assert module.out_keys == [("n", "x"), ("n", "x_log_prob")]
    assert (result.batch_size, "n" in given) == ((4, 3), False)
    assert_close(result["n", "x"], first_draw(4) if kind == "random" else LOC.expand(4, 3))
    assert_close(result[module.log_prob_key], NORMAL.log_prob(result["n", "x"]))
    assert_close(module.log_prob(result), result[module.log_prob_key])


class Pair(D.Normal):
    deterministic_sample = (LOC, -LOC)

    def log_prob(self, first, second):
        return first - second

    def rsample_and_log_prob(self, shape):
        return self.deterministic_sample, SCALE


def test_a_distribution_of_tuples_that_scores_its_own_draw():
    with set_composite_lp_aggregate(True):
        module = normal(["x", "y"], distribution_class=Pair, return_log_prob=True, num_samples=1)
        assert_close(module(data())["sample_log_prob"][0], 2 * LOC)
        module.num_samples = None
        with set_interaction_type("random"):
            assert module(data())["sample_log_prob"] is SCALE
    with pytest.raises(RuntimeError, match="was built while"):
        module(data())
    with pytest.raises(RuntimeError, match="2 value"):
        normal(distribution_class=Pair)(data())


def joint(**options):
    kinds = {"distribution_map": {"c": D.Normal, ("n", "d"): D.Bernoulli}}
    module = Sampler(
        {"params": "p"},
        distribution_class=CompositeDistribution,
        distribution_kwargs=kinds,
        return_log_prob=True,
        **options,
    )
    return module, data(p={"c": {"loc": LOC, "scale": SCALE}, "n": {"d": {"logits": LOC + 1}}})


@pytest.mark.parametrize("kind", ["random", "mode"])
def test_composite_keys(kind):
    module, td = joint(log_prob_keys=["lc", "ld"], default_interaction_type=kind)
    assert set(module(td).exclude("p", "loc", "scale").keys(True, True)) == set(module.out_keys)
    assert_close(td["lc"], NORMAL.log_prob(td["c"]))
    assert (module.log_prob(td) == td.select("lc", "ld")).all()
    with pytest.raises(RuntimeError, match="several"):
        assert module.log_prob_key
    with set_composite_lp_aggregate(True):
        module, td = joint(default_interaction_type=kind)
        assert_close(module(td)["sample_log_prob"], td["c_log_prob"] + td["n", "d_log_prob"])
        assert_close(module.log_prob(td), td["sample_log_prob"])


def test_generators():
    def draw(generator, **entries):
        td = TensorDict(loc=LOC, scale=SCALE, **entries)
        return normal(generator=generator, default_interaction_type="random")(td)

    expected, state = first_draw(), torch.get_rng_state()
    generator = torch.Generator().manual_seed(0)
    results = [
        draw(0),
        draw(generator),
        draw("g", g=torch.tensor(0)),
        draw("g", g=NonTensorData(0)),
        draw("g", g=torch.Generator().manual_seed(0)),
    ]
    for result in results:
        assert_close(result["x"], expected)
    assert results[2]["g"] == results[3]["g"] != 0
    assert not torch.equal(draw(generator)["x"], expected)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(0)
    assert_close(draw("absent")["x"], expected)
    with pytest.raises(TypeError, match="one seed"):
        draw("loc")


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: normal(loc="mu")(data()), KeyError, r"needs 'mu'.*\['loc', 'scale'\]"),
        (lambda: Sampler("loc")(data()), TypeError, "dict from argument to key"),
        (lambda: normal(distribution_class="normal"), TypeError, "callable"),
        (lambda: normal(log_prob_keys=["a"], log_prob_key="b"), RuntimeError, "combined"),
        (lambda: normal(["x", "y"], log_prob_key="b"), RuntimeError, "each of"),
        (lambda: normal(log_prob_key=("x", "p"), return_log_prob=True), ValueError, "overwrite"),
        (lambda: normal().select_out_keys("x"), RuntimeError, "all its outputs"),
        (lambda: Policy(), ValueError, "at least one"),
        (lambda: Policy(shift(), return_composite=False), TypeError, "last module"),
        (lambda: Policy(shift()).get_dist(data()), RuntimeError, "no probabilistic"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_cache_dist_is_deprecated():
    with pytest.warns(DeprecationWarning, match="get_dist"):
        assert "Normal" in repr(normal(cache_dist=True))


def shift(source="loc", target="mu"):
    return TensorDictModule(lambda x, by=1: x + by, source, target)


@pytest.mark.parametrize("nested", [False, True])
def test_a_policy(nested):
    last = normal(loc="mu", log_prob_key="p")
    policy = Policy({"body": shift(), "head": Policy(last) if nested else last})
    assert not policy.return_composite
    assert (policy.log_prob_key, policy.dist_params_keys, policy.num_samples) == (
        "p",
        ["mu", "scale"],
        (),
    )
    assert_close(policy(data(), by=2)["x"], LOC + 2)
    assert_close(policy.get_dist(data()).loc, LOC + 1)
    given = data(x=LOC + 1)
    assert_close(policy.log_prob(given, TensorDict()), NORMAL.log_prob(LOC))
    assert list(policy.get_dist_params(given, TensorDict()).keys()) == ["mu"]
    assert "mu" not in given
    assert_close(policy.build_dist_from_params(data(mu=-LOC)).loc, -LOC)
    assert (type(policy[:1]), type(policy[1:])) == (TensorDictSequential, Policy)


def test_a_value_that_is_already_written_is_only_scored():
    for last, td in (joint(), (normal(return_log_prob=True), data()), (normal(), data())):
        keys = last.dist_sample_keys
        constants = TensorDictModule(lambda keys=keys: (SCALE,) * len(keys), [], keys)
        result = Policy(constants, last)(td)
        assert result[keys[0]] is SCALE
        if last.return_log_prob:
            assert_close(result[last.log_prob_keys[0]], NORMAL.log_prob(SCALE))


def test_several_distributions_are_conditional():
    first = normal(default_interaction_type="random", log_prob_key="first")
    policy = Policy(Policy(first), shift("x"), normal("y", "mu"), selected_out_keys=["x", "y"])
    assert policy.return_composite
    assert (policy.dist_sample_keys, policy.log_prob_keys) == (["y", "x"], ["y_log_prob", "first"])
    assert not hasattr(policy, "log_prob_key")
    assert_close(policy(data())["y"], first_draw() + 1)
    assert_close(policy.get_dist(data())["y"].loc, first_draw() + 1)
    scores = policy.log_prob(data(x=LOC + 5, y=LOC + 6))
    assert_close(scores["first"], NORMAL.log_prob(LOC + 5))
    assert_close(scores["y_log_prob"], NORMAL.log_prob(LOC))
    del policy[0]
    assert not policy.return_composite


def test_the_last_default_governs_a_single_distribution():
    first = normal(default_interaction_type="random")
    assert_close(Policy(first, normal("y", "x"), return_composite=False)(data())["y"], LOC)
    assert Policy(shift()).default_interaction_type is None

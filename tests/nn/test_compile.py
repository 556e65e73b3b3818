import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

from tensordict import TensorClass, TensorClassModuleBase, TensorDict, TensorDictParams, from_module
from tensordict.nn import (
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    as_tensordict_module,
    dispatch,
    set_interaction_type,
)
from tests.containers import Sample, TypedSample, ids, sample

X = torch.arange(6.0).reshape(3, 2)


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="eager")


def sequence(**options):
    return TensorDictSequential(
        TensorDictModule(nn.Linear(2, 2), "x", ("inner", "y")),
        TensorDictModule(torch.tanh, ("inner", "y"), "extra"),
        **options,
    )


def policy():
    body = nn.Sequential(nn.Linear(2, 2), NormalParamExtractor())
    head = ProbabilisticTensorDictModule(
        ["loc", "scale"], "a", distribution_class=torch.distributions.Normal, return_log_prob=True
    )
    return ProbabilisticTensorDictSequential(TensorDictModule(body, "x", ["loc", "scale"]), head)


class Scaled(nn.Module):
    in_keys, out_keys = ["x"], ["y"]

    def __init__(self):
        super().__init__()
        self.p = TensorDictParams(w=torch.full((2,), 2.0), n={"b": torch.ones(2)})

    @dispatch
    def forward(self, tensordict):
        return tensordict.set("y", tensordict["x"] * self.p["w"] + self.p["n", "b"])


@pytest.mark.parametrize("make", [TensorDict, Sample.from_tensordict, TypedSample.from_tensordict])
def test_calls_on_containers(make):
    module = sequence()
    result = compiled(module)(make(sample(ids(3))))
    assert_close(result.get("extra"), module(sample(ids(3)))["extra"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: sequence(selected_out_keys=["extra"]),
        lambda: sequence(inplace="empty"),
        lambda: TensorDictModule(lambda x: (x, -x), "x", ["a", "b"]).select_out_keys("b"),
        policy,
        Scaled,
    ],
)
def test_options_and_calls_with_tensors(make):
    module = make()
    both = lambda x: (module(x=x), dict(module(TensorDict(x=x)).items(True, True)))  # noqa: E731
    assert_close(compiled(both)(X), both(X))


def test_sampling_follows_the_interaction_type():
    module = policy()

    def explore(x):
        with set_interaction_type("random"):
            return module(x)

    results = []
    for function in (explore, compiled(explore)):
        torch.manual_seed(0)
        results.append(function(X))
    assert_close(*results)
    step = compiled(module)
    with set_interaction_type("random"):
        assert not torch.equal(step(X)[2], step(X)[2])
    assert torch.equal(step(X)[2], step(X)[0])


@pytest.mark.parametrize("preserve", [True, False])
def test_a_block_of_other_parameters(preserve):
    module, other = nn.Sequential(nn.Linear(2, 2)), nn.Sequential(nn.Linear(2, 2))
    weight = module[0].weight

    def call(params, x):
        with params.to_module(module, preserve_module_state=preserve):
            inside = module(x)
        with from_module(other).data.to_module(module):
            return inside, module(x)

    inside, detached = compiled(call)(from_module(other, as_module=True), X)
    assert_close((inside, detached), (other(X), other(X)))
    inside.sum().backward()
    assert module[0].weight is weight
    assert (weight.grad is None, other[0].weight.grad is None) == (True, False)


def test_typed_modules():
    class Row(TensorClass):
        x: Tensor

    class Twice(TensorClassModuleBase[Row, Row]):
        def forward(self, row):
            return Row(row.x * 2, batch_size=row.batch_size)

    assert_close(compiled(Twice())(Row(X, batch_size=[3])).x, 2 * X)
    assert_close(compiled(Twice().as_td_module())(TensorDict(x=X))["x"], 2 * X)


@pytest.mark.parametrize("make", [sequence, policy])
def test_export(make):
    module = make()
    by_keyword = torch.export.export(module, (), {"x": X}).module()
    assert_close(by_keyword(x=X + 1), module(X + 1))
    by_container = torch.export.export(module, (TensorDict(x=X, batch_size=[3]),)).module()
    key = module.out_keys[-1]
    assert_close(by_container(TensorDict(x=X + 1, batch_size=[3]))[key], module(X + 1)[-1])


def test_export_sees_held_parameters():
    program = torch.export.export(Scaled(), (X,))
    assert set(program.graph_signature.parameters) == {"p.w", "p.n.b"}
    assert_close(program.module()(X + 1), 2 * X + 3)


def test_keys_from_the_body_of_a_class_and_a_function_that_was_never_called():
    class Declared(TensorDictModuleBase):
        in_keys = ["x"]
        out_keys = ["y"]

        def forward(self, td):
            return td.set(self.out_keys[0], td[self.in_keys[0]] + 1)

    @as_tensordict_module(in_keys=["y"], out_keys=["z"])
    def double(y):
        return y * 2

    first = Declared()
    both = torch.compile(lambda td: double(first(td)), backend="eager", fullgraph=True)
    assert both(TensorDict(x=torch.ones(())))["z"] == 4

import copy
import pickle

import pytest
import torch
from torch import nn

from tensordict import TensorClass, TensorDict, as_tensordict_module, from_module, lazy_stack
from tensordict.nn import (
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictModuleWrapper,
    WrapModule,
    dispatch,
)
from tests.containers import Sample, TypedSample, ids, sample

X = torch.arange(3.0)


def data():
    return TensorDict(a=X, b=-X, batch_size=[3])


def pair(x):
    return x + 1, x + 2


@pytest.mark.parametrize(
    "make",
    [
        lambda td: td,
        Sample.from_tensordict,
        TypedSample.from_tensordict,
        lambda td: lazy_stack(list(td.clone().unbind(0))),
    ],
)
def test_it_reads_and_writes_every_container(make):
    container = make(sample(ids(3)))
    module = TensorDictModule(
        lambda y, labels: y + len(labels[0]), [("inner", "y"), "label"], "extra"
    )
    assert module(container) is container
    assert container.get("extra").tolist() == [2.5, 3.5, 4.5]


def test_keywords_methods_and_extra_arguments():
    def scaled(x, y, k=1):
        return (x - y) * k

    forward = TensorDictModule(scaled, {"y": "a", "x": "b"}, "c", method_kwargs={"k": 2})
    backward = TensorDictModule(scaled, {"a": "y", "b": "x"}, "c", out_to_in_map=False)
    assert torch.equal(forward(data())["c"], -4 * X)
    assert torch.equal(forward(data(), k=3)["c"], -6 * X)
    assert torch.equal(backward(a=X, b=-X), -2 * X)
    assert TensorDictModule(scaled, {"x": "a", "y": "a"}, "c")(X).tolist() == [0, 0, 0]
    assert torch.equal(TensorDictModule(X, "a", "c", method="add")(X), 2 * X)


def test_where_the_outputs_go():
    def run(inplace, **kwargs):
        given = data()
        result = TensorDictModule(torch.neg, "a", "c", inplace=inplace)(given, **kwargs)
        assert "c" not in given
        assert list(result.keys()) == ["c"]
        return result

    assert run(False).batch_size == ()
    assert run("empty").batch_size == (3,)
    target = TensorDict()
    assert run(True, tensordict_out=target) is target


@pytest.mark.parametrize("kind", [dict, TensorDict])
def test_a_result_is_read_by_key(kind):
    module = TensorDictModule(lambda a: kind(n={"d": -a}, c=a), "a", ["c", "_", ("n", "d")])
    assert [t.tolist() for t in module(X)] == [X.tolist(), (-X).tolist()]
    whole = TensorDictModule(lambda a: kind(x=a), "a", "c")(data())
    assert whole["c", "x"] is X


def test_a_tensorclass_result_stays_whole():
    class Box(TensorClass):
        x: torch.Tensor

    assert isinstance(TensorDictModule(lambda a: Box(a), "a", "x")(X), Box)


def test_outputs_share_a_new_parent_and_fail_together():
    result = TensorDictModule(pair, "a", [("n", "c"), ("n", "d")])(data())
    assert list(result["n"].keys()) == ["c", "d"]
    given = data()
    with pytest.raises(RuntimeError, match="'d'"):
        TensorDictModule(lambda a: (a, a[:1]), "a", ["c", "d"])(given)
    assert "c" not in given


@pytest.mark.parametrize("strict", [True, False])
def test_a_missing_input_is_explained(strict):
    module = TensorDictModule(nn.Tanh(), ("n", "obs"), "c", strict=strict)
    with pytest.raises(KeyError) as caught:
        module(TensorDict(a=X, n={"obss": X}))
    for part in ("('n', 'obs')", "Tanh", "['a', 'n.obss']", "Did you mean 'obss'"):
        assert part in caught.value.args[0]


def test_a_missing_input_may_be_optional():
    assert TensorDictModule(lambda a, mask: a if mask is None else mask, ["a", "m"], "c")(X) is X


def test_other_errors_name_the_module():
    with pytest.raises(RuntimeError) as caught:
        TensorDictModule(nn.Linear(5, 5), "a", "c")(data())
    assert "in_keys=['a']" in caught.value.__notes__[0]


def test_ragged_inputs():
    stack = lazy_stack([TensorDict(a=torch.ones(n)) for n in (1, 2)])
    module = TensorDictModule(lambda a: a.sum(-1), "a", "c", get_kwargs={"as_padded_tensor": True})
    assert module(stack)["c"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: TensorDictModule(nn.Tanh, "a", "c"), ValueError, "instance"),
        (lambda: TensorDictModule(X, "a", "c", method="nope"), ValueError, "Tensor.nope"),
        (lambda: TensorDictModule(pair, [1], "c"), ValueError, "in_keys"),
        (lambda: TensorDictModule(pair, {"a", "b"}, "c"), ValueError, "in_keys"),
        (lambda: TensorDictModule(pair, "a", None), ValueError, "out_keys"),
        (lambda: TensorDictModule(pair, {("n", "a"): "x"}, "c"), ValueError, "out_to_in_map"),
        (lambda: TensorDictModule(pair, "a", "c", inplace="yes"), ValueError, "inplace"),
        (lambda: TensorDictModule(pair, "a", "c")(X), RuntimeError, "2 value"),
        (lambda: TensorDictModule(lambda a: None, "a", "c")(X), RuntimeError, "0 value"),
        (lambda: TensorDictModule(pair, "a", "c")(data(), data()), ValueError, "too many"),
        (lambda: WrapModule(3), TypeError, "int"),
    ],
)
def test_mistakes(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_doubtful_keys_warn():
    with pytest.warns(UserWarning, match="'_'"):
        TensorDictModule(pair, "_", "c")
    with pytest.warns(UserWarning, match="out_to_in_map"):
        TensorDictModule(pair, "a", "c", out_to_in_map=True)


class Custom(TensorDictModuleBase):
    in_keys = ["a"]
    out_keys = [("n", "c"), "d"]

    @dispatch
    def forward(self, tensordict):
        tensordict["n", "c"], tensordict["d"] = pair(tensordict["a"])
        return tensordict


def wrapped():
    return TensorDictModule(pair, "a", [("n", "c"), "d"])


@pytest.mark.parametrize("make", [Custom, wrapped, lambda: TensorDictModuleWrapper(wrapped())])
def test_selecting_outputs(make):
    module = pickle.loads(pickle.dumps(make().select_out_keys("d").select_out_keys("d")))
    assert (module.out_keys, module.out_keys_source) == (["d"], [("n", "c"), "d"])
    assert list(module(data()).keys()) == ["a", "b", "d"]
    assert torch.equal(module(X), X + 2)
    with pytest.raises(ValueError, match="'q'"):
        module.select_out_keys("q")
    assert list(module.reset_out_keys().reset_out_keys()(data()).keys()) == ["a", "b", "n", "d"]
    assert make().out_keys == [("n", "c"), "d"]


def test_selection_keeps_an_overwritten_input():
    assert "a" in TensorDictModule(pair, "a", ["a", "d"]).select_out_keys("d")(data())


def test_attributes_and_copies():
    layer = nn.Linear(3, 3)
    module = TensorDictModuleWrapper(TensorDictModule(layer, [("a",)], "c"))
    assert module.weight is layer.weight
    assert module.in_keys == ["a"]
    assert not hasattr(module, "nothing")
    assert torch.equal(copy.deepcopy(module)(X), layer(X))
    assert "module=Linear(" in repr(module)


def test_resetting():
    module = TensorDictModule(nn.Linear(3, 3), "a", "c")
    before = from_module(module).detach().clone()
    outside = before.clone()
    fresh = module.reset_parameters_recursive(outside)
    assert (from_module(module) == before).all()
    assert (outside != before).all()
    assert fresh["module", "bias"].data_ptr() == outside["module", "bias"].data_ptr()
    module.reset_parameters_recursive()
    assert (from_module(module) != before).all()
    with pytest.raises(RuntimeError, match=r"\[2\]"):
        module.reset_parameters_recursive(before.expand(2))
    with pytest.warns(UserWarning, match="Nothing was reset"):
        Custom().reset_parameters_recursive()


def test_wrapping_a_function_of_containers():
    given = data()
    assert WrapModule(lambda td: td[0])(given).batch_size == ()
    assert WrapModule(lambda td: TensorDict(c=X), inplace=True)(given) is given
    assert given["c"] is X


def test_the_decorator():
    class Shift:
        by = 2

        @as_tensordict_module(in_keys="a", out_keys="c")
        def run(self, a):
            return a + self.by

    assert torch.equal(Shift().run(data())["c"], X + 2)
    assert torch.equal(as_tensordict_module(in_keys="a", out_keys="c")(lambda a: -a)(a=X), -X)

import copy
import pickle

import pytest
import torch
from torch import nn

from tensordict import TensorDict, TensorDictBase, TensorDictParams, from_module, lazy_stack
from tests.nn.test_state_dict import through_a_file


def tree():
    nested = {"b": torch.ones(3), "count": torch.arange(3), "half": torch.ones(3).bfloat16()}
    return TensorDict(a=torch.ones(3), n=nested, batch_size=[3], device="cpu")


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.p = TensorDictParams(tree())

    def forward(self, x):
        return x * self.p["a"] + self.p["n", "b"]


def names(module):
    return list(dict(module.named_parameters())), list(dict(module.named_buffers()))


REGISTERED = (["a", "n.b"], ["n.count", "n.half"])


def test_it_converts_its_argument_in_place():
    source = tree()
    storage = source["a"].data_ptr()
    params = TensorDictParams(source)
    assert isinstance(params, TensorDictBase)
    assert names(params) == REGISTERED
    assert params["a"] is source["a"] is params.a
    assert params["a"].data_ptr() == storage
    assert isinstance(params["n", "count"], nn.Buffer)
    assert names(TensorDictParams(tree(), no_convert=True))[0] == []
    assert names(TensorDictParams(w=torch.ones(1))) == (["w"], [])
    assert repr(params).startswith("TensorDictParams(params=TensorDict(")


@pytest.mark.parametrize(
    "derive",
    [
        TensorDictParams.clone,
        TensorDictParams.copy,
        lambda p: p.to(torch.float64),
        copy.copy,
        through_a_file,
        copy.deepcopy,
        lambda p: pickle.loads(pickle.dumps(p)),
    ],
)
def test_copies_are_modules(derive):
    params = TensorDictParams(tree())
    params["a"].requires_grad_(False)
    result = derive(params)
    assert type(result) is TensorDictParams
    assert names(result) == REGISTERED
    assert (result["a"].requires_grad, result["n", "b"].requires_grad) == (False, True)
    del result["a"]
    assert names(params) == REGISTERED


def test_other_results_are_plain_and_differentiable():
    params = TensorDictParams(tree())
    assert {type(td) for td in (params[0], params.data, params.detach(), params * 2)} == {
        TensorDict
    }
    params[0]["a"].backward()
    assert params["a"].grad.tolist() == [1, 0, 0]


@pytest.mark.parametrize("lock", [False, True])
def test_writes_are_registered(lock):
    source = tree()
    params = TensorDictParams(source, lock=lock)
    weight = params["a"]
    params["n", "c"] = torch.ones(3)
    params.update({"n": {"d": torch.ones(3)}}).del_(("n", "b"))
    params.update_(params.data * 2).set_at_("a", 5, 0)
    assert names(params)[0] == ["a", "n.c", "n.d"]
    assert params["a"] is weight
    assert weight.tolist() == [5, 2, 2]
    assert (source.is_locked, params.is_locked) == (lock, False)
    with pytest.raises(RuntimeError, match="locked"):
        params.lock_().set("e", torch.ones(3))


def test_its_holder_moves_and_casts_it():
    holder = Holder()
    weight = holder.p["a"]
    holder.double()
    assert holder.p["a"] is weight
    assert (weight.dtype, holder.p["n", "count"].dtype) == (torch.float64, torch.int64)
    holder.to("meta")
    assert holder.p.device == holder.p["n", "count"].device == torch.device("meta")
    assert names(holder.p) == REGISTERED


@pytest.mark.parametrize("assign", [False, True])
def test_its_holder_saves_and_loads_it(assign):
    saved, loaded = Holder(), Holder()
    saved.p.zero_()["n", "tag"] = ["x", "y", "z"]
    state = saved.state_dict()
    loaded.load_state_dict(state, assign=assign)
    assert loaded.p["n", "b"].tolist() == [0, 0, 0]
    assert loaded.p["n", "tag"] == ["x", "y", "z"]
    state["p.n.other"] = state.pop("p.n.b")
    assert tuple(loaded.load_state_dict(state, strict=False)) == (["p.n.b"], ["p.n.other"])


def test_functional_calls_reach_it():
    holder, x = Holder(), torch.arange(3.0)

    def loss(values):
        return torch.func.functional_call(holder, values, (x,)).sum()

    gradients = torch.func.grad(loss)({"p.a": torch.ones(3), "p.n.b": torch.ones(3)})
    assert (gradients["p.a"].tolist(), gradients["p.n.b"].tolist()) == ([0, 1, 2], [1, 1, 1])
    with (from_module(holder).data * 2).to_module(holder):
        assert holder(x).tolist() == [2, 4, 6]
    assert holder(x).tolist() == [1, 2, 3]
    assert names(holder.p) == REGISTERED


def test_the_module_interface_edits_the_entries():
    params = TensorDictParams(a=torch.ones(1))
    params.register_buffer("b", torch.ones(1))
    del params.a
    assert list(params.keys()) == ["b"]
    assert not hasattr(params, "a")
    with pytest.raises(RuntimeError, match=r"\[3\]"):
        TensorDictParams(tree()).a = nn.Parameter(torch.ones(2))


def test_read_hooks():
    params = TensorDictParams(a=torch.ones(()))
    params.register_get_post_hook(lambda owner, value: value + 1)
    params.register_get_post_hook(lambda owner, value: None)
    assert params["a"] == params.get("a") == dict(params.items())["a"] == sum(params.values()) == 2


def test_mistakes():
    with pytest.raises(TypeError, match="not both"):
        TensorDictParams(tree(), w=torch.ones(1))
    with pytest.raises(RuntimeError, match="LazyStackedTensorDict at 'n'"):
        TensorDictParams(n=lazy_stack([tree()]))

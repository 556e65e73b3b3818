import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tensordict import TensorDict, lazy_stack
from tensordict.nn import CudaGraphModule, TensorDictModule
from tensordict.nn._graph_buffers import Buffers

X = torch.arange(2.0)
HAS_CUDA = torch.cuda.is_available()


@pytest.mark.skipif(HAS_CUDA, reason="It is about machines without CUDA.")
def test_it_runs_eagerly_without_cuda():
    module = TensorDictModule(nn.Linear(2, 2), "x", "y")
    with pytest.warns(UserWarning, match="CUDA is not available"):
        graphed, function = CudaGraphModule(module), CudaGraphModule(torch.neg, in_keys=["x"])
    assert_close(graphed(x=X), module(X))
    graphed.load_state_dict({name: t * 0 for name, t in graphed.state_dict().items()})
    function.load_state_dict({})
    assert (graphed(X).tolist(), function.state_dict(), function.in_keys) == ([0, 0], {}, ["x"])
    assert "warmup=2" in repr(graphed)


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_options_are_checked():
    with pytest.raises(ValueError, match="warmup"):
        CudaGraphModule(torch.neg, warmup=0)
    with pytest.warns(UserWarning, match="own in_keys"):
        CudaGraphModule(TensorDictModule(torch.neg, "x", "y"), in_keys=["z"])


# A function that returns views of its inputs follows them as a replayed graph does.


def test_buffers_take_new_tensors_and_give_copies():
    buffers = Buffers((([X],), {"k": 1}), None)
    buffers.run(lambda tensors, k: {"last": tensors[0][k]})
    results = []
    for call in ((([X + 5],), {"k": 1}), (([X],), {"k": 1})):
        buffers.fill(call)
        results.append(buffers.deliver(call)["last"].item())
    assert results == [6, 1]


def test_buffers_write_into_the_callers_container():
    buffers = Buffers(((TensorDict(x=X, unread=X),), {}), ["x"])
    buffers.run(TensorDictModule(lambda x: x[1], "x", "y"))
    value = X + 5
    given = TensorDict(x=value, note="new")
    buffers.fill(((given,), {}))
    assert buffers.deliver(((given,), {})) is given
    assert given["x"] is value
    assert (given["y"], X[1]) == (6, 1)


@pytest.mark.parametrize(
    ("entries", "error"),
    [
        ({"x": X[:1], "s": "a"}, ValueError),
        ({"x": X, "s": "b"}, ValueError),
        ({"s": "a"}, KeyError),
    ],
)
def test_buffers_refuse_another_kind_of_call(entries, error):
    with pytest.raises(error, match="at key"):
        Buffers(((TensorDict(x=X, s="a"),), {}), None).fill(((TensorDict(entries),), {}))


def test_buffers_refuse_gradients_and_host_tensors():
    with pytest.raises(ValueError, match="is on cpu"):
        Buffers(((X,), {}), None).require_cuda()
    with pytest.raises(RuntimeError, match="gradient"):
        Buffers(((nn.Parameter(X),), {}), None)


def test_buffers_reach_the_members_of_a_lazy_stack():
    def batch(start):
        return TensorDict(inner=lazy_stack([TensorDict(x=X + start + n) for n in (0, 1)]))

    buffers, given = Buffers(((batch(0),), {}), None), batch(10)
    buffers.run(lambda td: td["inner"][1].set("y", td["inner"][1]["x"][1]))
    buffers.fill(((given,), {}))
    buffers.deliver(((given,), {}))
    assert given["inner"][1]["y"] == 12 and "y" not in given["inner"][0]


def test_buffers_say_what_a_graph_cannot_repeat():
    with pytest.raises(RuntimeError, match="changed a list or a dict"):
        Buffers((({"x": X},), {}), None).run(lambda entries: entries.update(y=X))
    buffers = Buffers(((TensorDict(x=X),), {}), None)
    with pytest.warns(UserWarning, match="lacked.*'new'"):
        buffers.fill(((TensorDict(x=X, new=X),), {}))


@pytest.mark.skipif(not HAS_CUDA, reason="It needs CUDA.")
def test_replays_match_eager_calls():
    module = TensorDictModule(nn.Linear(2, 2, device="cuda").requires_grad_(False), "x", "y")
    graphed = CudaGraphModule(module)
    batches = [TensorDict(x=torch.randn(3, 2), batch_size=[3], device="cuda") for _ in range(5)]
    assert all(graphed(batch) is batch for batch in batches)
    for batch in batches:
        assert_close(batch["y"], module(batch["x"]))

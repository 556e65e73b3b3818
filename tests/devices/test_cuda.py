"""Work on a GPU is queued. Each test holds a stream back, so that a missing wait shows."""

import os
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributions import Normal
from torch.testing import assert_close

from tensordict import TensorClass, TensorDict, lazy_stack, load
from tensordict.nn import CudaGraphModule, ProbabilisticTensorDictModule, TensorDictModule

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIZE = 1 << 22  # Enough for threads to be used.


def hold_back():
    """Keep the current stream busy for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


def late(value, keys="abcd"):
    """A container whose tensors get their value only once the current stream is free."""
    td = TensorDict({key: torch.zeros(SIZE) for key in keys}, [SIZE], device="cuda")
    td.add_(0)  # The first launch of a kernel may wait for the device.
    torch.cuda.synchronize()
    hold_back()
    return td.add_(value)


def all_are(td, value):
    return all(bool((tensor == value).all()) for tensor in td.values(True, True))


@pytest.fixture(params=[1, 2])
def value(request):
    """Twice, since the first allocation of pinned memory waits for the device by itself."""
    return float(request.param)


@pytest.fixture
def side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


class Summed(TensorClass):
    x: Tensor
    total: float = 0.0

    def __post_init__(self):
        if self.x.is_cpu:
            self.total = float(self.x.sum())


@pytest.mark.parametrize("consolidated", [False, True])
def test_post_init_reads_what_came_back(consolidated, value):
    td = TensorDict(inner=Summed(x=torch.zeros(SIZE))).to("cuda")
    td = td.consolidate() if consolidated else td
    td["inner"].x.add_(0)
    hold_back()
    td["inner"].x.add_(value)
    assert td.to("cpu")["inner"].total == SIZE * value


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
@pytest.mark.parametrize("non_blocking", [None, True])
def test_consolidated_nested_tensors_come_back(layout, non_blocking, value):
    rows = [torch.ones(int(value)), torch.ones(3 if non_blocking else 4)]
    td = TensorDict(x=torch.nested.nested_tensor(rows, layout=layout), batch_size=[2])
    block = td.consolidate().to("cuda")
    hold_back()
    back = block.to("cpu", non_blocking=non_blocking)
    torch.cuda.synchronize()
    assert [row.tolist() for row in back["x"].unbind()] == [row.tolist() for row in rows]


@pytest.mark.parametrize("num_threads", [0, 4])
def test_a_pinned_source_may_change_once_consolidate_returns(num_threads, value):
    source = TensorDict({key: torch.full((SIZE,), value).pin_memory() for key in "abcd"})
    hold_back()
    block = source.consolidate(device="cuda", num_threads=num_threads)
    source.zero_()
    assert all_are(block, value)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_consolidating_threads_follow_the_stream(side_stream, device, value):
    assert all_are(late(value).consolidate(device=device, num_threads=4), value)


@pytest.mark.parametrize("return_early", [False, True])
def test_saving_threads_follow_the_stream(side_stream, tmp_path, return_early, value):
    saving = late(value).memmap(tmp_path / "td", num_threads=4, return_early=return_early)
    if return_early:
        saving.result()
    assert all_are(load(tmp_path / "td"), value)


def test_collectives_make_the_stream_wait(tmp_path):
    torch.multiprocessing.spawn(alone_on_nccl, (tmp_path / "store",))


def alone_on_nccl(rank, store):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", f"file://{store}", world_size=1, rank=rank)
    doubling = dist._make_nccl_premul_sum(2.0)  # With one rank, a sum would change nothing.
    write = TensorDict._write_

    def slow_write(*arguments):
        hold_back()
        write(*arguments)

    TensorDict._write_ = slow_write
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            first, second, third = (
                TensorDict(a=torch.ones(4), b=torch.ones(4), device="cuda") for _ in range(3)
            )
            first.all_reduce(doubling)
            assert all_are(first, 2)
            second.reduce(0, doubling)
            assert all_are(second, 2)
            third.all_reduce(doubling, async_op=True)[0].wait()
            assert all_are(third, 2)
    dist.destroy_process_group()


def test_a_generator_on_the_device():
    def draw(generator):
        sampler = ProbabilisticTensorDictModule(
            ["loc", "scale"],
            ["y"],
            distribution_class=Normal,
            default_interaction_type="random",
            generator=generator,
        )
        return sampler(TensorDict(loc=torch.zeros(4), scale=torch.ones(4), device="cuda"))["y"]

    before = torch.cuda.get_rng_state()
    first, again = (draw(torch.Generator("cuda").manual_seed(1)) for _ in range(2))
    assert torch.equal(first, again) and torch.equal(torch.cuda.get_rng_state(), before)


def adds_a_key(td):
    td["nested", "y"] = td["x"] * 2


def writes_in_place(td):
    td["x"].add_(1)
    return td


def replaces_and_removes(td):
    td["x"] = td.pop("old") + td["x"]
    return td["x"].sum()


def fills_a_second_argument(td, out, counter):
    counter += 1
    return {"out": out.set("y", td["x"] + counter), "counter": counter}


def batch(number):
    rows = torch.full((2,), float(number), device="cuda")
    return TensorDict(x=rows, old=rows * 10, note="same", batch_size=[2])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (adds_a_key, lambda n: [batch(n)]),
        (adds_a_key, lambda n: [lazy_stack([batch(n), batch(-n)])]),
        (writes_in_place, lambda n: [batch(n)]),
        (replaces_and_removes, lambda n: [batch(n)]),
        (fills_a_second_argument, lambda n: [batch(n), TensorDict(), batch(n)["x"]]),
    ],
)
def test_a_graph_does_what_the_function_does(function, arguments, mode):
    def plain(tree):
        leaves = torch.utils._pytree.tree_flatten_with_path(tree)[0]
        return {str(path): leaf for path, leaf in leaves if leaf is not None}

    graphed = CudaGraphModule(function)
    for number in range(5):
        with mode():
            ours, theirs = arguments(number), arguments(number)
            assert_close(plain([graphed(*ours), ours]), plain([function(*theirs), theirs]))


def test_a_graph_of_compiled_code_writes_in_place():
    graphed = CudaGraphModule(torch.compile(writes_in_place), warmup=3)
    td = batch(0)
    for _ in range(6):
        assert graphed(td) is td
    assert td["x"].tolist() == [6, 6]


def test_a_graph_trains():
    def trainer():
        torch.manual_seed(0)
        net = TensorDictModule(nn.Linear(2, 1, device="cuda"), ["x"], ["y"])
        optimizer = torch.optim.SGD(net.parameters(), 0.01)

        def step(td):
            optimizer.zero_grad()
            loss = net(td.copy())["y"].square().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    graphed, eager = CudaGraphModule(trainer(), warmup=3), trainer()
    assert_close([graphed(batch(n)) for n in range(6)], [eager(batch(n)) for n in range(6)])


def test_a_recorded_module_pickles():
    graphed = CudaGraphModule(TensorDictModule(torch.neg, ["x"], ["y"]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(3):
            graphed(batch(1))
        copied = pickle.loads(pickle.dumps(graphed))
        assert [copied(batch(n))["y"][0] for n in range(4)] == [0, -1, -2, -3]

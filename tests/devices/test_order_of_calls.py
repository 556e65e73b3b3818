"""What `test_cuda.py` shows on a GPU, as the order of calls to stand-ins on the CPU."""

import contextlib
import threading
import types

import pytest
import torch
from torch import Tensor

from tensordict import TensorDict
from tensordict._distributed import collectives
from tensordict._distributed.wire import WireContents
from tensordict._tree.casting import DeviceTransfer, cast
from tensordict.nn import CudaGraphModule, _sampling
from tensordict.nn._graph_buffers import Buffers

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def large():
    """Enough for threads to be used."""
    return TensorDict({key: torch.zeros(1 << 21) for key in "abcd"})


@pytest.fixture
def calls(monkeypatch):
    """Pretend that CUDA is the accelerator and has started, and list what it is asked."""
    log = []
    for name, stand_in in {
        "current_accelerator": lambda *_, **__: torch.device("cuda"),
        "current_stream": lambda: f"stream of {threading.current_thread().name}",
        "set_stream": log.append,
        "synchronize": lambda device: log.append(f"wait for {device}"),
    }.items():
        monkeypatch.setattr(torch.accelerator, name, stand_in)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    return log


@pytest.mark.parametrize(
    "job",
    [
        lambda td, path: td.consolidate(num_threads=2),
        lambda td, path: td.memmap(path, num_threads=2),
        lambda td, path: td.memmap(path, num_threads=2, return_early=True).result(),
    ],
)
def test_threads_take_the_callers_stream(calls, job, tmp_path):
    job(large(), tmp_path)
    assert calls[0] == f"stream of {threading.current_thread().name}"


def test_threads_do_not_start_the_device(calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    large().consolidate(num_threads=2)
    assert calls == []


@pytest.mark.parametrize(
    ("source", "non_blocking", "expected"),
    [(CPU, False, ["wait for cuda:0"]), (CPU, True, []), (CUDA, False, [])],
)
def test_one_copy_waits_for_an_upload(calls, source, non_blocking, expected):
    transfer = DeviceTransfer.as_one_copy(non_blocking)
    assert transfer.note(source, CUDA)
    transfer.finish()
    assert calls == expected


def test_copies_block_on_a_device_that_is_no_accelerator(calls):
    transfer = DeviceTransfer(None)
    assert not transfer.note(CPU, torch.device("lazy")) and transfer.note(CUDA, CPU)
    transfer.finish()
    assert calls == ["wait for cuda:0"]


@pytest.mark.parametrize(
    ("target", "non_blocking", "queued"),
    [(CPU, None, False), (CPU, True, True), (CUDA, None, True), (CUDA, False, False)],
)
def test_a_block_has_arrived_before_the_host_reads_it(target, non_blocking, queued, monkeypatch):
    td, asked = TensorDict(x=torch.ones(2)).consolidate(), []
    monkeypatch.setattr(type(td._backing_), "moved", lambda *given: asked.append(given[-1]) or td)
    cast(td, target, None, DeviceTransfer(non_blocking))
    assert asked == [queued]


def test_the_future_of_a_reduction_holds_its_tensor():
    """It is by that tensor that torch knows which stream a caller must wait for."""
    td, flat, reduced = TensorDict(a=torch.zeros(1)), torch.ones(1), torch.futures.Future()
    work = types.SimpleNamespace(get_future=lambda: reduced)
    transfer = collectives._written_back(work, list(WireContents(td).tensors.values()), flat)
    reduced.set_result(None)
    assert transfer.get_future().wait() is flat and td["a"] == 1


def test_a_generator_is_lent_with_what_mps_offers(monkeypatch):
    states = ["global"]
    mps = types.SimpleNamespace(
        get_rng_state=lambda device: states[-1],
        set_rng_state=lambda state, device: states.append(state),
    )
    generator = types.SimpleNamespace(
        device=torch.device("mps"), get_state=lambda: "own", set_state=lambda state: None
    )
    assert all(hasattr(torch.mps, name) for name in vars(mps))
    monkeypatch.setattr(torch, "get_device_module", lambda device: mps)
    with _sampling.use_generator(generator):
        assert states == ["global", "own"]
    assert states[-1] == "global"


@pytest.fixture
def graphed(monkeypatch):
    """A graph that replays by running the function again on the recorded tensors."""

    class Graph:
        def replay(self):
            buffers = module._buffers
            again = Buffers.__new__(Buffers)
            vars(again).update(vars(buffers), call=inputs[0]())
            again.run(module.module)
            for place, leaf in again.bound.items():
                buffers.bound[place].copy_(leaf)

    def record(buffers, function, run=Buffers.run):
        if not inputs:
            shells = [a.copy() if isinstance(a, TensorDict) else a for a in buffers.call[0]]
            inputs.append(lambda: ([a if isinstance(a, Tensor) else a.copy() for a in shells], {}))
        run(buffers, function)

    def make(function):
        nonlocal module
        module = CudaGraphModule(function)
        return module

    module, inputs = None, []
    stream = types.SimpleNamespace(device=CUDA, wait_stream=lambda other: None)
    for name in ("device", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: contextlib.nullcontext())
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: stream)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(Buffers, "require_cuda", lambda self: None)
    monkeypatch.setattr(Buffers, "run", record)
    return make


def test_each_replay_is_filled_before_and_delivered_after(graphed):
    def step(td, counter):
        counter.add_(1)
        td["y"] = td.pop("x") * counter

    module, counter = graphed(step), torch.zeros(())
    batches = [TensorDict(x=torch.tensor(10.0 * n)) for n in range(4)]
    for batch in batches:
        assert module(batch, counter) is None
    assert [batch.to_dict() for batch in batches] == [{"y": y} for y in (0, 20, 60, 120)]
    assert counter == 4

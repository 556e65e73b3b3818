"""Each `case_*` function runs on every rank of the cluster."""

import contextlib
import datetime
import os
import threading
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tensordict import NonTensorData, TensorClass, TensorDict, UnbatchedTensor, lazy_stack
from tests.containers import KINDS, Inner, check, ids, sample
from tests.distributed.cluster import WORLD

ROWS = ids(2, 3)
OTHERS = (1, 2)


def made(kind, start=0):
    return KINDS[kind](sample(ROWS + start))


def check_copy(td, kind, start=0):
    check(td, ROWS + start)
    assert type(td) is type(made(kind)) and type(td.get("inner")) is type(made(kind).get("inner"))


def odd_entries(fill):
    rows = [torch.full((1, 2), fill), torch.full((3, 2), fill)]
    return TensorDict(
        flag=torch.full((2, 3), bool(fill)),
        half=torch.full((2,), fill).bfloat16(),
        complex=torch.full((2,), fill * 1j),
        strided=torch.full((4, 2), fill).T,
        nothing=torch.zeros(2, 0),
        weight=nn.Parameter(torch.full((2,), fill)),
        jagged=torch.nested.nested_tensor(rows, layout=torch.jagged),
        whole=UnbatchedTensor(torch.full((5,), fill)),
        long=NonTensorData({"text": str(fill) * 5000}),
        batch_size=[2],
    )


def same(one, other):
    return one.to_dict(convert_tensors=True) == other.to_dict(convert_tensors=True)


# From one rank to another.


def each_kind_send(rank, kind):
    if rank == 0:
        made(kind).send(1)
        assert made(kind, 10).isend(1, init_tag=5) >= 7
    elif rank == 1:
        td = made(kind, 100).lock_()
        td.recv(0)
        check_copy(td, kind)
        assert td.irecv(0, init_tag=5) is None
        check_copy(td, kind, 10)


def case_send_odd_entries(rank):
    if rank == 0:
        odd_entries(1.0).send(1, init_tag=3, pseudo_rand=True)
    elif rank == 1:
        td = odd_entries(0.0)
        td = td.select(*reversed(list(td.keys())))
        td.recv(0, init_tag=3, pseudo_rand=True)
        assert same(td, odd_entries(1.0))


def case_send_both_ways_at_once(rank):
    """A ring, with two transfers on each link that must stay in order."""
    targets = [sample(ROWS * 0), sample(ROWS * 0)]
    works = [w for td in targets for w in td.irecv((rank - 1) % WORLD, return_premature=True)]
    for step in (0, 10):
        works += sample(ROWS + rank + step).isend((rank + 1) % WORLD, return_early=True)
    assert all(work.wait() and work.done() for work in works)
    for td, step in zip(targets, (0, 10), strict=True):
        check(td, ROWS + (rank - 1) % WORLD + step)
    if rank < 2:
        (work,) = sample(ROWS + rank).isend(1 - rank, return_early=True)
        targets[0].recv(1 - rank)
        work.wait()
        check(targets[0], ROWS + 1 - rank)


def case_sender_need_not_wait_for_the_receivers_wait(rank):
    td = sample(ROWS + rank)
    if rank == 1:
        (work,) = td.irecv(0, return_premature=True)
        assert not work.is_completed()
        with pytest.raises(TimeoutError):
            work.wait(datetime.timedelta(milliseconds=1))
    dist.barrier()
    if rank == 0:
        td.send(1)
    dist.barrier()
    while rank == 1 and not work.is_completed():
        time.sleep(0.001)
    check(td, ROWS + (rank == 2) * 2)


def case_send_consolidated(rank):
    if rank == 0:
        sample(ROWS).init_remote(1)
        sample(ROWS + 10).consolidate().send(1, consolidated=True)
        sample(ROWS + 20).isend(1, consolidated=True)
        sample(ROWS + 30).consolidate().send(1, consolidated=True)
    elif rank == 1:
        td = TensorDict.from_remote_init(0)
        address = td["x"].data_ptr()
        for start in (10, 20):
            assert td.recv(0, consolidated=True) is None
            check(td, ROWS + start)
        assert td.is_consolidated() and td["x"].data_ptr() == address
        (plain := sample(ROWS)).recv(0, consolidated=True)
        check(plain, ROWS + 30)


def case_send_unlike_structures(rank):
    changes = {
        r"'x' is float32\[2, 3, 2\] on rank 0, but float32\[2, 3\] on": {"x": torch.ones(2, 3)},
        "int64.* on rank 0, but int32": {"id": ROWS.int()},
        "'label' is a non-tensor value": {"label": ROWS},
        "missing on rank 0(.|\n)*and 2 more": dict.fromkeys("abcdefg", ROWS),
        "expanded": {"id": torch.tensor(0).expand(2, 3)},
    }
    for message, change in changes.items():
        td = sample(ROWS + rank).update(change if rank else {})
        before = td.clone()
        with pytest.raises(RuntimeError, match=message) if rank < 2 else contextlib.nullcontext():
            if rank == 0:
                td.send(1)
            elif rank == 1:
                td.irecv(0, return_premature=True)[0].wait()
        assert same(td, before)
    each_kind_send(rank, "dense")


def case_what_cannot_be_sent(rank):
    for value in (NonTensorData(threading.Lock()), torch.ones(2).to_sparse()):
        td = TensorDict(a=value)
        for send, receive in ((td.send, td.recv), (td.init_remote, td.from_remote_init)):
            if rank == 0:
                with pytest.raises((TypeError, ValueError)):
                    send(1)
            elif rank == 1:
                with pytest.raises(RuntimeError, match="Rank 0 of the group raised"):
                    receive(0)
        with pytest.raises(RuntimeError if rank else (TypeError, ValueError)):
            td.broadcast(0)
        with pytest.raises(RuntimeError if rank else (TypeError, ValueError)):
            (TensorDict() if rank else td).all_gather()


def case_bad_arguments(rank):
    td = sample(ROWS)
    for options in ({}, {"dst": rank}, {"dst": 9}, {"group_dst": 1}, {"dst": 9, "init_tag": -1}):
        with pytest.raises(ValueError, match=r"dst|init_tag"):
            td.send(**options)
    with pytest.raises(ValueError, match="no rank 9"):
        td.broadcast(9)
    with pytest.raises(ValueError, match="positive"):
        td.all_reduce(bucket_bytes=0)


def case_subgroups(rank):
    group, td = dist.new_group(OTHERS), sample(ROWS + rank)
    if rank == 0:
        with pytest.raises(ValueError, match="not a member"):
            td.all_gather(group=group)
        return
    check(td.broadcast(2, group=group), ROWS + 2)
    check(td.scatter(2, [sample(ROWS + 1), sample(ROWS + 2)], group=group), ROWS + rank)
    total = td.clone()
    total.reduce(2, group=group)
    assert torch.equal(total["id"], ROWS * 2 + 3 if rank == 2 else ROWS + 1)
    td.send(2, group=group) if rank == 1 else td.recv(group=group, group_src=0)
    check(td, ROWS + 1)


class Counting:
    """A group that torch has not registered, and that counts the bytes of its messages."""

    def __init__(self, group):
        self.group, self.sent = group, []

    def send(self, tensors, *address):
        self.sent.append(tensors[0].numel())
        return self.group.send(tensors, *address)

    def __getattr__(self, name):
        return getattr(self.group, name)


def case_standalone_group_and_one_buffer(rank):
    store = dist.PrefixStore("own", dist.distributed_c10d._get_default_store())
    group = Counting(dist.ProcessGroupGloo(store, rank, WORLD))
    td = TensorDict({f"k{n}": torch.full((2,), float(rank)) for n in range(50)})
    if rank == 0:
        td.send(group=group, group_dst=1)
        assert len(group.sent) == 2 and group.sent[1] == 50 * 8
    elif rank == 1:
        assert td.recv(group=group, group_src=0, init_tag=0) == 49
        assert td["k49"].tolist() == [0, 0]
    dist.barrier()


# Whole containers.


def each_kind_whole(rank, kind):
    td, empty = made(kind, rank), TensorDict()
    check_copy((td if rank == 1 else empty).broadcast(1), kind, 1)
    check_copy(
        empty.scatter(0, [made(kind, r) for r in range(WORLD)] if rank == 0 else None), kind, rank
    )
    for other, copy in enumerate(td.all_gather()):
        check_copy(copy, kind, other)
    if rank == 0:
        td.init_remote(2)
        td.init_remote(use_broadcast=True)
    else:
        if rank == 2:
            check_copy(TensorDict.from_remote_init(0), kind)
        check_copy(TensorDict.from_remote_init(0, use_broadcast=True), kind)


def case_whole_containers_may_differ(rank):
    stack = lazy_stack([TensorDict(a=torch.ones(n)) for n in (1, 2)])
    tds = [odd_entries(1.0).refine_names("row"), TensorDict(device="cpu"), stack]
    gathered = tds[rank].all_gather()
    assert same(gathered[0], tds[0]) and gathered[0].names == ["row"]
    assert (
        gathered[1].is_empty() and gathered[1].device.type == "cpu" and gathered[0].device is None
    )
    assert gathered[2][1]["a"].tolist() == [1, 1]
    assert type(TensorDict().scatter(0, tds)) is type(tds[rank])
    assert tds[1].broadcast(1).is_empty()
    assert tds[0].exclude("jagged").broadcast(0, device="meta" if rank else None)[
        "half"
    ].is_meta == bool(rank)
    gathered[0]["new"] = torch.ones(2)
    block = sample(ROWS).consolidate()
    assert (block.broadcast(0) is block) == (rank == 0)


def case_classes(rank):
    class Local(TensorClass, skip_post_init_on_rebuild=True):
        x: Tensor

        def __post_init__(self):
            calls.append(1)

    calls = []
    local = Local(x=torch.ones(1))
    assert type(local.broadcast(0)) is Local and len(calls) == 2
    if rank == 0:
        TensorDict(y=torch.ones(1)).init_remote(1)
    elif rank == 1:
        assert type(Inner.from_remote_init(0)) is Inner


def case_scatter_needs_one_for_each(rank):
    for given in (None, [TensorDict()], [1, 2, 3]):
        with pytest.raises(RuntimeError if rank else (ValueError, TypeError), match="Expected a"):
            TensorDict().scatter(0, given)


def each_kind_gather_and_stack(rank, kind):
    rows = ids(2, 3)
    td = KINDS[kind](sample(rows * 0)) if rank == 1 else sample(rows[rank // 2])
    if kind == "lazy_last" or kind == "lazy_typed":
        td = td if rank == 1 else KINDS["lazy"](td)
    assert td.gather_and_stack(1) is (td if rank == 1 else None)
    check(td, rows if rank == 1 else rows[rank // 2])


def case_gather_and_stack(rank):
    td = sample(ROWS[rank - 1]) if rank else TensorDict(batch_size=[2, 3])
    td.gather_and_stack(0)
    check(td, ROWS[rank - 1] if rank else ROWS)
    with pytest.raises(RuntimeError, match="a row for each of the 2 other ranks"):
        sample(ids(3)).gather_and_stack(0)
    with pytest.raises(RuntimeError, match="'x' is missing on rank 2"):
        td.exclude("x" if rank == 2 else "none").gather_and_stack(0)


# Reductions.


def each_kind_reduce(rank, kind):
    td = made(kind, rank)
    assert td.all_reduce(dist.ReduceOp.MAX) is None
    assert torch.equal(td.get("id"), ROWS + 2) and td.to_dict()["label"][0][0] == f"r{rank}"
    td = made(kind, rank)
    for work in td.reduce(1, async_op=True, return_premature=True):
        work.wait()
    assert torch.equal(td.get(("inner", "y")), ROWS * 3 + 4.5 if rank == 1 else ROWS + rank + 0.5)


def case_reduce_in_buckets(rank):
    for limit, count in ((None, 2), (24, 5), (1, 11)):
        td = TensorDict({f"k{n}": torch.full((2,), float(n)) for n in range(9)}, count=rank)
        td["again"] = td["k8"]
        works = td.all_reduce(async_op=True, bucket_bytes=limit)
        assert len(works) == count and all(work.wait() for work in works)
        assert td["count"] == 3 and all(td[f"k{n}"].tolist() == [3 * n] * 2 for n in range(9))


def case_reduce_odd_entries(rank):
    for limit in (None, 1):
        td = odd_entries(1.0).exclude("long")
        td["sparse"] = torch.eye(2).to_sparse()
        td.all_reduce(bucket_bytes=limit)
        assert torch.equal(td.pop("sparse").to_dense(), torch.eye(2) * 3)
        assert same(td, odd_entries(3.0).exclude("long"))


def case_reduce_unlike_structures(rank):
    td = sample(ROWS)
    with pytest.raises(RuntimeError, match=r"'x' is .* on rank 0, but missing on rank 2"):
        td.exclude("x" if rank == 2 else "none").all_reduce()
    with pytest.raises(RuntimeError, match=r"\[2, 3\].* on rank 0, but .*\[1, 3\].* on rank 1"):
        td[: 2 - rank % 2].reduce(0)
    with pytest.raises(RuntimeError, match="op is"):
        td.all_reduce(dist.ReduceOp.MAX if rank else None)
    with pytest.raises(RuntimeError, match="expanded"):
        (td[:1].expand(2, 3) if rank else td).all_reduce()
    check(td, ROWS)


# With the rest of torch.distributed.


class Model(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.used, self.spare, self.wrap = nn.Linear(2, 1, bias=False), nn.Linear(1, 1), wrap

    def forward(self, td):
        return self.wrap(sample(td.get("id")).set(("inner", "y"), self.used(td.get("x"))[..., 0]))


def each_kind_data_parallel(rank, kind):
    expected = sum(sample(ROWS + other)["x"].sum((0, 1)) for other in range(WORLD)) / WORLD
    for option in ("find_unused_parameters", "static_graph", None):
        model = Model(KINDS[kind])
        model.spare.requires_grad_(option is not None)
        parallel = DistributedDataParallel(model, **({option: True} if option else {}))
        for _ in range(2):
            model.zero_grad()
            output = parallel(made(kind, rank))
            assert type(output) is type(made(kind)) and output.batch_size == ROWS.shape
            assert output.to_dict()["label"][0][0] == f"r{rank}"
            output.get(("inner", "y")).sum().backward()
            torch.testing.assert_close(model.used.weight.grad[0], expected)


@pytest.mark.parametrize("method", ["memmap", "to_h5"])
def test_stored_containers(cluster, method, tmp_path):
    cluster(stored, method, tmp_path)


def stored(rank, method, folder):
    td = getattr(sample(ROWS + rank), method)(folder / str(rank))
    check(td.broadcast(2), ROWS + 2)
    if rank < 2:
        td.recv(0) if rank else td.send(1)
    check(td, ROWS + (rank == 2) * 2)
    for limit in (None, 1):
        td.all_reduce(bucket_bytes=limit)
    assert torch.equal(td["id"], ROWS * 9 + 6)


def test_checkpoint(cluster, tmp_path):
    cluster(checkpoint, tmp_path)


def checkpoint(rank, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def state(start):
        sharded = distribute_tensor(ids(6, 2) + start, mesh, [Shard(0)])
        containers = {kind: made(kind, start) for kind in KINDS}
        return {
            **containers,
            "sharded": TensorDict(w=sharded, batch_size=[6]),
            f"own{rank}": sample(ROWS + start + rank),
        }

    mesh = init_device_mesh("cpu", (WORLD,))
    loaded = state(100)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state(0), checkpoint_id=folder)
        dcp.load(loaded, checkpoint_id=folder)
    for kind in KINDS:
        check_copy(loaded[kind], kind)
    check(loaded[f"own{rank}"], ROWS + rank)
    assert torch.equal(loaded["sharded"]["w"].full_tensor(), ids(6, 2))


def cases(prefix):
    found = [case for name, case in globals().items() if name.startswith(prefix)]
    return pytest.mark.parametrize("case", found, ids=lambda c: c.__name__.removeprefix(prefix))


@cases("case_")
def test_on_every_rank(cluster, case):
    cluster(case)


@pytest.mark.parametrize("kind", KINDS)
@cases("each_kind_")
def test_each_container(cluster, case, kind):
    cluster(case, kind)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU.")
def test_nccl(tmp_path):
    torch.multiprocessing.spawn(alone_on_nccl, (tmp_path / "store",))


def alone_on_nccl(rank, store):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("nccl", f"file://{store}", world_size=1, rank=rank)
    td = sample(ROWS).to("cuda")
    td.all_reduce()
    for copy in (td, td.broadcast(0), td.all_gather()[0], td.scatter(0, [td])):
        assert copy["x"].is_cuda
        check(copy.to("cpu"), ROWS)
    check(sample(ROWS).broadcast(0), ROWS)
    dist.destroy_process_group()


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        sample(ROWS).all_reduce()


def run_example(rank, source):
    scope = {}
    exec(source, scope)
    if rank < 2:
        scope["exchange"]()


def test_the_example_of_the_docs(cluster):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text(encoding="utf-8")
    cluster(run_example, page.split("```python\n")[1].split("```")[0])


def abandon_transfers(rank):
    if rank:
        sample(ROWS).irecv(0, return_premature=True)
        sample(ROWS).isend(0, return_early=True)


def test_ranks_exit_cleanly_with_transfers_under_way(cluster):
    """It comes last, since it ends the processes."""
    cluster(abandon_transfers)
    assert cluster.stop() == [0] * WORLD

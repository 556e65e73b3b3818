import os
import random
import sys

import numpy as np
import pytest
import torch

from tensordict import TensorDict
from tests.containers import KINDS, Sample, check, ids, sample

ROWS = ids(5, 3)
# Forking spares each worker the import of torch.
START = {"mp_start_method": "fork" if sys.platform == "linux" else None}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def pool():
    with torch.multiprocessing.get_context(START["mp_start_method"]).Pool(2) as workers:
        yield workers


def same(chunk):
    return chunk


def shifted(chunk):
    return sample(chunk.get("id") + 100)


def length(chunk):
    return torch.tensor([len(chunk)])


def first_ids(chunk):
    return chunk["id"][..., 0]


def odd_rows(row):
    return row if row["id"] % 2 else None


def increment(chunk):
    chunk["id"].add_(1)


def draws(chunk):
    numbers = [torch.initial_seed(), np.random.randint(2**31), random.randrange(2**31)]
    return torch.tensor([[*numbers, torch.get_num_threads(), os.getpid()]])


def fail(chunk):
    raise KeyError("from the worker")


def die(chunk):
    os._exit(3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{}, {"chunksize": 0, "dim": -1}, {"chunksize": 2, "index_with_generator": True}]
)
def test_joins_the_results(kind, options, pool):
    td = KINDS[kind](sample(ROWS))
    result = td.map(same, pool=pool, **options)
    check(result, ROWS)
    assert isinstance(result, Sample) == isinstance(td, Sample)


def test_chunk_sizes(pool):
    td = sample(ROWS)
    assert td.map(length, pool=pool).tolist() == [3, 2]
    assert td.map(length, pool=pool, num_chunks=4).tolist() == [2, 2, 1]
    assert td.map(first_ids, pool=pool, chunksize=0).tolist() == ROWS[:, 0].tolist()
    assert td[:0].map(same, pool=pool)["x"].shape == (0, 3, 2)


def test_none_is_left_out(pool):
    check(sample(ids(5)).map(odd_rows, pool=pool, chunksize=0), torch.tensor([1, 3]))
    td = sample(ROWS)
    assert td.map(increment, pool=pool) is None
    assert torch.equal(td["id"], ROWS + 1)


@pytest.mark.parametrize("chunksize", [0, 2])
@pytest.mark.parametrize("storage", ["memory", "shared", "mapped"])
def test_out(storage, chunksize, pool, tmp_path):
    out = sample(ROWS * 0)
    if storage != "memory":
        out = out.share_memory_() if storage == "shared" else out.memmap_(tmp_path)
    assert sample(ROWS).map(shifted, pool=pool, out=out, chunksize=chunksize) is out
    check(out, ROWS + 100)
    if storage == "mapped":
        check(TensorDict.load_memmap(tmp_path), ROWS + 100)


@pytest.mark.parametrize("shared", [False, True])
def test_none_leaves_rows_of_out(shared, pool):
    out = TensorDict(id=torch.full((4,), -1), batch_size=[4])
    sample(ids(4)).map(odd_rows, pool=pool, out=out.share_memory_() if shared else out, chunksize=0)
    assert out["id"].tolist() == [-1, 1, -1, 3]


def test_workers_are_seeded_apart():
    def run(seed, **options):
        generator = torch.Generator().manual_seed(seed)
        return sample(ids(2)).map(
            draws, num_workers=1, chunksize=1, generator=generator, **START, **options
        )

    kept, renewed = run(0, worker_threads=2), run(0, max_tasks_per_child=1)
    assert torch.equal(kept[0, :3], renewed[0, :3]) and kept[0, 0] != run(1)[0, 0]
    assert kept[0, 3] == 2 and kept[0, 4] == kept[1, 4]
    assert (renewed[0] != renewed[1]).tolist() == [True, True, True, False, True]


def test_spawn_and_progress(capsys):
    check(sample(ROWS).map(shifted, num_workers=1, mp_start_method="spawn", pbar=True), ROWS + 100)
    assert "1/1" in capsys.readouterr().err


def test_a_map_runs_without_its_bar(pool, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm", None)
    with pytest.warns(UserWarning, match="'progress' extra"):
        check(sample(ROWS).map(shifted, pool=pool, pbar=True), ROWS + 100)


def test_many_results_hold_no_files_open(pool):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        check(sample(ids(100)).map(shifted, pool=pool, chunksize=0), ids(100) + 100)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_map_iter(pool):
    td = sample(ids(9))
    assert list(td.map_iter(len, pool=pool, chunksize=4)) == [4, 4, 1]
    for chunksize, join in ((0, torch.stack), (2, torch.cat)):
        seeded = torch.Generator().manual_seed(0)
        chunks = td.map_iter(same, pool=pool, chunksize=chunksize, shuffle=True, generator=seeded)
        check(join(list(chunks)), torch.randperm(9, generator=torch.Generator().manual_seed(0)))


def test_failures_reach_the_caller(pool):
    with pytest.raises(KeyError, match="from the worker"):
        sample(ROWS).map(fail, pool=pool)
    with pytest.raises(RuntimeError, match="exit code 3"):
        sample(ROWS).map(die, num_workers=1, **START)
    with pytest.raises(TypeError, match="returned a int"):
        sample(ROWS).map(len, pool=pool)
    with pytest.raises(ValueError, match="2 rows of out"):
        sample(ROWS).map(same, pool=pool, out=sample(ROWS[:2]))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"chunksize": 1, "num_chunks": 1}, ValueError),
        ({"chunksize": -1}, ValueError),
        ({"num_chunks": 0}, ValueError),
        ({"num_workers": 0}, ValueError),
        ({"dim": 2}, IndexError),
        ({"shuffle": True, "index_with_generator": False}, RuntimeError),
    ],
)
def test_bad_options_raise_before_any_work(options, error):
    with pytest.raises(error):
        sample(ROWS).map_iter(same, **options)

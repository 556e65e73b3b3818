import collections
import threading
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, Subset, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from tensordict import LazyStackedTensorDict, TensorDict, collate, lazy_stack
from tests.batching.helpers import (
    LINE_CLASSES,
    Card,
    Line,
    Prob,
    dense_class,
    lines,
    rows_of,
    strings,
)
from tests.containers import KINDS, check, ids, sample

Pair = collections.namedtuple("Pair", "data label")


@pytest.mark.parametrize("collate_fn", [default_collate, collate])
def test_samples_are_batched_in_their_class(make, collate_fn):
    rows = ids(3, 2)
    samples = [make(row) for row in rows]
    batch = collate_fn(samples)
    check(batch, rows)
    assert type(batch) is type(samples[0])


@pytest.mark.parametrize("collate_fn", [None, collate])
def test_a_container_is_a_dataset(make, collate_fn):
    rows, order = ids(5, 2), [4, 0, 2]
    data = make(rows)
    batches = list(DataLoader(Subset(data, order), batch_size=2, collate_fn=collate_fn))
    assert len(batches) == 2 and dense_class(batches[0]) is dense_class(data)
    check(batches[0], rows[order[:2]])
    check(batches[1], rows[order[2:]])


def test_a_loader_without_batching_yields_rows(make):
    rows = ids(2, 3)
    for row, expected in zip(DataLoader(make(rows), None, collate_fn=collate), rows, strict=True):
        check(row, expected)


def everything(batch):
    data = {name: collate([sample[name] for sample in batch]) for name in KINDS}
    pads = collate([sample["line"] for sample in batch], pad_keys={"words": -1}, mask_key="masks")
    return data, pads, collate([sample["line"] for sample in batch], nested_keys=["words"])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_two_workers(method):
    if method not in torch.multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    rows = ids(4, 2)
    stores = {name: kind(sample(rows)) for name, kind in KINDS.items()}
    samples = [
        {"line": line, **{name: store[i] for name, store in stores.items()}}
        for i, line in enumerate(lines(Line, 1, 2, 3, 1))
    ]
    options = dict(num_workers=2, multiprocessing_context=method, timeout=300)
    batches = list(DataLoader(samples, batch_size=2, collate_fn=everything, **options))
    for (data, _, _), expected in zip(batches, rows.split(2), strict=True):
        for name, batch in data.items():
            check(batch, expected)
            assert dense_class(batch) is dense_class(stores[name])
    _, pads, nested = batches[1]
    assert pads.words.tolist() == [[0, 1, 2], [0, -1, -1]] and pads.text == ["t3", "t1"]
    assert rows_of(nested.words) == [[0, 1, 2], [0]]


def test_other_samples_are_collated_item_by_item():
    td = TensorDict(x=torch.ones(2))
    batch = collate([{"pair": Pair(td, i), "list": [td, "a"], "tuple": (td, 1.0)} for i in (0, 1)])
    assert type(batch["pair"]) is Pair and batch["pair"].label.tolist() == [0, 1]
    assert batch["list"][1] == ["a", "a"] and type(batch["tuple"]) is tuple
    assert batch["tuple"][0].batch_size == (2,)
    assert collate([]) == [] and collate(td) is td
    with pytest.raises(RuntimeError, match="Sample 1 differs from the first in its keys"):
        collate([{"a": 1}, {"a": 1, "b": 2}])
    with pytest.raises(RuntimeError, match="in its length"):
        collate([(1,), (1, 2)])


@pytest.mark.parametrize("cls", LINE_CLASSES)
def test_unlike_samples_are_stacked_lazily(cls):
    for batch in (collate(lines(cls, 1, 2)), default_collate(lines(cls, 1, 2))):
        assert [row.tolist() for row in batch.get("words", as_list=True)] == [[0], [0, 1]]
        assert dense_class(batch) is cls


@pytest.mark.parametrize("cls", LINE_CLASSES)
def test_padding_and_masks(cls):
    samples = lines(cls, 1, 3)
    pad = partial(collate, pad_keys={"words": 0}, mask_key="masks")
    for batch in (pad(samples), next(iter(DataLoader(lazy_stack(samples), 2, collate_fn=pad)))):
        assert type(batch) is cls and list(batch.keys())[:3] == list(samples[0].keys())
        assert batch.get("words").tolist() == [[0, 0, 0], [0, 1, 2]]
        assert batch.get(("masks", "words")).tolist() == [[True, False, False], [True] * 3]
        assert (batch.get("score").tolist(), strings(batch, "text")) == ([0.5, 1.5], ["t1", "t3"])
    assert samples[0].get("masks") is None


def test_nested_keys_share_their_offsets_and_classes():
    samples = [TensorDict(a=torch.ones(n, 2), b=Card(torch.ones(n, 2), "c")) for n in (1, 2)]
    batch = collate(samples, nested_keys=["a", ("b", "rank")])
    assert rows_of(batch["a"] + batch["b"].rank) == [[[2, 2]], [[2, 2]] * 2]


def test_entries_that_are_not_named_may_stay_ragged():
    samples = [TensorDict(a=torch.ones(n), b=torch.ones(n)) for n in (1, 2)]
    batch = collate(samples, pad_keys={"a": 7}, mask_key=("m", "n"))
    assert type(batch) is LazyStackedTensorDict and batch["a"].tolist() == [[1, 7], [1, 1]]
    assert batch["m", "n", "a"].sum() == 3
    with pytest.raises(ValueError, match="Name each entry whose length varies"):
        collate(samples, nested_keys="a")


def test_post_init_sees_the_finished_batch():
    assert collate([Prob(torch.ones(n)) for n in (1, 2)], pad_keys={"p": -1}).p[0].tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(pad_keys={"wrods": 0}), KeyError, "Did you mean 'words'"),
        (dict(nested_keys=["text"]), KeyError, "holds no tensor"),
        (dict(mask_key="m"), ValueError, "needs pad_keys"),
        (dict(pad_keys={"words": 0}, nested_keys=["words"]), ValueError, "in both"),
        (dict(pad_keys={"words": 0}, mask_key="score"), ValueError, "would replace"),
        (dict(pad_keys={"words": 0}, mask_key="m"), RuntimeError, "no field 'm'"),
        (dict(pad_keys={"words": float("nan")}), RuntimeError, "'words' with nan"),
        (dict(nested_keys=["score"]), RuntimeError, "1 or more dimensions"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        collate(lines(Line, 1, 2), **options)


def test_bad_samples():
    with pytest.raises(ValueError, match=r"batch size \[\], but got \[2\]"):
        collate([sample(ids(2))], pad_keys={"x": 0})
    with pytest.raises(TypeError, match="a container and a int"):
        collate([TensorDict(x=[1]), 1], pad_keys={"x": 0})


@pytest.fixture
def pins(monkeypatch):
    """Pinning needs an accelerator. This records the copies that would be pinned, by thread."""
    made = {}

    def pin(tensor):
        copy = tensor.clone()
        made[copy.data_ptr()] = copy, threading.get_ident()
        return copy

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    return made


def addresses(container):
    return {leaf.data_ptr() for leaf in torch.utils._pytree.tree_leaves(container)}


def test_the_pin_thread_of_a_loader_pins_every_tensor(make, pins):
    container = make(ids(2, 3))
    (pinned,) = pin_memory([container])
    check(pinned, ids(2, 3))
    assert type(pinned) is type(container) and addresses(pinned) == pins.keys()


def test_pinning_in_place_on_threads(make, pins):
    container = make(ids(2, 3))
    assert container.pin_memory(num_threads=2, inplace=True) is container
    check(container, ids(2, 3))
    assert addresses(container) == pins.keys()
    assert threading.get_ident() not in {thread for _, thread in pins.values()}
    with pytest.warns(DeprecationWarning, match="inplace=True"):
        assert container.pin_memory_() is container
    with pytest.raises(RuntimeError, match="locked"):
        container.lock_().pin_memory(inplace=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_loader_pins_for_real(make):
    batch = next(iter(DataLoader(make(ids(4, 2)), batch_size=2, pin_memory=True, num_workers=1)))
    assert all(leaf.is_pinned() for leaf in torch.utils._pytree.tree_leaves(batch))

"""The cost of a call follows its work and not the store, and large data goes in blocks."""

import sys

import pytest
import torch
import zarr

from tensordict import PersistentTensorDict, TensorDict
from tensordict._backends import driver, entries, reading
from tensordict._backends.files import tree, zarr_chunks
from tensordict._backends.redis import log
from tests.containers import Sample, ids, sample


@pytest.fixture
def _small_is_large(monkeypatch):
    monkeypatch.setattr(tree, "FEW", 4)
    monkeypatch.setattr(log, "_SHORT_MANIFEST", 0)


def episodes(count):
    return TensorDict(data={f"demo_{n}": {"obs": ids(2)} for n in range(count)})


def calls_made(function):
    """The functions that this thread enters, which unlike time do not depend on the machine."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.usefixtures("_small_is_large")
def test_adding_an_episode_does_not_follow_their_number(place):
    def cost(count):
        saved = place.save(episodes(count))
        saved["data", "first"] = {"obs": ids(2)}
        return calls_made(lambda: saved.set(("data", "next"), {"obs": ids(2)}))

    assert cost(24) < 1.03 * cost(8)


@pytest.mark.usefixtures("_small_is_large")
def test_added_entries_keep_their_keys_and_their_order(place):
    saved, model = place.save(episodes(20)), episodes(20)
    for td in (saved, model):
        td["data"].update({"z/1": ids(2), "b": {"c": ids(2)}, "a": "text"})
        td["data", "z/1"] = ids(3)
    assert list(place.open().keys(True)) == list(model.keys(True))
    assert (place.open() == model).all()


@pytest.mark.usefixtures("_small_is_large")
def test_the_summary_of_a_large_zarr_folder_is_never_wrong(tmp_path):
    saved = episodes(8).to_zarr(tmp_path)
    saved["data", "new"] = ids(2)
    group = zarr.open_group(tmp_path, mode="r")
    assert group.metadata.consolidated_metadata is None and "new" in group["data"]
    saved.close()
    assert "new" in zarr.open_group(tmp_path, mode="r", use_consolidated=True)["data"]
    inner = PersistentTensorDict(group=zarr.open_group(tmp_path, mode="r+")["data"])
    del inner["new"]
    assert "new" not in zarr.open_group(tmp_path, mode="r")["data"]


@pytest.mark.parametrize("typed", [False, True])
def test_a_cast_or_a_move_goes_block_by_block(place, monkeypatch, typed):
    rows = ids(64, 16)
    data = sample(rows).set("x", torch.ones(64, 16, 8))
    saved = place.save(Sample.from_tensordict(data) if typed else data)
    monkeypatch.setattr(driver, "BLOCK_BYTES", 2**12)
    monkeypatch.setattr(driver, "memory_size", lambda: 2**13)
    moved = saved.to("meta")
    assert type(moved) is (Sample if typed else TensorDict) and moved.device.type == "meta"
    assert moved.to_tensordict()[63, 15]["label"] == "r1023" and moved.get("x").shape == (64, 16, 8)
    monkeypatch.setattr(driver, "memory_size", lambda: 2**20)
    cast = saved.to(torch.float64)
    assert torch.equal(cast.get(("inner", "y")), rows.double() + 0.5)
    assert (saved.to("cpu").to_tensordict() == data).all()


def test_a_long_column_of_text_is_saved_block_by_block(place, tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "BLOCK_VALUES", 12)
    monkeypatch.setattr(entries, "BLOCK_VALUES", 12)
    monkeypatch.setattr(zarr_chunks, "_TEXT_ROWS", 12)
    data = sample(ids(10, 3)).set("numbers", ids(10, 3).tolist())
    source, sizes = data.select("label").to_h5(tmp_path / "source"), []
    monkeypatch.setattr(reading, "check_room", lambda shape, *_: sizes.append(shape[0]))
    saved = place.save(source)
    assert set(sizes) == {4, 2} and saved["label"] == data["label"]
    assert (place.save(data) == data).all()


@pytest.mark.usefixtures("_small_is_large")
def test_catching_up_with_another_writer_of_redis_does_not_follow_the_episodes(store):
    def cost(count):
        first, second = store.save(episodes(count)), store.open()
        first["data", "a"] = second["data", "b"] = first["data", "c"] = {"obs": ids(2)}
        return calls_made(lambda: second.set(("data", "d"), {"obs": ids(2)}))

    assert cost(200) < 1.03 * cost(40)

"""Parquet files: whole, and streamed in batches."""

import datetime
import pickle

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

import tensordict
from tensordict import PerRow, TensorClass, TensorDict, iter_parquet
from tensordict._io.tables import batches, csv_files, json_files

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


class Sample(TensorClass, strict=True):
    id: Tensor
    text: PerRow[str]
    tokens: Tensor


def jagged(*lengths):
    return torch.nested.nested_tensor([torch.arange(n) for n in lengths], layout=torch.jagged)


@pytest.fixture
def shards(folder, monkeypatch):
    """100 rows in files and row groups of uneven sizes."""
    monkeypatch.setattr(batches, "_WINDOW_ROWS", 16)
    folder.mkdir()
    for ids, size in ((range(37), 10), (range(37, 37), 1), (range(37, 100), 63)):
        columns = {
            "id": ids,
            "text": [f"t{n}" for n in ids],
            "tokens": [[n] * (n % 3) for n in ids],
        }
        kinds = {"id": pa.int64(), "text": pa.string(), "tokens": pa.list_(pa.int64())}
        pq.write_table(pa.table(columns, pa.schema(kinds)), folder / f"{ids.stop}-{size}", size)
    return folder


def ids_of(stream):
    return [batch.id.tolist() for batch in stream]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("world_size", [1, 3, 7])
def test_each_row_comes_once(shards, shuffle, world_size):
    seen = []
    for rank in range(world_size):
        stream = iter_parquet(
            shards, Sample, rows=6, shuffle=shuffle, rank=rank, world_size=world_size
        )
        found = list(stream)
        assert len(found) == len(stream) and all(len(batch) == 6 for batch in found[:-1])
        assert sum(map(len, found)) in (100 // world_size, 100 // world_size + 1)
        for row in (row for batch in found for row in batch):
            number = int(row.id)
            assert row.text == f"t{number}" and row.tokens.tolist() == [number] * (number % 3)
            seen.append(number)
    assert sorted(seen) == list(range(100))


def test_the_order_follows_the_seed_and_the_epoch(shards):
    stream = iter_parquet(shards, Sample, rows=8, shuffle=True, seed=1)
    first = ids_of(stream)
    assert isinstance(stream, IterableDataset) and first[0] != sorted(first[0])
    assert first == ids_of(stream) == ids_of(pickle.loads(pickle.dumps(stream)))
    assert first != ids_of(iter_parquet(shards, Sample, rows=8, shuffle=True, seed=2))
    stream.set_epoch(1)
    assert first != ids_of(stream)


@pytest.mark.parametrize("done", [0, 1, 5, 7])
def test_resuming(shards, done):
    options = dict(rows=8, shuffle=True, rank=1, world_size=2)
    stream, resumed = (iter_parquet(shards, Sample, **options) for _ in range(2))
    stream.set_epoch(3)
    whole, running = ids_of(stream), iter(stream)
    for _ in range(done):
        next(running)
    resumed.load_state_dict(stream.state_dict())
    resumed.set_epoch(3)
    assert ids_of(resumed) == whole[done:] and ids_of(resumed) == whole
    with pytest.raises(ValueError, match="rows=8"):
        iter_parquet(shards, **options | {"rows": 9}).load_state_dict(stream.state_dict())


def test_workers_give_the_batches_of_one_process(shards):
    whole = ids_of(iter_parquet(shards, Sample, rows=8, shuffle=True))
    stream = iter_parquet(shards, Sample, rows=8, shuffle=True, start=3)
    loader = DataLoader(stream, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert ids_of(loader) == whole[3:]


def test_a_column_has_one_type_in_all_batches(folder):
    folder.mkdir()
    pq.write_table(pa.table({"n": [1, 2], "flag": [True, False]}), folder / "a")
    pq.write_table(pa.table({"n": [3, None], "flag": [True, None], "late": [1, 2]}), folder / "b")
    first, second = iter_parquet(folder, rows=2)
    assert type(first) is TensorDict and first["late"].isnan().all()
    assert {batch[key].dtype for batch in (first, second) for key in ("n", "late")} == {
        torch.double
    }
    assert [*first["flag"], *second["flag"]] == [True, False, True, None]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"rows": 0}, ValueError, "rows"),
        ({"rows": 2.0}, TypeError, "rows"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank"),
        ({"start": 2}, ValueError, "only 1 batches"),
        ({"columns": ["nope"]}, KeyError, "nope"),
        ({"cls": dict}, TypeError, "cls"),
    ],
)
def test_bad_arguments(shards, options, error, cause):
    with pytest.raises(error, match=cause):
        iter_parquet(shards, **options)


def test_jagged_and_further_dimensions_come_back(tmp_path):
    ids = jagged(1, 0, 3)
    td = TensorDict(ids=ids, n={"mask": ids > 0}, x=torch.rand(3, 2, 2), batch_size=[3])
    td.to_parquet(tmp_path / "a", separator=".")
    back = tensordict.from_parquet(tmp_path / "a", separator=".")
    assert back["ids"].offsets().tolist() == [0, 1, 1, 4] and back["x"].equal(td["x"])
    assert (back["ids"] * back["n", "mask"]).values().tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("steps", [[0, 10, 25], [0, 10, 20]])
def test_a_named_index_is_a_column(tmp_path, steps):
    pd.DataFrame({"step": steps, "loss": 1.0}).set_index("step").to_parquet(tmp_path / "a")
    assert tensordict.from_parquet(tmp_path / "a")["step"].tolist() == steps
    some = tensordict.from_parquet(tmp_path / "a", columns=["step"])
    assert some.to_dict(convert_tensors=True) == {"step": steps}
    assert "step" not in tensordict.from_parquet(tmp_path / "a", columns=["loss"])


def test_a_time_beyond_nanoseconds_names_its_column(tmp_path):
    table = pa.table({"valid_to": [datetime.datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "a")
    with pytest.raises(ValueError, match=r"'valid_to'.*from_arrow"):
        tensordict.from_parquet(tmp_path / "a")
    assert tensordict.from_arrow(table)["valid_to"][0].year == 9999


def test_times_that_arrow_holds_for_pandas():
    frame = pd.DataFrame({"t": pd.to_datetime(["2024-01-01", None], utc=True)})
    frame["span"] = pd.to_timedelta([1, 2], unit="s")
    found = tensordict.from_pandas(frame.convert_dtypes(dtype_backend="pyarrow"))
    assert all(found[key].equal(tensordict.from_pandas(frame)[key]) for key in frame)


def test_chunks_of_text_are_never_joined():
    """Two chunks that each declare 1 GiB of text, in pages that are never touched."""
    text, size = pa.allocate_buffer(1 << 30), 1 << 30
    offsets = pa.array([0, size], pa.int32()).buffers()[1]
    chunk = pa.StringArray.from_buffers(1, offsets, text, pa.py_buffer(b"\0"), 1)
    table = pa.table({"s": pa.chunked_array([chunk, chunk, pa.array(["a"])])})
    table = table.append_column(
        "n", pa.chunked_array([pa.StructArray.from_arrays([c], ["s"]) for c in table["s"].chunks])
    )
    found = tensordict.from_arrow(table, nulls="mask")
    assert list(found["s"]) == list(found["n", "s"]) == [None, None, "a"]


@pytest.mark.parametrize("name", ["csv", "json", "parquet"])
def test_a_progress_bar_changes_nothing(name, tmp_path, capsys, monkeypatch):
    for module in (csv_files, json_files):
        monkeypatch.setattr(module, "_WRITTEN_AT_ONCE", 2)
    td = TensorDict({"a%s": torch.arange(5), "s": list("abcde")}, batch_size=[5])
    getattr(td, f"to_{name}")(tmp_path / "t.gz", progress=True)
    assert "100%" in capsys.readouterr().err
    back = getattr(tensordict, f"from_{name}")(tmp_path / "t.gz")
    assert back.to_dict(convert_tensors=True) == td.to_dict(convert_tensors=True)


def test_a_downloaded_folder_has_a_readme_and_a_licence(shards):
    for name in ("README.md", "LICENSE", ".gitattributes", "_SUCCESS"):
        (shards / name).write_text("words")
    streamed = [n for ids in ids_of(iter_parquet(shards, Sample, rows=30)) for n in ids]
    assert sorted(streamed) == list(range(100))
    for columns in (None, ["id"]):
        whole = tensordict.from_parquet(shards, columns=columns)
        assert sorted(whole["id"].tolist()) == list(range(100))

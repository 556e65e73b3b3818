"""Large non-tensor entries of a directory: rows are read and written alone."""

import fractions
import itertools
import json
import os
import pickle
import random
import shutil
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import tensordict
from tensordict import DamagedDataError, NonTensorData, NonTensorStack, TensorDict, load_memmap
from tensordict._io.memmap import text
from tests.files.data import contents, exit_code, start_child
from tests.files.test_atomic import killed_at

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
ROWS = 3000


def words(rows=ROWS, tag="é"):
    return [f'{tag} {n}\n, "quoted" {"x" * (n % 20)}' for n in range(rows)]


def data(rows=ROWS, tag="é"):
    return TensorDict(x=torch.arange(rows), s=words(rows, tag), batch_size=[rows])


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows that each read of a table decodes."""
    counts, take = [], text.TextTable.take
    monkeypatch.setattr(
        text.TextTable, "take", lambda t, slots: counts.append(len(slots)) or take(t, slots)
    )
    return counts


def test_a_whole_save_is_plain_json(folder):
    grid = TensorDict(s=words(), batch_size=[ROWS]).reshape(10, 30, 10)
    grid.memmap(folder)
    fields = json.loads((folder / "s/meta.json").read_text())
    assert fields["_format_version"] == 1 and fields["data"] == grid.get("s").tolist()
    assert load_memmap(folder)[3, 4, 5]["s"] == words()[945]


@pytest.mark.parametrize("name", ["data", "data.tdz"])
def test_only_the_rows_that_are_asked_for_are_read(tmp_path, name, decoded):
    data().save(tmp_path / name)
    loaded = load_memmap(tmp_path / name)
    assert list(loaded[torch.tensor([7, -1])]["s"]) == [words()[7], words()[-1]]
    assert loaded.get("s")[5].data == loaded[5]["s"] == words()[5]
    assert 0 < sum(decoded) < 10


def test_a_write_and_an_append_touch_only_their_rows(folder, decoded):
    buffer = data().memmap(folder)
    inode = (folder / "s/meta.json").stat().st_ino
    buffer[4:6] = data(2, "new")
    tensordict.append_memmap(folder, data(3, "late"))
    assert sum(decoded) == 0 and next(folder.glob("s/*.heap")).stat().st_ino == inode
    expected = words()
    expected[4:6] = words(2, "new")
    assert list(buffer["s"]) == expected and list(load_memmap(folder)["s"]) == expected + words(
        3, "late"
    )


def test_a_buffer_of_one_value_stays_sparse(folder):
    buffer = TensorDict(s="empty").expand(10**9).memmap_like(folder)
    buffer[10**8] = TensorDict(s="first")
    loaded = load_memmap(folder)
    assert (loaded[10**8]["s"], loaded[-1]["s"]) == ("first", "empty")
    assert sum(path.stat().st_blocks for path in folder.rglob("*")) < 1000


def test_a_ring_buffer_does_not_grow_without_end(folder, monkeypatch):
    monkeypatch.setattr(text, "_SLACK", 0)
    buffer, reader = data().memmap(folder), load_memmap(folder, mode="r")
    sizes = []
    for turn in range(12):
        buffer[:] = data(tag=turn)
        assert reader[17]["s"] == words(18, turn)[17]
        sizes.append(sum(path.stat().st_size for path in folder.glob("s/*")))
    assert max(sizes) < 4 * min(sizes) and len(os.listdir(folder / "s")) == 3


@pytest.mark.parametrize("rows", [5, ROWS])
def test_two_handles_against_a_list(folder, rows):
    rng, model = random.Random(rows), words(rows)
    data(rows).memmap(folder)
    handles = [load_memmap(folder), load_memmap(folder)]
    reader = load_memmap(folder, mode="r")
    for step in range(60):
        handle, at = rng.choice(handles), rng.randrange(rows - 1)
        value = rng.choice([f"step {step}", (step, "x"), {"$td": 1}, None, 1.5])
        action = rng.randrange(8)
        if action == 0:
            tensordict.append_memmap(folder, data(2, step))
            model += words(2, step)
        elif action == 1:
            handle.set_("s", NonTensorData(value, batch_size=handle.batch_size))
            model[: len(handle)] = [value] * len(handle)
        elif action == 2:
            handles[step % 2] = pickle.loads(
                pickle.dumps(rng.choice([handle, load_memmap(folder)]))
            )
        else:
            handle[at : at + 2] = TensorDict(
                s=NonTensorStack(NonTensorData(value), "b"), batch_size=[2]
            )
            model[at : at + 2] = [value, "b"]
        assert all(td[at].get("s").data == model[at] for td in (*handles, reader))
    assert load_memmap(folder).get("s").tolist() == model


@pytest.mark.parametrize("shared", [False, True])
def test_processes_write_side_by_side(folder, shared):
    td = data().share_memory_() if shared else data().memmap(folder)

    def write(own):
        for row in range(own, 40, 2):
            td[row] = TensorDict(s=f"by {own}")

    children = [start_child(lambda own=own: write(own)) for own in range(2)]
    assert [exit_code(pid) for pid in children] == [0, 0]
    expected = ["by 0", "by 1"] * 20 + words()[40:]
    assert list(td["s"]) == list(pickle.loads(ForkingPickler.dumps(td))["s"]) == expected


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_pickle_holds_no_text_and_torch_save_all(folder, tmp_path, mode):
    td = load_memmap(data().memmap(folder).saved_path, mode=mode)
    content = pickle.dumps(td)
    assert len(content) < 3000 and list(pickle.loads(content)["s"]) == words()
    torch.save(td, tmp_path / "copy.pt")
    td[0] = TensorDict(s="later")
    assert list(torch.load(tmp_path / "copy.pt")["s"]) == words()
    assert pickle.loads(pickle.dumps(td))[0]["s"] == "later"


def test_private_writes_stay_private(folder):
    data().memmap(folder)
    before, private = contents(folder), load_memmap(folder, mode="r")
    private[3] = TensorDict(s="mine")
    assert list(private[2:4]["s"]) == [words()[2], "mine"] and contents(folder) == before


def test_a_value_that_needs_a_pickle(folder):
    td = data().memmap(folder)
    td[0] = TensorDict(s="text")
    td[1] = TensorDict(s=NonTensorData(fractions.Fraction(1, 3)))
    td[2] = TensorDict(s="more")
    expected = ["text", fractions.Fraction(1, 3), "more", words()[3]]
    assert list(load_memmap(folder, allow_pickle=True)[:4]["s"]) == list(td[:4]["s"]) == expected
    assert not list(folder.glob("s/rows*"))
    load_memmap(folder, allow_pickle=True)[0] = TensorDict(s="by another")
    with pytest.warns(UserWarning, match="older values.*allow_pickle"):
        assert td[0]["s"] == "text"


def test_another_program_may_rewrite_the_manifest(folder):
    data().memmap(folder)
    path = folder / "s/meta.json"
    path.write_text(path.read_text().replace("\\u00e9 1\\n", "edited by hand"))
    assert load_memmap(folder)[1]["s"].startswith("edited by hand")
    (folder / "s/rows.index").unlink()
    assert load_memmap(folder)[2]["s"] == words()[2]


@pytest.mark.parametrize("suffix", ["heap", "index"])
def test_a_table_that_is_cut_short(folder, suffix):
    data().memmap(folder)[0] = TensorDict(s="new")
    os.truncate(path := next(folder.glob(f"s/*.{suffix}")), 1000)
    with pytest.raises(DamagedDataError, match=path.name):
        tensordict.verify_saved(folder)


def test_a_backup_of_hard_links_keeps_its_text(folder, tmp_path):
    td = data().memmap(folder)
    shutil.copytree(folder, tmp_path / "backup", copy_function=os.link)
    td[0] = TensorDict(s="new")
    assert json.loads((tmp_path / "backup/s/meta.json").read_text())["data"] == words()


def test_a_kill_during_the_first_write(folder):
    for step in itertools.count(0, 2):
        td = data().memmap(folder)
        was_killed = killed_at(step, lambda td=td: td.set_at_("s", NonTensorData("new"), 0))
        assert list(load_memmap(folder)["s"]) in (words(), ["new", *words()[1:]])
        if not was_killed:
            break


@pytest.mark.parametrize("target", ["b", "b.tdz", "b.bin", "b.safetensors", "b.h5", "packed"])
def test_a_table_goes_into_every_format(folder, tmp_path, target):
    data().memmap(folder)[0] = TensorDict(s="new")
    convert = tensordict.pack_memmap if target == "packed" else tensordict.convert_saved
    convert(folder, tmp_path / target)
    assert list(tensordict.load(tmp_path / target)["s"]) == ["new", *words()[1:]]


@pytest.mark.parametrize("rows", [4, ROWS])
def test_compiled_code_reads_and_writes(folder, rows):
    td = data(rows).memmap(folder)
    picked = torch.compile(lambda td: td[1:3].clone(), backend="eager")(td)
    td[1] = TensorDict(s="after")
    assert list(picked["s"]) == words()[1:3]
    torch.compile(lambda td, row: td.__setitem__(0, row), backend="eager")(td, picked[1])
    assert list(load_memmap(folder)[:3]["s"]) == [words()[2], "after", words()[2]]


def test_the_sample_of_version_2_opens():
    """Its row 5 was written after the save. Never write the sample again."""
    path = Path(__file__).parent / "samples" / "v2_table.dir"
    assert json.loads((path / "s" / "meta.json").read_text())["_format_version"] == 2
    expected = [str(n) for n in range(1001)]
    expected[5] = "é\nwritten"
    assert list(load_memmap(path, mode="r")["s"]) == expected

"""Directories that are reopened, grown and cut back."""

import itertools
import pickle

import pytest
import torch
from torch import Tensor

import tensordict
from tensordict import (
    TensorClass,
    TensorDict,
    append_memmap,
    lazy_stack,
    load_memmap,
    truncate_memmap,
)
from tests.files.data import Reading, assert_same, contents, facts, ramp, rich, small
from tests.files.test_atomic import killed_at

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:The PyTorch API of nested", "ignore:.*fork.*:DeprecationWarning"
)


def sequences(*lengths, layout=torch.jagged):
    tokens = torch.nested.nested_tensor([ramp(n, 2) + n for n in lengths], layout=layout)
    return TensorDict(tokens=tokens, inner={"twice": tokens * 2}, batch_size=[len(lengths)])


def test_keys_that_the_template_lacks_stay(folder):
    small(1).memmap(folder)
    buffer = TensorDict(a=torch.zeros(2), new=0).expand(5).memmap_like(folder)
    assert set(buffer.keys()) == {"a", "new"} and buffer["a"][:, 0].tolist() == [1, 1, 1, 0, 0]
    stored = load_memmap(folder)
    assert stored["inner", "b"].tolist() == [1, 1, 1, 0, 0]
    assert list(stored["words"]) == ["1:0", "1:1", "1:2", None, None]


def test_reopening_as_it_is_writes_nothing(folder):
    first = rich().memmap(folder)
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("*.*")}
    second = rich().exclude("half").memmap_like(folder)
    assert before == {path: path.stat().st_mtime_ns for path in folder.rglob("*.*")}
    assert_same(second, rich().exclude("half"))
    second[0] = TensorDict(x=torch.ones(3), text="new")
    assert first[0]["x"].tolist() == [1, 1, 1] and first[0]["text"] == "new"


def test_one_value_that_was_written_to_every_row_is_kept(folder):
    template = TensorDict(s="", x=0).expand(2)
    template.memmap_like(folder)[:] = TensorDict(s="same", x=1)
    assert template.memmap_like(folder)[1]["s"] == "same"


@pytest.mark.parametrize(
    ("change", "loss"),
    [
        (lambda td: td.set("a", td["a"].bool()), "'a' is zeroed"),
        (lambda td: td.set("a", ramp(3, 5)), r"'a' is zeroed.*\[3, 5\]"),
        (lambda td: td.set("a", "text"), "'a' is replaced"),
        (lambda td: td[:2].select("a"), r"'a' is cut from 3 to 2.*'b'\) is cut.*'words' is cut"),
        (lambda td: td.select("a").expand(2, 3), "'inner' does not fit"),
    ],
)
def test_a_warning_comes_before_values_are_lost(folder, change, loss):
    small(1).memmap(folder)
    before = contents(folder)
    with pytest.raises(UserWarning, match=loss):
        change(small()).memmap_like(folder)
    assert contents(folder) == before
    with pytest.warns(UserWarning, match=loss):
        assert change(small()).memmap_like(folder).shape == load_memmap(folder).shape


def test_a_field_that_the_class_dropped_is_named_and_kept(folder):
    class Fewer(TensorClass):
        x: Tensor

    Reading(x=ramp(2), label="a", batch_size=[2]).memmap(folder)
    with pytest.warns(UserWarning, match="'label'.*raw=True"):
        assert Fewer(x=torch.zeros(2), batch_size=[2]).memmap_like(folder).x.tolist() == [0, 1]
    assert tensordict.load(folder, raw=True)["label"] == "a"


def test_appending_creates_the_directory(tmp_path):
    path = tmp_path / "new" / "data"
    with pytest.raises(ValueError, match="batch dimension"):
        append_memmap(path, small()[0])
    append_memmap(path, lazy_stack(list(small(1))))
    append_memmap(path, small(2)[:0])
    append_memmap(path, load_memmap(path))
    assert_same(load_memmap(path), torch.cat([small(1), small(1)]))


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors_grow_and_shrink(folder, layout):
    append_memmap(folder, sequences(2, 1, layout=layout))
    append_memmap(folder, sequences(3, 0, 4, layout=layout))
    assert_same(load_memmap(folder), sequences(2, 1, 3, 0, 4, layout=layout))
    truncate_memmap(folder, 3)
    append_memmap(folder, sequences(5, layout=layout))
    assert_same(load_memmap(folder), sequences(2, 1, 3, 5, layout=layout))


def test_jagged_rows_with_gaps_are_appended_without_them(folder):
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 1])
    narrow = torch.nested.narrow(ramp(2, 4), 1, starts, lengths, layout=torch.jagged)
    for _ in range(2):
        append_memmap(folder, TensorDict(a=narrow, batch_size=[2]))
    assert [row.tolist() for row in load_memmap(folder)["a"].unbind()] == [[1, 2], [4]] * 2


def test_jagged_fields_still_line_up(saved):
    result = saved.save(sequences(1, 3))
    block = sequences(1, 3).consolidate()
    for td in (
        saved.load(),
        result,
        block,
        pickle.loads(pickle.dumps(block)),
        sequences(1, 3).memmap(),
    ):
        if td is not None:
            assert not (td["tokens"] * 2 - td["inner", "twice"]).values().any()


def test_truncating(folder):
    reader = rich().memmap(folder, checksums=True)
    truncate_memmap(folder, 1)
    assert tensordict.verify_saved(folder) > 0
    assert_same(load_memmap(folder), rich()[:1])
    assert_same(reader, rich())


def test_truncating_to_nothing_and_growing_again(folder):
    append_memmap(folder, small(1))
    truncate_memmap(folder, 0)
    append_memmap(folder, small(2))
    assert_same(load_memmap(folder), small(2))


@pytest.mark.parametrize(("rows", "error"), [(4, ValueError), (-1, ValueError), (1.0, TypeError)])
def test_truncating_to_a_wrong_size(folder, rows, error):
    small().memmap(folder)
    before = contents(folder)
    with pytest.raises(error, match="rows"):
        truncate_memmap(folder, rows)
    assert contents(folder) == before


def test_a_kill_while_truncating(folder):
    for step in itertools.count(0, 4):
        small(1).memmap(folder)
        was_killed = killed_at(step, lambda: truncate_memmap(folder, 2))
        assert facts(load_memmap(folder)) in (facts(small(1)), facts(small(1)[:2]))
        if not was_killed:
            break

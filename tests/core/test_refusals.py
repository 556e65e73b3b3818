"""A write that is refused changes nothing, and its error says where and why."""

import pytest
import torch

from tensordict import TensorDict, assert_close, cat, collate, lazy_stack, stack
from tests.containers import KINDS, check, ids, sample

Z = torch.zeros


def inference():
    with torch.inference_mode():
        return Z(3, 2)


UNWRITABLE = {
    "expanded": lambda: Z(1, 2).expand(3, 2),
    "inference": inference,
    "leaf": lambda: Z(3, 2, requires_grad=True),
    "view of a leaf": lambda: Z(4, 2, requires_grad=True)[1:],
    "piece of a graph": lambda: (Z(2, 3, 2, requires_grad=True) * 1).unbind(0)[0],
    "sparse": lambda: Z(3, 2).to_sparse(),
    "compressed": lambda: Z(3, 2).to_sparse_csr(),
}
WRITES = {
    "rows": lambda td, new: td.__setitem__(slice(0, 3), new),
    "number": lambda td, new: td.__setitem__(slice(0, 2), 5),
    "update_": lambda td, new: td.update_(new),
    "update": lambda td, new: td.update(new, inplace=True),
}


def filled(value, strings):
    td = TensorDict(a=Z(3) + value, batch_size=[3])
    return td.update({"s": [str(value)] * 3} if strings else {}).set("last", Z(3, 2) + value)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("strings", [False, True])
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("entry", UNWRITABLE)
def test_an_unwritable_entry_stops_the_whole_write(entry, write, strings):
    td = filled(0, strings).set("last", UNWRITABLE[entry]())
    with pytest.raises(RuntimeError, match="'last'"):
        WRITES[write](td, filled(1, strings))
    assert_close(td.exclude("last"), filled(0, strings).exclude("last"))


@pytest.mark.parametrize(
    "value", [Z(3, 2, device="meta"), Z(3, 2).to_sparse()], ids=["meta", "coo"]
)
def test_an_unreadable_value_stops_the_whole_write(value):
    td = filled(0, False)
    with pytest.raises(RuntimeError):
        td.update_(filled(1, False).set("last", value))
    assert not td["a"].any()


def test_one_row_of_an_expanded_entry_can_be_written():
    td = filled(0, True)[:1].expand(3)
    td[0] = filled(1, True)[0]
    assert td["a"].all() and td["s"] == ["1"] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_rows_can_be_shifted_within_a_container(kind):
    box, rows = KINDS[kind](sample(ids(3, 3))), ids(3, 3)
    box[1:], rows[1:] = box[:-1], rows[:-1].clone()
    box[:, 1:], rows[:, 1:] = box[:, :-1], rows[:, :-1].clone()
    check(box, rows)


def nested():
    return TensorDict(audio={"wave": Z(4, 2)}, label=Z(4), batch_size=[4])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda td: td["wave"], KeyError, r"Did you mean \('audio', 'wave'\)"),
        (lambda td: td.select("audio.wave"), KeyError, r"Did you mean \('audio', 'wave'\)"),
        (lambda td: td.select(["label"]), KeyError, "as separate arguments"),
        (lambda td: td.pop(("label", "x")), ValueError, "that entry is a leaf"),
        (lambda td: td.set(("audio", "x", "y"), Z(3)), RuntimeError, r"\('audio', 'x', 'y'\)"),
        (lambda td: td.apply(torch.mean), RuntimeError, r"\('audio', 'wave'\).*to apply\(\)"),
        (lambda td: cat([td[0], td[1]]), RuntimeError, r"use stack\(\)"),
        (lambda td: stack([td, td[:2]]), RuntimeError, r"Use cat\(\)"),
        (torch.nn.Linear(2, 2), TypeError, r"linear\(\) takes tensors"),
        (lambda td: collate([td], pad_keys=["label"]), TypeError, "its fill value"),
        (lambda td: td.to("cpu", torch.float64, False, True), TypeError, "as argument 4"),
        (lambda td: td.split("2"), TypeError, "split_size must be"),
        (lambda td: lazy_stack([td])[[3]], IndexError, "index 3 is out of bounds"),
        (lambda td: td.update_(td.flatten_keys(), keys_to_update=["audio.wave"]), KeyError, "wave"),
        (lambda td: TensorDict([td]), ValueError, "must be a dict"),
        (lambda td: TensorDict(batch_size="4"), ValueError, "batch_size must be"),
    ],
)
def test_messages(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(nested())

"""Each short path gives what the general code gives."""

import pytest
import torch

from tensordict import TensorCollection, TensorDict, default_is_leaf, is_leaf_nontensor, lazy_stack
from tensordict._api import combine
from tensordict._core.index import normalize
from tensordict._core.node import Node
from tensordict._tree.combine import stack
from tensordict._tree.write import assign, exact, rows
from tensordict._typed.base import Typed
from tests.containers import KINDS, features, ids, lazy, sample
from tests.contract import INDICES, ROWS


@pytest.mark.parametrize("names", [None, ["row", "column"]])
@pytest.mark.parametrize("index", [*INDICES, torch.tensor([-1, 0])], ids=str)
def test_index(index, names):
    td = sample(ROWS).set("image", torch.rand(4, 3, 2, 2))
    td.names = names
    at = normalize(index, (4, 3))
    short, general = td._index_(at), Node._index_(td, at)
    assert (short.batch_size, short.names) == (general.batch_size, general.names)
    assert (short == general).all() and short["image"].stride() == general["image"].stride()


@pytest.mark.parametrize(
    "source",
    [
        sample(ROWS + 1).exclude("label"),
        sample(ROWS + 1),
        TensorDict(inner={"z": ROWS}, new={"z": ROWS}, batch_size=[4, 3]),
        TensorDict(inner=ROWS, x={"z": ROWS}, batch_size=[4, 3]),
        TensorDict(x=ROWS, batch_size=[4]),
    ],
)
def test_update(source):
    short, general = sample(ROWS), sample(ROWS)
    short.update(source)
    general.update(source, is_leaf=lambda cls: False)
    assert list(short.keys(True)) == list(general.keys(True)) and (short == general).all()


NEW = ROWS + 100
PICKS = torch.tensor([3, -4])
WRITES = {
    "set": lambda box: box.set("id", NEW),
    "set a new key": lambda box: box.set("other", NEW),
    "set a misfit": lambda box: box.set("id", NEW.T),
    "set nested": lambda box: box.set(("inner", "y"), NEW),
    "set a nested misfit": lambda box: box.set(("inner", "y"), NEW[0]),
    "set through a leaf": lambda box: box.set(("label", "y"), NEW),
    "set locked": lambda box: box.lock_().set(("inner", "y"), NEW),
    "set in place": lambda box: box.set(("inner", "y"), NEW, inplace=True),
    "set_at_": lambda box: box.set_at_("id", NEW[0], 1),
    "set_at_ picks": lambda box: box.set_at_("id", NEW[:2], PICKS),
    "set_ a tensor": lambda box: box.set_("id", NEW),
    "set_ a misfit": lambda box: box.set_("id", NEW.T),
    "set_ a float": lambda box: box.set_("x", 0.1),
    "set_ a float for integers": lambda box: box.set_("id", 0.5),
    "set_ a scalar": lambda box: box.set_("id", NEW[0, 0]),
    "set_ another dtype": lambda box: box.set_("x", features(NEW).double()),
    "set_at_ a tuple": lambda box: box.set_at_("id", NEW[0, 1:], (2, slice(1, None))),
    "set_at_ a feature": lambda box: box.set_at_("x", 7.0, (2, 1, 0)),
    "set_at_ out of bounds": lambda box: box.set_at_("id", NEW[0], 4),
    "set_at_ picks out of bounds": lambda box: box.set_at_("id", NEW[:2], PICKS + 1),
    "set_at_ its own rows": lambda box: box.set_at_("id", box.get("id")[:-1], slice(1, None)),
    "set_at_ itself": lambda box: box.set_at_("id", box.get("id"), torch.tensor([1, 2, 3, 0])),
    "set_at_ a detached view": lambda box: box.set_at_(
        "x", box.get("x")[:, :-1].detach(), (slice(None), slice(1, None))
    ),
    "rename": lambda box: box.rename_key_("id", "extra"),
    "rename over a key": lambda box: box.rename_key_("id", "x"),
    "rename to itself": lambda box: box.rename_key_("id", "id"),
    "rename locked": lambda box: box.lock_().rename_key_("id", "extra"),
    "rows": lambda box: box.__setitem__(slice(1, 3), sample(NEW[:2])),
    "rows of a lazy stack": lambda box: box.__setitem__(slice(1, 3), lazy(sample(NEW[:2]))),
    "picks of a lazy stack": lambda box: box.__setitem__(PICKS, lazy(sample(NEW[:2]))),
    "its own rows, stacked": lambda box: box.__setitem__(slice(2), lazy_stack([box[1], box[0]])),
    "rows of a detached view": lambda box: box.__setitem__(
        (slice(None), slice(1, None)), box[:, :-1].detach()
    ),
    "update_ from a lazy stack": lambda box: box.update_(lazy(sample(NEW), 1)),
    "stack into": lambda box: torch.stack(sample(NEW).unbind(1), 1, out=box),
    "stack its own rows into": lambda box: torch.stack(box.unbind(0)[::-1], out=box),
    "update from its class": lambda box: box.update(box.apply(torch.ones_like)),
    "update": lambda box: box.update({"id": NEW, "inner": {"y": NEW}}),
    "update tuple keys": lambda box: box.update({"id": NEW, ("inner", "y"): NEW}),
    "update a misfit": lambda box: box.update({"id": NEW, "inner": {"y": NEW[0]}}),
    "update in place": lambda box: box.update(sample(NEW), inplace=True),
    "update in place and add": lambda box: box.update({"id": NEW, "other": NEW}, inplace=True),
    "picks": lambda box: box.__setitem__(PICKS, sample(NEW[:2])),
    "picks of two dimensions": lambda box: box.__setitem__((PICKS, [0, 2]), sample(NEW[0, :2])),
    "picks of another dtype": lambda box: box.__setitem__(PICKS, {"id": NEW[:2].double()}),
    "picks out of bounds": lambda box: box.__setitem__(PICKS + 1, sample(NEW[:2])),
    "picks of a view": lambda box: box.__setitem__(torch.tensor([1, 2]), box[:2]),
    "mask": lambda box: box.__setitem__(ROWS > 4, sample(NEW[ROWS > 4])),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("write", WRITES)
def test_writes(write, kind, monkeypatch):
    def outcome():
        box, error = KINDS[kind](sample(ROWS.clone())), None  # Else both runs write to ROWS.
        try:
            WRITES[write](box)
        except Exception as raised:
            error = repr(raised)
        leaves = box.items(True, True, is_leaf_nontensor)
        return error, [(key, getattr(leaf, "dtype", None), leaf.tolist()) for key, leaf in leaves]

    monkeypatch.setattr(exact, "_LARGE", 0)  # So that these few rows take the way of large ones.
    short = outcome()
    monkeypatch.setattr(rows, "plan_alike", lambda plan, node, index, value: value)
    monkeypatch.setattr(combine, "_stack_for", lambda out, nodes, dim: stack(nodes, dim))
    monkeypatch.setattr(assign, "write_at_once", lambda *_: False)
    monkeypatch.setattr(Typed, "_trusts_", Node._trusts_)
    monkeypatch.setattr(rows, "plan_copies", lambda plan, store, index, values, *_: values)
    monkeypatch.setattr(rows, "write_at_once", lambda *_: False)
    monkeypatch.setattr(assign, "rebind", lambda *_: False)
    monkeypatch.setattr(TensorDict, "_takes_", Node._takes_)
    assert short == outcome()


def test_update_stops_at_a_locked_child():
    td = sample(ids(2)).exclude("label")
    td["inner"].lock_()
    with pytest.raises(RuntimeError, match="locked"):
        td.update(td.apply(torch.ones_like))
    assert td["id"].tolist() == [0, 1]


@pytest.mark.parametrize("device", [None, "cpu", "meta"])
def test_to(device):
    td, cpu = TensorDict(a=torch.zeros(1), device=device), torch.device("cpu")
    target = torch.device(device or cpu)
    short, general = td.to(target), TensorCollection.to(td, target)
    assert (short is td, short.device) == (general is td, general.device)


@pytest.mark.parametrize("kind", KINDS)
def test_listing_leaves(kind):
    box = KINDS[kind](sample(ROWS))
    short, general = list(box.items(True, True)), list(box.items(True, True, default_is_leaf))
    assert [key for key, _ in short] == [key for key, _ in general] == list(box.keys(True, True))
    assert len(short) == 3 and all(map(torch.equal, box.values(True, True), dict(general).values()))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True), (True, True)])
def test_a_view_is_as_long_as_its_listing(kind, flags):
    box = KINDS[kind](sample(ROWS))
    for view in (box.keys(*flags), box.values(*flags), box.items(*flags)):
        assert len(view) == len([item for item in view]) > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("number", [0.1, -3, 1e-45, 1e39, 2**53 + 1, float("nan")])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "__lt__", "add_", "mul_", "div_"])
def test_a_number_gives_the_bits_that_torch_gives(name, number, dtype):
    values = torch.randn(3, 5, generator=torch.Generator().manual_seed(0), dtype=dtype)
    td = TensorDict(dict(zip("abc", values.clone(), strict=True)), [5])
    found = torch.stack(list(getattr(td, name)(number).values()))
    wanted = getattr(values, name)(number)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)

"""Each short path gives what the general code gives."""

import pytest
import torch

from tensordict import TensorCollection, TensorDict
from tensordict._core.index import normalize
from tensordict._core.node import Node
from tests.containers import ids, sample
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

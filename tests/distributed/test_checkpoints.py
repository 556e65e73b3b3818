"""`torch.distributed.checkpoint` in one process. `test_distributed.py` has the shards."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict_saver

from tensordict import TensorDict, TensorDictParams
from tests.containers import KINDS, Sample, check, ids, sample

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

SAVED, OLD = ids(2, 3), ids(2, 3, start=50)


class Trainer:
    def __init__(self, replay):
        self.replay, self.steps = replay, 0

    def state_dict(self):
        return {"replay": self.replay, "steps": self.steps}

    def load_state_dict(self, state):
        self.replay, self.steps = state["replay"], state["steps"]


PLACES = {
    "top": lambda td: {"replay": td},
    "dict": lambda td: {"trainer": {"replay": td, "steps": 1}},
    "list": lambda td: {"buffers": [torch.ones(1), [td]]},
    "stateful": lambda td: {"trainer": Trainer(td)},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_container_loads_in_place_wherever_it_lies(tmp_path, kind, place):
    dcp.save(PLACES[place](KINDS[kind](sample(SAVED))), checkpoint_id=tmp_path)
    loaded = KINDS[kind](sample(OLD.clone()))
    dcp.load(PLACES[place](loaded), checkpoint_id=tmp_path)
    check(loaded, SAVED)


def test_the_state_keeps_its_containers(tmp_path):
    dcp.async_save(PLACES["dict"](sample(SAVED)), checkpoint_id=tmp_path).result()
    loaded = sample(OLD.clone()).lock_()
    state = {"trainer": {"replay": loaded, "steps": 0}}
    dcp.load(state, checkpoint_id=tmp_path)
    assert state["trainer"]["replay"] is loaded and state["trainer"]["steps"] == 1
    check(loaded, SAVED)
    state["trainer"]["absent"] = [loaded]
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(state, checkpoint_id=tmp_path)
    assert state["trainer"]["absent"][0] is state["trainer"]["replay"] is loaded


def test_a_state_dict_that_was_made_beforehand_keeps_its_values(tmp_path):
    def model(note):
        return nn.Sequential(TensorDictParams(TensorDict(w=torch.ones(1) * len(note), note=note)))

    dcp.save(
        {"td": sample(SAVED).state_dict(), "net": model("new").state_dict()}, checkpoint_id=tmp_path
    )
    loaded, net = sample(OLD.clone()), model("older")
    state = {"td": loaded.state_dict(), "net": net.state_dict()}
    dcp.load(state, checkpoint_id=tmp_path)
    check(loaded.load_state_dict(state["td"]), SAVED)
    net.load_state_dict(state["net"])
    assert (net[0]["w"], net[0]["note"]) == (3, "new")


def test_checkpoints_of_the_first_release_load(tmp_path, monkeypatch):
    """It left what was not at the top of a state to torch."""

    def state(rows):
        record = Sample.from_tensordict(sample(rows))
        return {"inner": {"td": sample(rows), "record": record}, "made": sample(rows).state_dict()}

    with monkeypatch.context() as patch:
        patch.setattr(state_dict_saver, "_stateful_to_state_dict", dict)
        dcp.save(state(SAVED), checkpoint_id=tmp_path)
    loaded = state(OLD.clone())
    dcp.load(loaded, checkpoint_id=tmp_path)
    check(loaded["inner"]["td"], SAVED)
    check(loaded["inner"]["record"], SAVED)
    assert loaded["made"]["x"].equal(sample(SAVED)["x"])

"""What PyPI's tensordict pickled loads here, as what it was there."""

import copy
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from tensordict import NonTensorData, TensorDict, TensorDictParams
from tests.batching.test_pickling import Call, saved
from tests.pickles import pypi_things
from tests.pickles.pypi_things import seen
from tests.pickles.write_pypi_samples import FORMS

ARCHIVES = {
    path.stem.removeprefix("pypi-"): zipfile.ZipFile(path)
    for path in sorted((Path(__file__).parent / "samples").glob("pypi-*.zip"))
}
EXPECTED = {
    (version, name): facts
    for version, archive in ARCHIVES.items()
    for name, facts in json.loads(archive.read("expected.json")).items()
}


# torch 2.16 refuses its own jagged tensors in the safe mode, whoever holds them.
ALLOWED = {getattr(thing, "__name__", "") for thing in torch.serialization.get_safe_globals()}
REFUSED_BY_TORCH = [] if "_rebuild_njt" in ALLOWED else ["jagged.safe"]


def loaded(name, version="0.15.7"):
    return FORMS[name.split(".")[1]][1](ARCHIVES[version].read(name))


@pytest.mark.parametrize(("version", "name"), EXPECTED)
def test_it_loads_and_goes_on_as_one_of_ours(version, name):
    if name in REFUSED_BY_TORCH:
        with pytest.raises(pickle.UnpicklingError, match="_rebuild_njt"):
            loaded(name, version)
        return
    thing = loaded(name, version)
    assert seen(thing) == EXPECTED[version, name]
    if not name.startswith("row_view"):  # That is pickled as its rows.
        assert seen(pickle.loads(pickle.dumps(thing))) == seen(thing)


@pytest.mark.parametrize("version", ARCHIVES)
@pytest.mark.parametrize("name", pypi_things.STATEFUL)
def test_state_dicts_load(version, name):
    make = pypi_things.STATEFUL[name]
    target = make(2)
    target.load_state_dict(FORMS["safe"][1](ARCHIVES[version].read(f"{name}.state")))
    assert seen(target) == seen(make(1))


def test_what_is_loaded_works():
    assert loaded("consolidated.safe").is_consolidated()
    assert loaded("tensorclass_rows.pt")[0, 1].note == "times 2"
    with pytest.raises(RuntimeError, match="locked"):
        loaded("locked.safe")["inner"]["new"] = torch.ones(3, 2)
    module = copy.deepcopy(loaded("module_with_params.pt")).double()
    assert isinstance(module.params, TensorDictParams) and module.params["w"].dtype is torch.float64
    assert list(module.state_dict()) == ["params.w", "params.n.count"]


def test_a_users_class_loads_safely_once_it_is_allowed():
    with pytest.raises(pickle.UnpicklingError, match="Outer"):
        FORMS["safe"][1](ARCHIVES["0.15.7"].read("tensorclass.pt"))
    with torch.serialization.safe_globals([pypi_things.Outer, pypi_things.Step]):
        thing = FORMS["safe"][1](ARCHIVES["0.15.7"].read("tensorclass.pt"))
    assert seen(thing) == EXPECTED["0.15.7", "tensorclass.pt"]


def test_the_safe_mode_needs_no_other_import():
    program = (
        "import io, sys, zipfile, torch, tensordict\n"
        "samples = zipfile.ZipFile(sys.argv[1])\n"
        "for name in [n for n in samples.namelist() if n not in sys.argv[2:]]:\n"
        "    name.endswith('.safe') and torch.load(io.BytesIO(samples.read(name)))\n"
    )
    subprocess.run(
        [sys.executable, "-c", program, ARCHIVES["0.15.7"].filename, *REFUSED_BY_TORCH], check=True
    )


@pytest.mark.parametrize("group", ["/", "/inner"])
def test_a_handle_of_a_file_opens_without_emptying_it(tmp_path, group):
    pypi_things.plain().to_h5(tmp_path / "a.h5").close()
    state = {"filename": str(tmp_path / "a.h5"), "mode": "w", "group_name": group}
    state |= {"_batch_size": torch.Size([3]), "_device": None}
    empty = b"ctensordict.persistent\nPersistentTensorDict\n)\x81"
    backend = pickle.loads(b"ctensordict.persistent\n_H5Backend\n)\x81}b.")
    handle = pickle.loads(empty + pickle.dumps({**state, "_backend": backend}, 2)[2:-1] + b"b.")
    assert handle.batch_size == (3,) and handle["a" if group == "/" else "b"].sum() in (3, 6)


def test_inconsistent_files_are_refused():
    make = pickle.loads(b"ctensordict._reductions\n_make_td\n.")
    with pytest.raises(RuntimeError, match="batch dimension mismatch"):
        saved(Call(make, None, {"_tensordict": {"x": torch.ones(2)}, "_batch_size": (3,)}))
    rebuild = pickle.loads(b"ctensordict._reductions\n_rebuild_tensordict_files_consolidated\n.")
    record = {"cls": "TensorDict", "cls_metadata": {"batch_size": []}, "non_tensors": {}}
    record["leaves"] = {"x": ("torch.int64", [9], 0, 72, 0)}
    with pytest.raises((RuntimeError, ValueError)):
        saved(Call(rebuild, record, torch.zeros(8, dtype=torch.uint8)))
    with pytest.raises(ValueError, match="holds no values"):
        NonTensorData("a").__setstate__({"_cells_": None})


class Counting(TensorDict):
    def __getstate__(self):
        return {"count": 1}, super().__getstate__()[1]


def test_a_class_with_its_own_state_still_gets_it():
    result = pickle.loads(pickle.dumps(Counting(x=1)))
    assert (result.count, result["x"]) == (1, 1)

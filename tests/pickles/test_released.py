"""What earlier releases pickled still loads, and what is pickled now will."""

import importlib
import inspect
import io
import json
import os
import pickle
import pickletools
import pkgutil
import re
import subprocess
import sys
import typing
import zipfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from torch.utils import _pytree

import tensordict
from tensordict import _pickle
from tensordict._io.memmap.folder import token_of
from tests.backends.servers import Server
from tests.pickles import things, write_samples
from tests.pickles.reading import facts, names_in

pytestmark = pytest.mark.filterwarnings("ignore:CUDA is not available")

ARCHIVE = Path(__file__).parent / "samples" / "9c55f39.zip"
RELEASED = zipfile.ZipFile(ARCHIVE)
IN_MEMORY = {**things.CONTAINERS, **things.MODULES, **things.OTHERS}


@pytest.fixture(scope="module")
def address():
    with Server() as server:
        yield server.address


def expected(name):
    """A pickle leaves behind what ties a container to memory, such as the lock of `consolidate`."""
    return facts(pickle.loads(pickle.dumps(IN_MEMORY[name]())))


@pytest.mark.parametrize("name", IN_MEMORY)
def test_released_pickles_load(name):
    wanted = expected(name)
    assert facts(pickle.loads(RELEASED.read(f"{name}.pickle"))) == wanted
    file = io.BytesIO(RELEASED.read(f"{name}.pt"))
    assert facts(torch.load(file, weights_only=name in things.CONTAINERS)) == wanted


@pytest.mark.parametrize("name", [name for name in IN_MEMORY if "consolidated" not in name])
def test_a_round_trip_changes_nothing(name):
    assert expected(name) == facts(IN_MEMORY[name]())


def moved(data, folder, socket):
    """A pickle with the paths, inodes and save of this run in place of those that it holds."""
    places = json.loads(RELEASED.read("places.json"))

    def now(value):
        if isinstance(value, str):
            if re.fullmatch("[0-9a-f]{16}", value):  # It tells one save of a folder from another.
                return token_of(json.loads(Path(folder, "mapped", "meta.json").read_text()))
            return value.replace(places["folder"], folder).replace(places["socket"], socket)
        path = places["inodes"].get(str(value))
        return value if path is None else os.stat(now(path)).st_ino

    codes = list(pickletools.genops(data))
    ends = [position for _, _, position in codes[1:]] + [len(data)]
    result = b""
    for (code, argument, start), end in zip(codes, ends, strict=True):
        if isinstance(argument, (str, int)) and code.name != "FRAME" and now(argument) != argument:
            result += pickletools.optimize(pickle.dumps(now(argument), 2))[2:-1]
        elif code.name != "FRAME":  # Frames are optional, and their lengths have changed.
            result += data[start:end]
    return result


@pytest.mark.parametrize("name", things.handles("", {}))
def test_released_handles_open(name, tmp_path, address):
    stored = things.handles(tmp_path, address)[name]()
    data = moved(RELEASED.read(f"{name}.handle"), str(tmp_path), address["unix_socket_path"])
    assert facts(pickle.loads(data)) == facts(stored)


@pytest.mark.parametrize("name", things.TREES)
def test_released_pytree_specs_load(name):
    tree = things.TREES[name]()
    spec = _pytree.treespec_loads(RELEASED.read(f"{name}.spec").decode())
    leaves, current = _pytree.tree_flatten(tree)
    assert spec.type is type(tree)
    assert facts(spec.unflatten(leaves)) == facts(current.unflatten(leaves))


def test_a_pickle_is_the_first_to_import_the_library():
    program = (
        "import io, pickle, sys, zipfile, torch\n"
        "samples = zipfile.ZipFile(sys.argv[1])\n"
        "print(*pickle.loads(samples.read('plain.pickle'))['name'])\n"
        "for name in ('special', 'consolidated', 'shared', 'params'):\n"
        "    print(len(torch.load(io.BytesIO(samples.read(f'{name}.pt'))).keys()))\n"
        "from tensordict._pickle import RedisAddress, hdf5_driver, stored_container, zarr_driver\n"
    )
    output = subprocess.check_output([sys.executable, "-c", program, ARCHIVE], text=True)
    assert output.split("\n") == ["a b c", "3", "4", "4", "2", ""]


@pytest.mark.parametrize("module", _pickle.FORMER_HOMES)
def test_every_former_name_resolves(module):
    imported = importlib.import_module(f"tensordict.{module}")
    names = [item.split("=")[0] for item in _pickle.FORMER_HOMES[module].split()]
    assert [name for name in names if not hasattr(imported, name)] == []


def test_other_names_do_not_resolve():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tensordict._algo.nothing")
    assert not hasattr(importlib.import_module("tensordict._algo.restore"), "TensorDict")
    with pytest.raises(AttributeError, match="from_the_future"):
        pickle.loads(b"ctensordict._pickle\nfrom_the_future\n.")


def is_movable(path):
    return "._" in path and not path.startswith("tensordict._pickle")


def test_new_pickles_name_no_private_module(tmp_path, address):
    """To mend a failure, export the name or decorate it with `pickled_as`."""
    samples = write_samples.written(tmp_path, address)
    for name in ("shared", "unnamed_memmap"):
        samples[f"{name}.sent"] = bytes(ForkingPickler.dumps(things.CONTAINERS[name]()))
    found = {}
    for name, data in samples.items():
        named = data.decode().split('"') if name.endswith(".spec") else names_in(data)
        found.update({path: name for path in named if is_movable(path)})
    assert found == {}


def test_errors_pickle_under_public_names():
    """Those of the dry run never leave it."""
    errors = set()
    for module in pkgutil.walk_packages(tensordict.__path__, "tensordict."):
        if not module.name.endswith("__main__") and "._dry_run" not in module.name:
            members = vars(importlib.import_module(module.name)).values()
            errors |= {c for c in members if inspect.isclass(c) and issubclass(c, Exception)}
    ours = [c for c in errors if c.__module__.startswith("tensordict") and c.__name__[0] != "_"]
    assert sorted(c.__name__ for c in ours if is_movable(c.__module__)) == []
    assert all(pickle.loads(pickle.dumps(cls)) is cls for cls in ours)


def test_exported_names_keep_their_annotations():
    assert pickle.dumps(tensordict.collate, 0).startswith(b"ctensordict\ncollate\n")
    assert typing.get_type_hints(tensordict.PackLayout)["dim"] is int
    assert typing.get_type_hints(tensordict.nn.ProbabilisticTensorDictModule)

"""Saved classes: finding them, doing without them, and bringing old data up to them."""

import json
import os
import sys

import pytest
import torch
from torch import Tensor

import tensordict
from tensordict import SchemaError, TensorClass, TensorDict, set_import_classes, upgrade
from tensordict.backend import storage_of
from tests.files.data import Reading, assert_same, contents, ramp, rich, small

FIELDS = "\n x: object\n label: str\n"


def imported():
    return [name for name in sys.modules if name.startswith("saved_")]


@pytest.fixture
def load_as(tmp_path, folder, monkeypatch):
    """Load data that names the class `Later` of a new module with this source."""
    package = tmp_path / f"saved_{os.urandom(4).hex()}"  # A class outlives its module.
    package.mkdir()
    (package / "base.py").write_text("from tensordict import TensorClass as T\nclass Base(T): ...")
    (package / "other.py").write_text("import tensordict\nclass Base(dict): ...")
    monkeypatch.syspath_prepend(tmp_path)
    Reading(x=ramp(2), label="a").memmap(folder)
    (folder / "meta.json").write_text(
        json.dumps({"_type": f"<class '{package.name}.later.Later'>"})
    )

    def load(source):
        (package / "later.py").write_text(source.replace("PACKAGE", package.name))
        return tensordict.load(folder)

    yield load
    for name in imported():
        del sys.modules[name]


@pytest.mark.parametrize(
    "start",
    [
        "import tensordict as td\nclass Later(td.TensorClass):",
        "from tensordict import tensorclass\n@tensorclass(frozen=True)\nclass Later:",
        "from tensordict import *\nif True:\n Base = TensorClass['nocast']\nclass Later(Base):",
        "from .base import Base\nclass Later(Base):",
        "import PACKAGE.base\nclass Middle(PACKAGE.base.Base): ...\nclass Later(Middle):",
    ],
)
def test_a_module_is_imported_if_its_source_makes_a_container(load_as, start):
    assert type(load_as(start + FIELDS)).__name__ == "Later"


@pytest.mark.parametrize(
    "source",
    [
        "import tensordict\nclass Later(Exception): ...",
        "from tensordict import TensorClass\nclass Real(TensorClass): ...\nclass Later(int): ...",
        "from tensordict import TensorDict as Later",
        "from .other import Base\nclass Later(Base): ...",
        "import tensordict\n@tensordict.set_list_to_stack(True)\nclass Later: ...",
        "A = B\nB = A.B\nclass Later(Later, A): ...  # tensordict",
    ],
)
def test_no_other_module_is_imported(load_as, source):
    with pytest.raises(RuntimeError, match="Could not find the class"):
        load_as(source)
    assert not imported()


def test_the_switch_imports_nothing(load_as, folder):
    with set_import_classes(False), pytest.raises(RuntimeError, match="raw=True"):
        load_as("from tensordict import TensorClass\nclass Later(TensorClass):" + FIELDS)
    assert tensordict.load(folder, raw=True)["label"] == "a" and not imported()


def test_raw_gives_plain_containers(saved):
    saved.save(rich())
    loaded = tensordict.load(saved.path, raw=True)
    assert type(loaded["reading"]) is type(loaded["state"]) is TensorDict
    assert type(tensordict.load(saved.path)["reading"]) is Reading
    assert_same(tensordict.load(saved.path, subpath="deep"), rich()["deep"])


class Old(TensorClass):
    obs: Tensor
    rew: Tensor
    cost: Tensor


class New(TensorClass, strict=True):
    __schema_version__ = 2
    obs: Tensor
    reward: Tensor
    cost: Tensor

    @classmethod
    def __migrate__(cls, old, version):
        old["cost"].neg_()
        return old.rename_key_("rew", "reward")


def old():
    return Old(obs=ramp(3), rew=ramp(3) + 1, cost=ramp(3) + 2, batch_size=[3])


def new():
    return New(obs=ramp(3), reward=ramp(3) + 1, cost=-ramp(3) - 2, batch_size=[3])


def assert_new(found):
    assert type(found) is New and (found == new()).all()


def test_loading_migrates_and_upgrading_rewrites(saved):
    saved.save(old())
    before = contents(saved.path.parent)
    assert_new(New.load(saved.path))
    assert contents(saved.path.parent) == before
    assert upgrade(saved.path, New) and not upgrade(saved.path, New)
    assert_new(saved.load())
    with pytest.raises(SchemaError, match=r"version 2.*version 1"):
        type("New", (TensorClass,), {"__annotations__": {"obs": Tensor}}).load(saved.path)


@pytest.mark.parametrize("backend", ["h5", "zarr"])
def test_upgrading_hdf5_and_zarr(tmp_path, backend):
    storage_of(getattr(old(), f"to_{backend}")(tmp_path / "data")).close()
    assert upgrade(tmp_path / "data", New) and not upgrade(tmp_path / "data", New)
    assert tensordict.load(tmp_path / "data", raw=True)["cost"].tolist() == [-2, -3, -4]


def test_upgrading_leaves_unchanged_tensors_where_they_are(folder):
    old().memmap(folder)
    before = {path.stem: path.stat().st_ino for path in folder.rglob("*.memmap")}
    upgrade(folder, New)
    after = {path.stem: path.stat().st_ino for path in folder.rglob("*.memmap")}
    assert (after["obs"], after["reward"]) == (before["obs"], before["rew"])
    assert after["cost"] != before["cost"] and "rew" not in after


@pytest.mark.parametrize(
    "write",
    [
        lambda path: New.load_memmap(path, mode="r+"),
        lambda path: New.load_memmap(path).__setitem__(0, new()[1]),
        lambda path: new().memmap_like(path),
        lambda path: tensordict.append_memmap(path, new()),
    ],
)
def test_old_data_cannot_be_written_to(folder, write):
    old().memmap(folder)
    before = contents(folder)
    with pytest.raises(SchemaError, match=r"upgrade\(path, New\)"):
        write(folder)
    assert contents(folder) == before
    upgrade(folder, New)
    write(folder)


@pytest.mark.parametrize("target", ["b", "b.tdz", "b.bin", "b.safetensors", "b.h5", "b.zarr"])
def test_converting(tmp_path, target):
    small(1).consolidate(tmp_path / "a")
    tensordict.convert_saved(tmp_path / "a", tmp_path / target)
    tensordict.convert_saved(tmp_path / target, tmp_path / "c", format="archive")
    assert tensordict.is_memmap_archive(tmp_path / "c")
    assert_same(tensordict.load(tmp_path / "c"), small(1))


def test_bad_arguments(saved, tmp_path):
    saved.save(small())
    with pytest.raises(ValueError, match="onto itself"):
        tensordict.convert_saved(saved.path, saved.path)
    with pytest.raises(ValueError, match="format must be"):
        tensordict.convert_saved(saved.path, tmp_path / "b", format="csv")
    with pytest.raises(TypeError, match="container class"):
        upgrade(saved.path, torch.Tensor)
    with pytest.raises(FileNotFoundError):
        upgrade(tmp_path / "no" / "where", New)
    assert not (tmp_path / "no").exists()

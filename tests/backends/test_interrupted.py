"""A change of a Zarr folder that is cut short, at any step, leaves each entry old or new."""

import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
import zarr

from tensordict import TensorDict
from tests.backends.conftest import in_child
from tests.containers import ids

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

OLD = TensorDict(x=ids(4), g={"y": ids(4)}, batch_size=[4])


@pytest.mark.parametrize(
    "change",
    [
        lambda td: td.set("episode", {"a": ids(4), "b": ids(4)}),
        lambda td: td.set("x", ids(4, 2)),
        lambda td: td.del_("g"),
    ],
    ids=["add", "replace", "remove"],
)
def test_a_kill_before_any_rename(tmp_path, monkeypatch, change):
    OLD.to_zarr(tmp_path / "live").close()
    states = []

    def copying(rename):
        def call(source, target):
            if ".tensordict-save" not in str(target) or ".tensordict-save" not in str(source):
                # What a kill would leave, but for the scratch space, which names a living writer.
                states.append(tmp_path / str(len(states)))
                skipped = shutil.ignore_patterns(".tensordict-save", "*.partial")
                shutil.copytree(tmp_path / "live", states[-1], ignore=skipped)
            return rename(source, target)

        return call

    live = TensorDict.from_zarr(tmp_path / "live", mode="r+")
    with monkeypatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(Path, name, copying(getattr(Path, name)))
        change(live)
    new = change(OLD.clone())
    assert len(states) >= 3
    for state in states:
        found = TensorDict.from_zarr(state).to_tensordict()
        assert any(found.to_dict().keys() == td.keys() and same(found, td) for td in (OLD, new))
        TensorDict.from_zarr(state, mode="r+")["later"] = ids(4)
        assert same(TensorDict.from_zarr(state).exclude("later"), found)
        assert set(zarr.open_group(state, mode="r")) == {*found.keys(), "later"}


def same(first, second):
    pairs = itertools.zip_longest(
        *[sorted(td.items(True, True), key=repr) for td in (first, second)]
    )
    return all(repr(a) == repr(b) for a, b in pairs)


def test_a_full_disk_changes_nothing(tmp_path):
    big = torch.ones(4, 100_000)
    data = OLD.clone().set("big", big)
    data.to_zarr(tmp_path).close()

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        opened = TensorDict.from_zarr(tmp_path, mode="r+")
        for change in (
            lambda: opened.set("new", {"small": ids(4), "large": big}),
            lambda: opened.set("x", big),
            lambda: opened.rename_key_("big", "moved"),
        ):
            with pytest.raises(OSError, match="too large"):
                change()
            assert (opened == data).all()

    in_child(write)
    assert (TensorDict.from_zarr(tmp_path) == data).all()
    assert set(os.listdir(tmp_path)) == {"zarr.json", "x", "g", "big"}

"""HDF5 and Zarr as people keep them: zipped, on a web server, with dates, bytes and links."""

import datetime
import functools
import http.server
import pickle
import shutil
import threading

import h5py
import numpy as np
import pytest
import zarr

from tensordict import TensorDict
from tensordict.backend import DamagedDataError
from tests.backends.conftest import in_child
from tests.containers import check, ids, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

ROWS = ids(4, 3)


@pytest.mark.parametrize("inside", [".", "data.zarr"], ids=["contents", "folder"])
def test_a_zipped_store_opens_by_its_path(tmp_path, inside):
    sample(ROWS).to_zarr(tmp_path / "data.zarr").close()
    root = tmp_path / "data.zarr" if inside == "." else tmp_path
    path = shutil.make_archive(tmp_path / "data.zarr", "zip", root, inside)
    opened = TensorDict.from_zarr(path)
    check(opened, ROWS)
    check(pickle.loads(pickle.dumps(opened))[[2]], ROWS[[2]])
    in_child(lambda: check(opened, ROWS))
    with pytest.raises(PermissionError, match="zipped"):
        TensorDict.from_zarr(path, mode="r+")


def test_a_file_that_is_no_zip(tmp_path):
    (tmp_path / "a.zarr.zip").write_text("PK")
    with pytest.raises(DamagedDataError, match=r"a.zarr.zip.*whole zip"):
        TensorDict.from_zarr(tmp_path / "a.zarr.zip")


@pytest.fixture
def site(tmp_path):
    """The URL of `tmp_path`, on a server that lists no folder."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(403)

        def log_message(self, *_):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
def test_a_web_server_without_listings(tmp_path, site):
    sample(ROWS).to_zarr(tmp_path / "ours").close()
    check(TensorDict.from_zarr(f"{site}/ours"), ROWS)
    zarr.create_group(tmp_path / "theirs", zarr_format=2).create_array("g/x", data=np.ones(3))
    with pytest.raises(DamagedDataError, match=r"no listing.*consolidate_metadata"):
        TensorDict.from_zarr(f"{site}/theirs")
    zarr.consolidate_metadata(tmp_path / "theirs")
    assert TensorDict.from_zarr(f"{site}/theirs")["g", "x"].sum() == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [2, 3])
def test_dates_and_durations_read_alike_in_every_unit(tmp_path, version):
    group = zarr.create_group(tmp_path, zarr_format=version)
    for unit in ("s", "us", "ns"):
        group.create_array(f"at_{unit}", data=np.array(["2024-01-01T01", "NaT"], f"M8[{unit}]"))
        group.create_array(f"for_{unit}", data=np.array([1, 2], "m8[s]").astype(f"m8[{unit}]"))
    fine, far = np.array([1, 1001], "M8[ns]"), np.array(["12000-01-01", "2024-01-01"], "M8[D]")
    group.create_array("fine", data=fine), group.create_array("far", data=far)
    opened = TensorDict.from_zarr(tmp_path)
    for unit in ("s", "us", "ns"):
        assert opened[f"at_{unit}"] == [datetime.datetime(2024, 1, 1, 1), None]
        assert opened[1][f"for_{unit}"] == datetime.timedelta(seconds=2)
    assert repr(list(opened["fine"])) == repr(list(fine))
    assert repr(list(opened["far"])) == repr([far[0], datetime.date(2024, 1, 1)])


def test_a_binary_column_has_one_type(tmp_path):
    blobs = [b"\x01\x02\x03", b"\xff\xd8\x01"]
    with h5py.File(tmp_path / "a", "w") as file:
        file["opaque"], file["fixed"] = np.array(blobs, "V3"), np.array(blobs)
        file["varying"] = np.array(blobs, h5py.vlen_dtype(bytes))
        file["words"], file["late"] = np.array([b"a", "é".encode()]), np.array([b"a"] * 99 + blobs)
    opened = TensorDict.from_h5(tmp_path / "a", batch_size=[2])
    for key in ("opaque", "fixed", "varying"):
        assert opened[0][key] == blobs[0] and opened[key] == blobs
    assert opened["words"] == ["a", "é"]
    with pytest.warns(UserWarning, match=r"'late'.*not UTF-8"):
        assert opened["late"][-1] == blobs[1]


def test_groups_with_several_names(tmp_path):
    with h5py.File(tmp_path / "a", "w") as file:
        file["first/inner/x"] = ids(2).numpy()
        file["second"] = file["first"]
    opened = TensorDict.from_h5(tmp_path / "a", mode="r+")
    opened["second", "inner", "y"] = ids(2)
    opened["first"].add_(1)
    assert (
        opened["second", "inner", "x"].tolist() == opened["first", "inner", "y"].tolist() == [1, 2]
    )


def test_shared_groups_that_make_billions_of_paths_are_refused(tmp_path):
    with h5py.File(tmp_path / "a", "w") as file:
        below = file.create_group("n0")
        for level in range(1, 30):
            group = file.create_group(f"n{level}")
            group["left"] = group["right"] = below
            below = group
    with pytest.raises(DamagedDataError, match="repeat at most 100000 entries"):
        TensorDict.from_h5(tmp_path / "a")

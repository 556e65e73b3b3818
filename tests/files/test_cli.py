import fractions
import runpy
import sys

import pytest
import torch

import tensordict
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack
from tensordict._cli.main import main
from tests.files.data import ramp, rich, small

ODD = ["a b", "class", "shape", "mean", "_x", "1", "", "Tensor", "str", "ﬁ", "a_b", "\x1b[2J"]
ODD += ['x: int\nraise SystemExit("ran")\n#', '"""', "Inner"]


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        captured = capsys.readouterr()
        return captured.err if status else captured.out

    return call


def classes_of(source, tmp_path):
    (tmp_path / "generated.py").write_text(source)
    return runpy.run_path(str(tmp_path / "generated.py"))


def test_inspect(run, saved):
    saved.save(rich(), checksums=True)
    lines = run("inspect", saved.path, "--verify").splitlines()
    assert (
        "TensorDict, batch size [2], names ['t']" in lines[0] and "so do the checksums" in lines[-1]
    )
    expected = ["  x: float32 [2, 3], 24.00 B", "    z: int64 [2, 3], 48.00 B", "  text: str"]
    assert {*expected, "  each: str | tuple for each of [2]"} <= set(lines)


def test_only_verify_reads_the_data(run, saved):
    saved.save(
        TensorDict(a=torch.rand(1000, generator=torch.Generator().manual_seed(0))), checksums=True
    )
    path = saved.files()[0]
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "float32 [1000]" in run("inspect", saved.path)
    assert str(path) in run("inspect", "--verify", saved.path, status=1)


def test_inspect_loads_no_pickle_and_quotes_keys(run, folder):
    td = TensorDict({"\x1b[2J": NonTensorData(fractions.Fraction(1))})
    lazy_stack([td] * 6).memmap(folder)
    output = run("inspect", folder, "--verify")
    assert (
        "'\\x1b[2J': pickle" in output and "2 more members" in output and "no checksums" in output
    )


def test_errors(run, tmp_path, monkeypatch):
    assert "missing" in run("inspect", tmp_path / "missing", status=1)
    assert "is damaged" in run("schema", __file__, status=1)
    NonTensorStack("a", "b").memmap(tmp_path / "values")
    assert "needs no class" in run("schema", tmp_path / "values", status=1)
    monkeypatch.setattr(sys, "argv", ["tensordict", "inspect", str(tmp_path / "values")])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("tensordict", run_name="__main__")


@pytest.mark.parametrize("backend", ["h5", "zarr"])
def test_hdf5_and_zarr(run, tmp_path, backend):
    pytest.importorskip("h5py" if backend == "h5" else "zarr")
    td, path = small().set("one", "text"), tmp_path / "data"
    getattr(td, f"to_{backend}")(path).close()
    output = run("inspect", path, "--verify")
    assert "a: float32 [3, 2]" in output and "words: str for each of [3]" in output
    store = getattr(TensorDict, f"from_{backend}")(path)
    assert classes_of(run("schema", path), tmp_path)["Data"].from_tensordict(store)[1].inner.b == 0
    store.memmap(tmp_path / "copy")
    store.close()
    assert (tensordict.load(tmp_path / "copy") == td).all()
    with pytest.raises(ValueError, match="inspect"):
        tensordict.verify_saved(path)


def test_convert(run, folder, tmp_path):
    small(1).memmap(folder)
    run("convert", folder, tmp_path / "copy", "--format", "safetensors")
    assert run("inspect", tmp_path / "copy").startswith("safetensors: TensorDict, batch size [3]")


def test_schema(run, folder):
    small().set("one", "text").memmap(folder)
    assert run("schema", folder, "--name", "Step").endswith(
        'class Inner(TensorClass):\n    b: Int64[Tensor, "*batch"]\n\n\n'
        'class Step(TensorClass):\n    a: Float32[Tensor, "*batch 2"]\n    inner: Inner\n'
        "    words: PerRow[str]\n    one: str\n"
    )


def test_schema_wraps_the_data(run, saved, tmp_path):
    saved.save(rich().set("some", lazy_stack([TensorDict(a=1, b=2), TensorDict(a=1)])))
    data = classes_of(run("schema", saved.path), tmp_path)["Data"].from_tensordict(saved.load())
    assert torch.equal(data.deep.z, ramp(2, 3, dtype=torch.int64)) and data.text == "héllo"


def test_odd_keys_never_become_code(run, folder, tmp_path):
    entries = {key: torch.tensor(at) for at, key in enumerate(ODD)}
    TensorDict({**entries, "inner": entries, "def": {}}).memmap(folder)
    data = classes_of(run("schema", folder), tmp_path)["Data"].from_tensordict(
        tensordict.load(folder)
    )
    assert (data.a_b_2, data.class_2, data.inner.shape_2, data.a_b) == (0, 1, 2, 10)
    assert sorted(data.inner.values()) == list(range(len(ODD)))

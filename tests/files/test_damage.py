"""Loading damaged or hostile data raises an error that names the file, and changes nothing."""

import copy
import json
import os
import random
import shutil
import struct
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import tensordict
from tensordict import DamagedDataError, TensorDict, lazy_stack
from tests.files.data import (
    Reading,
    assert_same,
    contents,
    editing,
    facts,
    ramp,
    rich,
    small,
)

SAMPLES = Path(__file__).parent / "samples"
REFUSED = (DamagedDataError, FileNotFoundError)
JUNK = [None, -1, 1 << 70, 1 << 40, 1.5, True, "", "../x", "torch.int8", [], [1 << 40, 1 << 40]]
JUNK += [[-1], ["x"], {}, {"type": "x"}, [[[]]], 7, [2], "<class 'os.system'>"]
pytestmark = pytest.mark.filterwarnings("ignore:Could not find the class")


def mutated(fields, rng):
    """JSON with one value removed or replaced."""
    fields = parent = copy.deepcopy(fields)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (isinstance(parent[key], (dict, list)) and parent[key] and rng.random() < 0.75):
            break
        parent = parent[key]
    if rng.random() < 0.25:
        del parent[key]
    else:
        parent[key] = rng.choice(JUNK)
    return fields


def loads_or_names_the_file(load, path):
    """Whatever loads must be usable. Any error must be a deliberate one."""
    try:
        facts(load(path))
    except (*REFUSED, RuntimeError, tensordict._core.errors.UnknownFieldError) as error:
        assert path.name in str(error) or "Reading" in str(error)


def test_each_missing_or_resized_file(saved):
    saved.save(rich())
    for path in saved.files():
        content = path.read_bytes()
        for changed in (
            None,
            b"",
            content[:-1],
            content[: len(content) // 2],
            b"!" + content[1:] + b"!" * 8,
        ):
            if saved.suffix.endswith(".tdz") and changed and len(changed) > len(content):
                changed = b"!" + content[1:]
            path.unlink() if changed is None else path.write_bytes(changed)
            with pytest.raises(REFUSED) as caught:
                saved.load()
            assert str(path) in str(caught.value)
            assert (path.read_bytes() if path.exists() else None) == changed
        path.write_bytes(content)


def test_flipped_bytes_are_found_or_harmless(saved):
    saved.save(rich(), checksums=True)
    rng, expected = random.Random(1), facts(rich())
    files = [path for path in saved.files() if path.name != "meta.json"]
    for _ in range(60):
        path = rng.choice(files)
        content = path.read_bytes()
        # The header of a safetensors file has no checksum.
        first = 8 + int.from_bytes(content[:8], "little") if saved.suffix == ".safetensors" else 0
        at = rng.randrange(first, len(content))
        path.write_bytes(
            content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :]
        )
        try:
            tensordict.verify_saved(saved.path)
        except DamagedDataError as error:
            assert saved.path.name in str(error)
        else:
            assert facts(saved.load()) == expected
        path.write_bytes(content)


def test_a_changed_string_fails_its_checksum(folder):
    small().memmap(folder, checksums=True)
    with editing(folder / "words/meta.json") as fields:
        fields["data"][0] = "changed"
    with pytest.raises(DamagedDataError, match=r"words/meta\.json.*checksum"):
        tensordict.verify_saved(folder)


def test_mutated_manifests(folder):
    rich().memmap(folder)
    rng, paths = random.Random(2), sorted(folder.rglob("meta.json"))
    for _ in range(400):
        path = rng.choice([*paths, *[folder / "meta.json"] * 8])
        content = path.read_bytes()
        path.write_text(json.dumps(mutated(json.loads(content), rng)))
        loads_or_names_the_file(TensorDict.load_memmap, folder)
        path.write_bytes(content)


def test_mutated_footers(tmp_path):
    content, rng, path = (
        (SAMPLES / "pypi.bin").read_bytes(),
        random.Random(3),
        tmp_path / "data.bin",
    )
    start = len(content) - 8 - int.from_bytes(content[-8:], "little")
    for _ in range(400):
        text = json.dumps(mutated(json.loads(content[start:-8]), rng)).encode()
        path.write_bytes(content[:start] + text + struct.pack("<Q", len(text)))
        loads_or_names_the_file(TensorDict.from_consolidated, path)


@pytest.mark.parametrize(("name", "field"), [("rich", "tensordict_typed"), ("pypi", "tensordict")])
def test_mutated_safetensors_metadata(tmp_path, name, field):
    content, rng = (SAMPLES / f"{name}.safetensors").read_bytes(), random.Random(4)
    end = 8 + int.from_bytes(content[:8], "little")
    for _ in range(250):
        header = json.loads(content[8:end])
        header["__metadata__"][field] = json.dumps(
            mutated(json.loads(header["__metadata__"][field]), rng)
        )
        text = json.dumps(header).encode()
        (tmp_path / "data.st").write_bytes(struct.pack("<Q", len(text)) + text + content[end:])
        loads_or_names_the_file(tensordict.from_safetensors, tmp_path / "data.st")


@pytest.mark.parametrize("member", [0, 2])
def test_a_lost_member_of_a_stack(folder, member):
    lazy_stack([small(n) for n in range(3)]).memmap(folder)
    shutil.rmtree(folder / str(member))
    with pytest.raises(FileNotFoundError, match=f"{member}/meta.json"):
        TensorDict.load_memmap(folder)


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("meta.json", lambda fields: fields.pop("a")),
        ("meta.json", lambda fields: fields.update(shape=[4])),
        ("meta.json", lambda fields: fields.update(_format_version=2)),
        ("meta.json", lambda fields: fields["a"].update(dtype="torch.float16")),
        ("meta.json", lambda fields: fields["a"].update(shape=[3, 1 << 40])),
        ("meta.json", lambda fields: fields["a"].update(shape=[3, 0])),
        ("inner/meta.json", lambda fields: fields.update(shape=[])),
        ("words/meta.json", lambda fields: fields["data"].pop()),
    ],
)
def test_inconsistent_manifest(folder, name, edit):
    small().memmap(folder)
    with editing(folder / name) as fields:
        edit(fields)
    before = contents(folder)
    with pytest.raises(DamagedDataError, match=str(folder)):
        TensorDict.load_memmap(folder)
    assert contents(folder) == before
    small(1).memmap(folder)
    assert_same(TensorDict.load_memmap(folder), small(1))


@pytest.mark.parametrize("robust_key", [True, False])
@pytest.mark.parametrize("key", ["../secret", "SECRET", ".."])
def test_no_key_leaves_the_folder(tmp_path, folder, key, robust_key):
    TensorDict(secret=ramp(2)).memmap(tmp_path)
    TensorDict(a=ramp(2)).memmap(folder)
    with editing(folder / "meta.json") as fields:
        del fields["_typed"]
        record = {"type": "TensorDict"} if key == ".." else fields["a"]
        fields[key.replace("SECRET", str(tmp_path / "secret"))] = record
    with pytest.raises(REFUSED):
        TensorDict.load_memmap(folder, robust_key=robust_key)
    TensorDict(b=ramp(2)).memmap(folder)
    assert (tmp_path / "secret.memmap").exists() and (tmp_path / "meta.json").exists()


@pytest.mark.parametrize("name", ["a.memmap", "inner", "inner/meta.json"])
def test_links_are_not_followed(tmp_path, folder, name):
    small().memmap(folder)
    (folder / name).rename(tmp_path / "outside")
    (folder / name).symlink_to(tmp_path / "outside")
    with pytest.raises(DamagedDataError, match="symbolic link"):
        TensorDict.load_memmap(folder)


def test_the_remains_of_a_save_cannot_lead_elsewhere(tmp_path, folder):
    small().memmap(tmp_path / "outside")
    (folder / ".tensordict-save").mkdir(parents=True)
    (folder / ".tensordict-save/ready").symlink_to(tmp_path / "outside")
    for use in (TensorDict.load_memmap, small().memmap):
        with pytest.raises(DamagedDataError, match="symbolic link"):
            use(folder)


def test_a_pipe_does_not_hang_the_reader(folder):
    small().memmap(folder)
    (folder / "a.memmap").unlink()
    os.mkfifo(folder / "a.memmap")
    with pytest.raises(DamagedDataError, match="regular file"):
        TensorDict.load_memmap(folder, mode="r")


@pytest.mark.parametrize("old", [["../kept"], ["link/kept"], {"a": 1}])
def test_the_remains_of_a_save_cannot_remove_files_elsewhere(tmp_path, folder, old):
    small().memmap(folder)
    (tmp_path / "kept").touch()
    (folder / "link").symlink_to(tmp_path)
    (folder / ".tensordict-save/ready").mkdir(parents=True)
    (folder / ".tensordict-save/old.json").write_text(json.dumps(old))
    with pytest.raises(DamagedDataError):
        small().memmap(folder)
    assert (tmp_path / "kept").exists()


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    "name", ["../escaped", "/escaped", "a\\..\\b", "a.memmap", ".tensordict-save/x"]
)
def test_no_member_leaves_the_folder(tmp_path, name):
    small().save(tmp_path / "a.tdz")
    with zipfile.ZipFile(tmp_path / "a.tdz", "a") as archive:
        archive.writestr(name, b"x")
    with pytest.raises(DamagedDataError):
        tensordict.unpack_memmap(tmp_path / "a.tdz", tmp_path / "out")
    assert os.listdir(tmp_path) == ["a.tdz"]


def test_nesting_beyond_the_limit(tmp_path):
    fields = {
        "k": {"type": "TensorDict"},
        "shape": [],
        "device": "cpu",
        "_type": "<class 'tensordict._td.TensorDict'>",
    }
    with zipfile.ZipFile(tmp_path / "a.tdz", "w") as archive:
        for depth in range(150):
            archive.writestr("k/" * depth + "meta.json", json.dumps(fields))
    with pytest.raises(DamagedDataError, match="100 levels"):
        tensordict.load(tmp_path / "a.tdz")
    (tmp_path / "meta.json").write_text("[" * 100_000)
    with pytest.raises(DamagedDataError, match="JSON"):
        tensordict.load(tmp_path)


def test_inflating_beyond_the_limits(tmp_path, monkeypatch):
    path = tmp_path / "a.tdz"
    TensorDict(a=torch.zeros(10_000)).save(path, compression="deflate")
    with monkeypatch.context() as patch:
        patch.setattr("tensordict._io.storages.memory_size", lambda: 1000)
        with pytest.raises(DamagedDataError, match="memory"):
            tensordict.load(path)
        assert tensordict.load(path, "meta")["a"].shape == (10_000,)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, 1 << 31)
    path.write_bytes(content)
    with pytest.raises(DamagedDataError, match="no room"):
        tensordict.load(path)


@pytest.mark.parametrize(
    "name",
    ["os.system", "builtins.dict", "planted.Anything", "a b.C", "tensordict.nn.TensorDictParams"],
)
def test_a_class_name_resolves_only_to_a_container(tmp_path, folder, monkeypatch, name):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')\nclass Anything: ...")
    monkeypatch.syspath_prepend(tmp_path)
    Reading(x=ramp(2), label="a").memmap(folder)
    (folder / "meta.json").write_text(json.dumps({"_type": f"<class '{name}'>"}))
    with pytest.raises(RuntimeError, match="Could not find the class"):
        TensorDict.load_memmap(folder)


def test_a_module_that_defines_the_class_is_imported(tmp_path, folder, monkeypatch):
    (tmp_path / "package").mkdir()
    source = (
        "from tensordict import TensorClass\nclass Later(TensorClass):\n x: object\n label: str"
    )
    (tmp_path / "package/later.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    Reading(x=ramp(2), label="a").memmap(folder)
    (folder / "meta.json").write_text(json.dumps({"_type": "<class 'package.later.Later'>"}))
    assert type(TensorDict.load_memmap(folder)) is sys.modules.pop("package.later").Later
    del sys.modules["package"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("numbers", [[-1, 1], [0, 9]])
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_sizes_that_do_not_fit(folder, layout, numbers):
    TensorDict(a=torch.nested.nested_tensor([ramp(1), ramp(2)], layout=layout)).memmap(folder)
    with open(next(folder.glob("a.*.memmap")), "r+b") as file:
        file.write(struct.pack("<2q", *numbers))
    with pytest.raises(REFUSED, match=str(folder)):
        TensorDict.load_memmap(folder)


def test_a_pickle_that_is_cut_short(folder):
    TensorDict(a={1, 2}).memmap(folder)
    os.truncate(folder / "a/other.pickle", 9)
    with pytest.raises(DamagedDataError, match=r"other\.pickle"):
        TensorDict.load_memmap(folder, allow_pickle=True)

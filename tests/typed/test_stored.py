"""Typed classes around data that is saved, mapped by vmap or sent to another process."""

import dataclasses
import sys
import types
from typing import NamedTuple

import pytest
import torch
from jaxtyping import Float
from torch import Tensor

from tensordict import (
    PerRow,
    PersistentTensorDict,
    TensorClass,
    TensorDict,
    lazy_stack,
    validate,
)


class Inner(TensorClass, strict=True):
    y: Float[Tensor, "*batch"]


class Track(TensorClass, strict=True):
    x: Float[Tensor, "*batch 3"]
    inner: Inner
    label: PerRow[str]
    site: str
    count: int


def plain(**changes):
    entries = {
        "x": torch.zeros(2, 3),
        "inner": {"y": torch.zeros(2)},
        "label": ["a", "b"],
        "site": "north",
    }
    return TensorDict({**entries, **changes}, batch_size=[2]).set_non_tensor("count", 4)


@pytest.fixture(params=["memmap", "h5"])
def reopen(request, tmp_path):
    def reopen(td):
        if request.param == "memmap":
            td.memmap(tmp_path)
            return Track.load_memmap(tmp_path)
        return Track.from_tensordict(td.to_h5(tmp_path / "track.h5"))

    return reopen


def test_a_strict_class_reads_from_storage_as_it_is_annotated(reopen):
    track = validate(reopen(plain()))
    assert (track.site, track.count, track.label.tolist()) == ("north", 4, ["a", "b"])
    assert type(track.inner) is type(track[0].inner) is Inner and track[1].label.item() == "b"


@pytest.mark.parametrize(
    "changes", [{"x": torch.zeros(2, 4)}, {"x": "text"}, {"inner": {"y": torch.zeros(2, 1)}}]
)
def test_loading_is_checked(reopen, changes):
    with pytest.raises(TypeError, match=r"Track\.x|Inner\.y"):
        reopen(plain(**changes))


def test_stored_data_is_checked_without_being_read(tmp_path, monkeypatch):
    stored = plain().to_h5(tmp_path / "track.h5")
    monkeypatch.setattr(PersistentTensorDict, "_read_", lambda *args: pytest.fail("read"))
    assert validate(Track.from_tensordict(stored)).batch_size == (2,)


def test_a_wrapped_file_can_be_closed(tmp_path):
    track = Track.from_tensordict(plain().to_h5(tmp_path / "track.h5"))
    track.close()
    with pytest.raises(KeyError, match="was closed"):
        _ = track.x
    assert plain().to_h5(tmp_path / "track.h5").batch_size == (2,)
    assert not hasattr(Track.from_tensordict(plain()), "close")


def test_a_lazy_stack_is_checked_with_its_strings():
    validate(Track.from_tensordict(lazy_stack(plain().unbind(0))))
    with pytest.raises(TypeError, match="PerRow"):
        Track.from_tensordict(lazy_stack(plain(site=["north", "south"]).unbind(0)))


def test_per_row_values_pass_through_vmap():
    def double(track):
        return Track(track.x * 2, track.inner, track.label, track.site, track.count)

    result = torch.vmap(double)(Track.from_tensordict(plain()))
    assert (result.label.tolist(), result.site) == (["a", "b"], "north")


def test_records_are_converted_only_where_a_container_is_asked_for():
    class Point(NamedTuple):
        y: Tensor

    @dataclasses.dataclass
    class Settings:
        rate: float

    class Run(TensorClass, strict=True):
        inner: Inner
        settings: Settings
        count: int

    run = Run.from_any({"inner": Point(torch.zeros(())), "settings": Settings(0.1), "count": 2})
    assert (type(run.inner), run.settings, type(run.count)) == (Inner, Settings(0.1), int)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are lazy from Python 3.14 on.")
def test_lazy_annotations(monkeypatch):
    module = types.ModuleType("lazily_annotated")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    source = """
from typing import NotRequired
from tensordict import TensorClass, TypedTensorDict, tensorclass

class Tree(TensorClass, strict=True):
    leaf: Leaf
    parent: Tree | None = None

@tensorclass(strict=True)
class Twig:
    next: Twig | Leaf | None

class State(TypedTensorDict):
    leaf: NotRequired[Leaf]

class Leaf(TensorClass, nocast=True):
    n: int
"""
    exec(compile(source, "<lazy>", "exec", dont_inherit=True), vars(module))
    leaf = module.Leaf(1)
    assert module.Tree(leaf, module.Tree(leaf)).parent.leaf.n == module.Twig(leaf).next.n == 1
    assert module.State.__optional_keys__ == {"leaf"}
    for cls in (module.Tree, module.Twig):
        with pytest.raises(TypeError, match="annotated"):
            cls(3)


def test_a_field_of_stored_rows_refuses_a_fraction(tmp_path):
    class Counts(TensorClass, strict=True):
        n: Tensor

    counts = Counts(torch.zeros(2, dtype=torch.int64), batch_size=[2]).to_h5(tmp_path / "n.h5")
    with pytest.raises(TypeError, match=r"cannot take 0\.5"):
        counts[0].n = torch.tensor(0.5)
    counts[0].n = torch.tensor(2.0)
    assert counts.n.tolist() == [2, 0]

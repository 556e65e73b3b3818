"""The table has a row for every public call, and each row shares what its heading says."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import tensordict
from tensordict import LazyStackedTensorDict, TensorClass, TensorCollection
from tensordict._api.collection import TORCH_FUNCTIONS
from tests.calls.declared import DECLARED
from tests.calls.differences import differences
from tests.calls.facts import observe
from tests.calls.table import CALLS, ROWS, SCENES, Scene

NO_ROW = {
    "needs a GPU": "cuda pin_memory pin_memory_ record_stream",
    "needs a Redis server, which benchmarks/backends.py starts": "to_store",
}
# The special method of an operator is named as its node is, but for these.
SPELLINGS = dict(Mult="mul", Div="truediv", USub="neg", UAdd="pos", NotEq="ne", LtE="le", GtE="ge")
OPERATORS = {
    node: SPELLINGS.get(node.__name__, node.__name__.removeprefix("Bit").lower())
    for kind in (ast.operator, ast.unaryop, ast.cmpop)
    for node in kind.__subclasses__()
}
TIMED = [call for call in ROWS if "untimed" not in call.marks]


def names_in(call):
    """`torch.f` and `tensordict.f` for the functions of a row, and `f` for its methods."""
    for node in ast.walk(call.tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner in ("torch", "torch.autograd", "F"):
                yield f"torch.{node.attr}"
            else:
                yield f"tensordict.{node.attr}" if owner == "tensordict" else node.attr
        elif isinstance(node, ast.BinOp):
            side = "r" if isinstance(node.left, ast.Constant) else ""
            yield f"__{side}{OPERATORS[type(node.op)]}__"
        elif isinstance(node, (ast.AugAssign, ast.UnaryOp)):
            yield f"__{'i' if isinstance(node, ast.AugAssign) else ''}{OPERATORS[type(node.op)]}__"
        elif isinstance(node, ast.Compare):
            yield f"__{OPERATORS[type(node.ops[0])]}__"


def is_deprecated(thing):
    return hasattr(getattr(thing, "fget", getattr(thing, "__func__", thing)), "__deprecated__")


def public_calls():
    operators = {f"__{side}{name}__" for name in OPERATORS.values() for side in ("", "r", "i")}
    for cls in (TensorCollection, LazyStackedTensorDict, TensorClass):
        for name in dir(cls):
            member = inspect.getattr_static(cls, name)
            if (name[0] != "_" or name in operators) and not is_deprecated(member):
                yield name
    for name in tensordict.__all__:
        function = getattr(tensordict, name)
        if inspect.isfunction(function) and not is_deprecated(function):
            yield f"tensordict.{name}"
    yield from (f"torch.{f.__name__}" for f in TORCH_FUNCTIONS if not isinstance(f, str))


def test_every_public_call_has_a_timed_row():
    covered = {name for call in TIMED for name in names_in(call)}
    excused = set(" ".join(NO_ROW.values()).split())
    assert sorted(set(public_calls()) - covered - excused) == [], "Add rows to tests/calls/rows."
    assert not covered & excused


def test_no_row_stands_twice():
    assert len(CALLS) == len(ROWS)


def test_the_benchmark_spreads_over_all_scenes():
    assert all(call.spread() for call in TIMED)
    cases = [scene for call in TIMED for scene in call.spread()]
    assert min(cases.count(scene) for scene in SCENES) > len(cases) / len(SCENES) / 2


def origins(facts, aspect):
    found = facts.get(aspect, {})
    return {origin for place, origin in found.items() if place.startswith("result") and origin}


def broken_promises(call, scene, facts):
    containers, memory = origins(facts, "container origin"), origins(facts, "memory origin")
    if call.gives == "self" and facts["container origin"]["result"] == "new":
        yield "gives a new container"
    if call.gives in ("self", "other") or ("members" in call.marks and scene.container == "lazy"):
        return
    if containers - {"new"}:
        yield f"holds containers of {containers}"
    if call.gives == "copy" and memory - {"new"}:
        yield f"shares memory with {memory}"
    if call.gives == "view" and "new" in memory:
        yield "copies"


@pytest.mark.parametrize("area", sorted({call.area for call in ROWS}))
def test_what_a_result_shares(area):
    """Each row in one scene. `make compat` runs all six."""
    faults = []
    for turn, call in enumerate(ROWS):
        # Processes and the many files of a save are for the benchmark and `make compat`.
        if call.area == area and call.gives != "other" and "waits" not in call.marks:
            scenes = call.small_scenes()
            scene = scenes[turn % len(scenes)]
            found = broken_promises(call, scene, observe(call, scene))
            faults += [f"{call.code} [{scene}] {fault}" for fault in found]
    assert faults == []


def test_the_comparison_sees_a_difference():
    def aspects(first, second):
        call, scene = CALLS[first], Scene("dense", "deep", "strings")
        facts = [observe(CALLS[code], scene) for code in (first, second)]
        return {difference.aspect for difference in differences(call, scene, *facts)}

    assert aspects("td.clone()", "torch.clone(td)") == set()
    assert aspects("td.clone()", "td.copy()") == {"memory origin"}
    assert aspects("td.copy()", "td[:]") == {"container origin"}
    assert aspects("td.clone()", "td.neg()") == {"numbers"}
    assert aspects("td.clone()", "td.double()") == {"dtype"}
    assert aspects("td.clone()", "named.clone()") == {"names"}
    assert aspects("td.copy()", 'td.select("a", key)') == {"keys"}
    assert "lock" in aspects("td.clear_device_()", "td.lock_()")


def test_each_declared_difference_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "compatibility.md").read_text()
    cases = re.findall(r"^\| (.*?) \|", page, re.MULTILINE)
    assert [declared.case for declared in DECLARED if declared.case not in cases] == []

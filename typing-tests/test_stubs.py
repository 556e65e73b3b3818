"""The stubs and the plugin's tables against the classes that run.

stubtest cannot do this, as the stubs have no module of their own at run time.
"""

import ast
import importlib
import inspect
import sys
import textwrap
import typing

import pytest
import torch
from checkers import ROOT, run

import tensordict
from tensordict._containers.torch_functions import TORCH_FUNCTIONS
from tensordict_mypy_plugin import keys, names

STUBS = ROOT / "stubs"
ROOTS = {
    names.TENSOR_CLASS: tensordict.TensorClass,
    names.TYPED_TENSORDICT: tensordict.TypedTensorDict,
}
ALL_OPTIONS = sorted(names.FLAGS[names.TENSOR_CLASS] | names.KEYWORD_OPTIONS[names.TENSOR_CLASS])

# The casting flags are deprecated on a TypedTensorDict.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
each_root = pytest.mark.parametrize("root", ROOTS)


def stub_module(fullname):
    module = fullname.rpartition(".")[0]
    return ast.parse((STUBS / f"{module.replace('.', '/')}.pyi").read_text())


def named(tree, name):
    return [node for node in tree.body if getattr(node, "name", None) == name]


def stub_definitions(fullname):
    return named(stub_module(fullname), fullname.rpartition(".")[2])


def keywords_of(function):
    return {argument.arg for argument in function.args.kwonlyargs}


def accepted(candidates, attempt):
    def works(candidate):
        try:
            attempt(candidate)
        except (TypeError, ValueError, AttributeError):
            return False
        return True

    return set(filter(works, candidates))


@each_root
def test_class_keywords(root):
    (stub,) = stub_definitions(root)
    (init_subclass,) = named(stub, "__init_subclass__")
    at_run_time = accepted(
        [*ALL_OPTIONS, "unknown"],
        lambda name: type("C", (ROOTS[root],), {}, **{name: max if "filter" in name else True}),
    )
    (new,) = named(*stub_definitions(root + "Meta"), "__new__")
    assert keywords_of(init_subclass) == keywords_of(new) == at_run_time
    assert names.FLAGS[root] | names.KEYWORD_OPTIONS[root] == at_run_time


@each_root
def test_bracket_flags(root):
    aliases = [node for node in stub_module(root).body if isinstance(node, ast.AnnAssign)]
    constants = [n.value for a in aliases for n in ast.walk(a) if isinstance(n, ast.Constant)]
    at_run_time = accepted([*ALL_OPTIONS, "unknown"], lambda name: ROOTS[root][name])
    assert {value for value in constants if isinstance(value, str)} == at_run_time
    assert names.FLAGS[root] == at_run_time


@each_root
def test_constructor_keywords(root):
    class Example(ROOTS[root]):
        x: torch.Tensor

    (stub,) = stub_definitions(root)
    aliases = {n.value.value for n in ast.walk(stub) if getattr(n, "arg", None) == "alias"}
    values = dict(batch_size=[1], device="cpu", names=["n"], lock=True, non_blocking=False, other=1)
    assert aliases == accepted(
        values, lambda name: Example(x=torch.ones(1), **{"batch_size": [1], name: values[name]})
    )
    parameters = inspect.signature(Example).parameters.values()
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} <= {"x", *aliases}


@each_root
def test_the_stub_class_has_the_bases_and_members_of_the_real_one(root):
    real = ROOTS[root]
    imports = [node for node in stub_module(root).body if isinstance(node, ast.ImportFrom)]
    imported = {(node.module, alias.name) for node in imports for alias in node.names}
    assert all((base.__module__, base.__name__) in imported for base in real.__bases__)
    # Checkers see only what the base has.
    assert [name for name in vars(real) if not name.startswith("_")] == []


def test_replaceable_members_exist():
    (stub,) = stub_definitions(names.REPLACEABLE_MEMBERS)
    declared = {node.target.id for node in stub.body}
    members = [name for name in dir(tensordict.TensorClass) if not name.startswith("_")]
    allowed = accepted(
        members, lambda name: type("C", (tensordict.TensorClass,), {"__annotations__": {name: int}})
    )
    # Checkers do not see the deprecated members on a typed container.
    hidden = {n for n in members if hasattr(getattr(tensordict.TensorClass, n), "__deprecated__")}
    assert declared == allowed - hidden


def test_the_methods_repeated_for_checkers_match_the_real_ones():
    (base,) = ast.parse(inspect.getsource(tensordict.TensorDictBase)).body
    blocks = [node for node in base.body if isinstance(node, ast.If)]
    methods = [node for block in blocks for node in block.body if isinstance(node, ast.FunctionDef)]
    repeated = [method for method in methods if not method.decorator_list]
    assert repeated
    for method in repeated:
        source = textwrap.dedent(inspect.getsource(getattr(tensordict.TensorDictBase, method.name)))
        (real,) = ast.parse(source).body
        assert ast.dump(method.args) == ast.dump(real.args), method.name
        assert ast.dump(method.returns) == ast.dump(real.returns), method.name


def test_decorator_keywords():
    expected = set(ALL_OPTIONS) - names.DATACLASS_OPTIONS
    for function in (tensordict.tensorclass, *typing.get_overloads(tensordict.tensorclass)):
        parameters = inspect.signature(function).parameters.values()
        assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == expected


@pytest.mark.parametrize(
    "fullname", [names.COLLECTION, names.NON_TENSOR, names.DISPATCH, names.DECORATOR, names.PROMOTE]
)
def test_qualified_names_are_where_the_definitions_are(fullname):
    module, _, name = fullname.rpartition(".")
    # Not `__module__`, which gives the public path.
    assert named(ast.parse(inspect.getsource(importlib.import_module(module))), name)


@pytest.mark.parametrize("method", keys.METHODS)
def test_keyed_methods_exist(method):
    assert callable(getattr(tensordict.TypedTensorDict, method))


@pytest.mark.parametrize("fullname", sorted(names.TORCH_JOINS | names.TORCH_UNARY))
def test_the_torch_functions_take_containers(fullname):
    assert getattr(torch, fullname.rpartition(".")[2]) in TORCH_FUNCTIONS


def test_the_adapters_that_checkers_see_exist():
    (stub,) = stub_definitions("_tensordict_stubs.adapters.ContainerAdapters")
    assert all(hasattr(tensordict.TensorDictBase, method.name) for method in stub.body)


def test_the_operations_that_forget_shapes_exist():
    (stub,) = stub_definitions("_tensordict_stubs.rebatching._Forgetting")
    assigned = [t.id for node in stub.body if isinstance(node, ast.Assign) for t in node.targets]
    assert "reshape" in assigned
    assert [name for name in assigned if not hasattr(tensordict.TensorClass, name)] == []


def test_the_stubs_are_not_imported_at_run_time():
    assert "_tensordict_stubs" not in sys.modules


def test_the_plugin_loads_without_torch(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import sys, tensordict_mypy_plugin; print('torch' in sys.modules)"
    )
    assert run(tmp_path, "probe").strip() == "False"

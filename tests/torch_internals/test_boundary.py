"""Only `tensordict/_torch` touches what torch keeps private, and it imports nothing of ours."""

import ast
import re
from pathlib import Path

import pytest
import torch

import tensordict

ROOT = Path(tensordict.__file__).parent
FILES = {path.relative_to(ROOT).as_posix(): path for path in ROOT.rglob("*.py")}

# torch asks subclasses to override or call these.
SUBCLASS_HOOKS = {
    "_apply",
    "_load_from_state_dict",
    "_save_to_state_dict",
    "_extended_shape",
    "_validate_args",
    "_validate_sample",
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


PRIVATE_MEMBERS = {
    name
    for thing in (
        torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
        torch.nn.Buffer(torch.ones(1)),
        torch.UntypedStorage,
        torch.nn.Module(),
        torch.distributions.Distribution(validate_args=False),
    )
    for name in dir(thing)
    if is_private(name)
} - SUBCLASS_HOOKS | {"_untyped_storage", "_dynamo_marked_constant", "_device_types"}


def private_uses(source):
    """The private names of torch that a module imports, or reads from anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            paths = [f"{getattr(node, 'module', '')}.{n.name}".lstrip(".") for n in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [ast.unparse(node)]
            if node.attr in PRIVATE_MEMBERS and ast.unparse(node.value) != "self":
                yield paths[0]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "vars"):
            paths = ["torch._"] if ast.unparse(node).startswith("getattr(torch, f'_") else []
        else:
            paths = []
        for path in paths:
            if re.fullmatch(r"torch\.[\w.]+", path) and any(map(is_private, path.split("."))):
                yield path


def test_no_other_file_uses_private_torch():
    found = {
        name: uses
        for name, path in FILES.items()
        if not name.startswith("_torch/") and (uses := set(private_uses(path.read_text())))
    }
    assert found == {}


@pytest.mark.parametrize(
    "source",
    [
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "torch._C.anything()",
        "tensor._base",
        "module._parameters",
        "getattr(torch, f'_foreach_{name}')",
    ],
)
def test_a_use_is_noticed(source):
    assert list(private_uses(source))


def test_the_package_imports_nothing_of_the_library():
    for name in [name for name in FILES if name.startswith("_torch/")]:
        imports = ast.walk(ast.parse(FILES[name].read_text()))
        modules = {node.module for node in imports if isinstance(node, ast.ImportFrom)}
        ours = [module for module in modules if module.startswith("tensordict")]
        assert all(module.startswith("tensordict._torch") for module in ours), name

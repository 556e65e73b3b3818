"""beartype, typeguard and jaxtyping on typed classes."""

import importlib
import inspect
import sys
import typing
from pathlib import Path

import pytest
import torch
from beartype.roar import BeartypeCallHintViolation
from jaxtyping import TypeCheckError as JaxtypingError
from typeguard import TypeCheckError, typechecked

from tensordict import TensorClass, TypedTensorDict

VIOLATION = (BeartypeCallHintViolation, TypeCheckError, JaxtypingError)
FORMS = ["subclass", "decorated", "mapping"]
X, Y = torch.zeros(2, 3), torch.zeros(2)


@pytest.fixture(
    scope="module", params=["", "from __future__ import annotations\n"], ids=["eager", "lazy"]
)
def classes(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("checked"), f"checked_{len(request.param)}"
    source = Path(__file__).with_name("checked_classes.py").read_text()
    (folder / f"{name}.py").write_text(request.param + source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module(name).CLASSES
    del sys.modules[name]


@pytest.mark.parametrize("checker", ["beartype", "typeguard", "jaxtyped_beartype"])
@pytest.mark.parametrize("form", FORMS)
def test_right_programs_pass(classes, checker, form):
    cls = classes[checker][form]
    data = cls(x=X, y=Y, label=["a", "b"], batch_size=[2])
    assert torch.stack([data, data])[0].int().scaled(2).shape == (2, 3)
    assert cls(x=X, y=Y).batch_size == ()


@pytest.mark.parametrize("checker", ["beartype", "typeguard"])
@pytest.mark.parametrize("form", FORMS)
def test_the_users_methods_are_checked(classes, checker, form):
    with pytest.raises(VIOLATION):
        classes[checker][form](x=X, y=Y).scaled(1.5)


@pytest.mark.parametrize("checker", ["beartype", "typeguard", "jaxtyped_beartype"])
@pytest.mark.parametrize("form", FORMS)
def test_the_generated_constructor_is_checked(classes, checker, form):
    with pytest.raises(VIOLATION):
        classes[checker][form](x="text", y=Y)


def test_typeguard_names_the_argument_and_checks_only_its_class():
    class Plain(TensorClass):
        ids: list[int]
        parent: typing.Self | None = None

    @typechecked
    class Checked(Plain): ...

    assert Checked([1], Checked([2])).parent.ids[0] == 2 and Plain("text").ids == "text"
    with pytest.raises(TypeCheckError, match=r'item 0 .* argument "ids" is not an instance of int'):
        Checked(["text"])


@pytest.mark.parametrize("form", FORMS)
def test_jaxtyped_shares_dimensions_between_fields(classes, form):
    with pytest.raises(VIOLATION):
        classes["jaxtyped_beartype"][form](x=X, y=torch.zeros(5))


@pytest.mark.parametrize("checker", ["beartype", "typeguard", "jaxtyped_beartype"])
def test_a_custom_constructor_is_checked(classes, checker):
    cls = classes[checker]["custom"]
    assert cls(X, 2, batch_size=[2]).batch_size == (2,)
    with pytest.raises(VIOLATION):
        cls(X, 1.5)


@pytest.mark.parametrize("form", FORMS)
def test_only_the_methods_of_the_library_are_exempt(classes, form):
    cls = classes["typeguard"][form]
    functions = dict(inspect.getmembers(cls, inspect.isfunction))
    unmarked = {name for name, f in functions.items() if not hasattr(f, "__no_type_check__")}
    unmarked.discard("__annotate_func__")  # Python 3.14 makes it from the class body.
    assert {name for name in unmarked if name[0] != "_" or name[1] == "_"} == {"__init__", "scaled"}
    assert {"x", "y"} <= typing.get_type_hints(cls.__init__).keys()
    assert not hasattr(TensorClass, "__no_type_check__") and not hasattr(
        TypedTensorDict, "__no_type_check__"
    )


@pytest.mark.parametrize("form", FORMS)
def test_get_type_hints_resolves_the_fields(classes, form):
    assert {"x", "y", "label"} == typing.get_type_hints(classes["typeguard"][form]).keys()

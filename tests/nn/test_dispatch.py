import inspect
import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from tensordict import TensorDict
from tensordict.nn import dispatch

ZERO, ONE = torch.zeros(2), torch.ones(2)


class Add(nn.Module):
    in_keys = [("a", "c"), "d"]
    out_keys = ["b"]
    other_out = ["d", "_", "b"]

    @dispatch
    def forward(self, tensordict, times=1):
        """Add."""
        return tensordict.set("b", tensordict["a", "c"] + times * tensordict["d"])

    @dispatch(separator="__", dest="other_out")
    def several(self, tensordict):
        return self.forward(tensordict)


def test_tensors_by_position_keyword_or_both():
    module = Add()
    for result in (module(ZERO, ONE), module(a_c=ZERO, d=ONE), module(ZERO, d=ONE)):
        assert torch.equal(result, ONE)


def test_other_arguments_reach_the_function():
    assert torch.equal(Add()(ZERO, ONE, times=3), 3 * ONE)
    assert torch.equal(Add()(ZERO, ONE, 3), 3 * ONE)


def test_separator_and_several_outputs():
    d, b = Add().several(a__c=ONE, d=ONE)
    assert d is ONE
    assert torch.equal(b, 2 * ONE)


def test_a_container_passes_through():
    td = TensorDict(a={"c": ZERO}, d=ONE)
    assert Add()(td) is td
    assert Add()(tensordict=td, times=2) is td
    assert torch.equal(td["b"], 2 * ONE)


def test_an_input_key_may_be_called_tensordict():
    @dispatch(source=["tensordict"], dest=[("tensordict", "x")])
    def read(tensordict):
        return tensordict

    assert read(tensordict=TensorDict(x=ONE)) is ONE


@pytest.mark.parametrize(("auto", "expected"), [(True, (2, 3)), (False, ())])
def test_batch_size(auto, expected):
    @dispatch(source=["a", "b", "s"], dest=["size", "s"], auto_batch_size=auto)
    def measure(tensordict):
        return tensordict.set_non_tensor("size", tensordict.batch_size)

    assert measure(torch.zeros(2, 3), torch.zeros(2, 3, 4), "text") == (expected, "text")


def test_mistakes():
    with pytest.raises(RuntimeError, match="Duplicated argument") as caught:
        Add()(ZERO, a_c=ONE)
    assert "'a_c'" in str(caught.value.__cause__)
    with pytest.raises(RuntimeError, match="named 'tensordict'"):
        dispatch(lambda self, data: data)
    with pytest.raises(RuntimeError, match="named 'tensordict'"):
        dispatch(lambda other, tensordict: other)
    with pytest.raises(TypeError, match="Pass them as lists"):
        dispatch(lambda tensordict: tensordict)(ONE)
    with pytest.raises(KeyError, match="missing"):
        dispatch(source=["a"], dest=["missing"])(lambda tensordict: tensordict)(ONE)


def test_the_function_keeps_its_description():
    assert Add.forward.__doc__ == "Add."
    assert list(inspect.signature(Add().forward).parameters) == ["tensordict", "times"]


def test_get_source_is_deprecated():
    with pytest.warns(DeprecationWarning, match="in_keys"):
        assert dispatch().get_source(None, Add()) == Add.in_keys


def test_the_environment_turns_it_off():
    program = (
        "from tensordict.nn import dispatch\n"
        "def f(tensordict): ...\n"
        "assert dispatch(f) is f and dispatch(source=[], dest=[])(f) is f"
    )
    environment = {**os.environ, "DISPATCH_TDNN_MODULES": "0"}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == 0


@pytest.mark.parametrize(
    "shapes", list(itertools.product([(), (2,), (2, 3), (2, 4), (3, 3)], repeat=2))
)
def test_plain_tensors_get_the_batch_sizes_that_other_values_do(shapes):
    @dispatch(source=[("n", "m", "a"), ("n", "b"), "c"], dest=["sizes"])
    def measure(tensordict):
        levels = tensordict, tensordict["n"], tensordict["n", "m"]
        return tensordict.set_non_tensor("sizes", [level.batch_size for level in levels])

    tensors = [torch.zeros(shape) for shape in ((2, 3), *shapes)]
    assert measure(*tensors) == measure(*map(nn.Parameter, tensors))


@pytest.mark.parametrize("source", [["a", ("a", "b")], [("a", "b"), "a"]])
def test_a_tensor_cannot_hold_another_input(source):
    with pytest.raises(KeyError, match="leaf"):
        dispatch(source=source, dest=[])(lambda tensordict: tensordict)(ONE, ONE)

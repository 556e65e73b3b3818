"""Each name that a public module of PyPI's tensordict 0.15.7 exports imports from that module."""

import importlib
import json
import logging
from pathlib import Path

import pytest
import torch

from tensordict import TensorDict, assert_close, lazy_stack, set_printoptions
from tensordict.nn.distributions.truncated_normal import TruncatedStandardNormal
from tensordict.utils import parse_tensor_dict_string, timeit

EXPORTS = json.loads(Path(__file__).with_name("pypi_exports.json").read_text())


@pytest.mark.parametrize("path", EXPORTS)
def test_every_export_imports(path):
    module = importlib.import_module(path)
    assert [name for name in EXPORTS[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_repr_is_read_back_as_zeros(compact, device):
    deeper = TensorDict(
        x=torch.ones(2, 4).bfloat16(), y=torch.ones(2, 4, 1).bool(), batch_size=[2, 4]
    )
    entries = {
        "a b": torch.ones(2, 3),
        "deeper": deeper,
        "empty": {},
        "n": {"k": torch.ones(2).byte()},
    }
    original = TensorDict(entries, [2], device)
    with set_printoptions(compact=compact):
        parsed = parse_tensor_dict_string(repr(original))
        assert repr(parsed) == repr(original)
    assert_close(parsed, torch.zeros_like(original))


def test_a_lazy_stack_and_a_leaf_on_its_own_device_are_read():
    stack = lazy_stack([TensorDict(a=torch.ones(3, device="meta"))] * 2)
    leaf = parse_tensor_dict_string(repr(stack))["a"]
    assert (leaf.shape, leaf.device.type) == ((2, 3), "meta")


@pytest.mark.parametrize(
    "text",
    [
        "",
        repr(TensorDict(note="text")),
        repr(TensorDict(a=1))[:-1],
        "TensorDict(batch_size=[], fields={a: load[]})",
        "TensorDict(batch_size=[], fields={" + "a: {" * 1000,
    ],
)
def test_what_cannot_be_read(text):
    with pytest.raises(ValueError, match=r"Cannot parse|levels deep"):
        parse_tensor_dict_string(text)


def test_timeit(caplog):
    @timeit("step")
    def step(depth):
        return depth and step(depth - 1)

    with timeit("block"), caplog.at_level(logging.INFO, "tensordict"):
        step(2)
    with caplog.at_level(logging.INFO, "tensordict"):
        timeit.print("run")
        timeit.erase()
        timeit.print()
    assert [message.split(" took")[0] for message in caplog.messages] == ["run block", "run step"]


def test_the_truncated_standard_normal():
    half = TruncatedStandardNormal(0.0, torch.inf)
    assert half.mean.item() == pytest.approx((2 / torch.pi) ** 0.5)
    with pytest.raises(ValueError, match="one dtype"):
        TruncatedStandardNormal(torch.zeros(1), torch.ones(1).double())

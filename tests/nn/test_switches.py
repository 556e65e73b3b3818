import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    composite_lp_aggregate,
    interaction_type,
    set_composite_lp_aggregate,
    set_interaction_type,
    set_skip_existing,
    skip_existing,
)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.parametrize(
    ("switch", "read", "mode", "default"),
    [
        (set_interaction_type, interaction_type, "mode", None),
        (set_composite_lp_aggregate, composite_lp_aggregate, True, False),
        (set_skip_existing, skip_existing, True, False),
    ],
)
def test_blocks_and_threads(switch, read, mode, default):
    with pickle.loads(pickle.dumps(switch(mode))).clone():
        assert read() == in_another_thread(read) == mode
    with switch(default, thread_local=True), switch(mode):
        assert (read(), in_another_thread(read)) == (mode, default)
    with pytest.raises(ZeroDivisionError), switch(mode):
        raise ZeroDivisionError
    assert read() == default


def test_names_and_decorating():
    assert InteractionType.from_str("Random") is InteractionType.RANDOM
    assert set_interaction_type("MEAN")(interaction_type)() is InteractionType.MEAN
    with pytest.raises(ValueError, match=r"'median'.*'best'"):
        set_interaction_type("best")


class Follows(TensorDictModuleBase):
    in_keys, out_keys = ["a"], ["b"]

    @set_skip_existing(None)
    def forward(self, tensordict):
        return tensordict.set("b", tensordict["a"] + 1)

    @set_skip_existing(True)
    def always(self, tensordict):
        return tensordict.set("b", tensordict["a"] + 1)


def runs(module):
    return bool(module(TensorDict(a=torch.zeros(()), b=torch.zeros(())))["b"])


def increment(source):
    return TensorDictModule(lambda x: x + 1, source, "b")


@pytest.mark.parametrize(
    "module", [Follows(), increment("a"), TensorDictSequential(increment("a"))]
)
@pytest.mark.parametrize(
    ("mode", "expected"), [(False, True), (True, False), (["b"], False), ("c", True)]
)
def test_skipping(module, mode, expected):
    with set_skip_existing(mode):
        assert runs(module) is expected
        assert module(TensorDict(a=torch.zeros(())))["b"] == 1


def test_what_is_never_or_always_skipped():
    with set_skip_existing():
        assert runs(increment("b"))
    assert not runs(Follows().always)
    with pytest.raises(RuntimeError, match="only decorates"), set_skip_existing(None):
        pass

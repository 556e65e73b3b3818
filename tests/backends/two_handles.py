"""The rule of every backend: a handle sees the current data, or says to open it again.

Subclass `TwoHandles` and give it a `place` fixture, with `save(data)` and `open(mode=)`.
"""

import contextlib
import itertools
import pickle
import random

import pytest
import torch

from tensordict import TensorDict
from tensordict.backend import StaleHandleError
from tests.backends.conftest import Child

ROWS = 5
DTYPES = (torch.int32, torch.float32, torch.float64)  # The first two have one size.


def tensor(rng):
    shape = (ROWS, *rng.choice([(), (2,), (3,)]))
    return (
        torch.arange(torch.Size(shape).numel())
        .view(shape)
        .add(rng.randrange(99))
        .to(rng.choice(DTYPES))
    )


def fresh(rng):
    return TensorDict(
        x=tensor(rng), text=[f"t{rng.random()}" for _ in range(ROWS)], batch_size=[ROWS]
    )


def facts(td):
    """All of a container, in order, as plain data."""
    return [
        (key, facts(entry))
        if isinstance(entry, TensorDict)
        else (key, str(getattr(entry, "dtype", "")), entry.tolist())
        for key, entry in td.items()
    ]


def random_write(rng, model):
    """The name of a method, and its arguments."""
    spare = [key for key in model.keys(True) if key not in ("x", "text")]
    episode = ("episodes", f"demo/{rng.randrange(12)}")
    rows = rng.choice([rng.randrange(ROWS), slice(1, 4), [4, 0]])
    writes = [
        ("set", rng.choice("xyz"), tensor(rng)),
        ("set", (*episode, "obs"), tensor(rng)),
        ("set", episode, TensorDict(b=tensor(rng), a=tensor(rng), batch_size=[ROWS])),
        ("__setitem__", rows, {"x": rng.randrange(99), "text": "é" * rng.randrange(60)}),
        ("fill_", "x", rng.randrange(99)),
    ]
    if spare:
        writes += [("del_", rng.choice(spare))]
    if "y" in model and "w" not in model:
        writes += [("rename_key_", "y", "w")]
    return rng.choice(writes)


def look(td, way):
    """Each way of reading must notice a change by itself."""
    if way == "keys":
        return list(td.keys(True))
    if way == "rows":
        return facts(td[[3, 1]].to_tensordict())
    return facts(td.to_tensordict()) if way == "all" else (td["x"].dtype, td["x"].tolist())


class Handle:
    """An open container, driven by name so that it can lie in another process."""

    def __init__(self, place, mode):
        self.place, self.mode, self.td = place, mode, place.open(mode=mode)

    def __call__(self, name, *arguments):
        if name == "look":
            return look(self.td, *arguments)
        if name == "pickle":
            self.td = pickle.loads(pickle.dumps(self.td))
        elif name == "close":
            self.td.close()
        elif name == "open":
            self.td = self.place.open(mode=self.mode)
        else:
            # Through a pipe, tensors would be moved into shared memory.
            getattr(self.td, name)(*pickle.loads(arguments[0]))
        return None


class TwoHandles:
    steps = 60
    can_fork = True
    has_one_writing_process = False
    keeps_old_saves = (
        False  # Whether a handle that only reads may stay with the save that it opened.
    )

    @pytest.mark.parametrize("where", ["here", "forked"])
    def test_two_handles_against_a_model(self, place, where):
        if where == "forked" and not self.can_fork:
            pytest.skip("This store lies in the memory of one process.")
        rng = random.Random(where)
        model = fresh(rng)
        place.save(model).close()
        modes = ["r+", "r" if where == "forked" and self.has_one_writing_process else "r+"]
        with contextlib.ExitStack() as stack:
            handles = [Handle(place, mode) for mode in modes]
            if where == "forked":
                handles[1] = stack.enter_context(Child(handles[1]))
            old_saves = [None, None]  # What each had open, if that has been saved over.
            for _ in range(self.steps):
                number, action = rng.randrange(2), rng.random()
                if action < 0.06:
                    old_saves = [model if old is None else old for old in old_saves]
                    place.save(model := fresh(rng)).close()
                    continue
                try:
                    if action < 0.12:
                        handles[number]("pickle")
                    elif action < 0.6 and modes[number] == "r+":
                        name, *arguments = random_write(rng, model)
                        handles[number](name, pickle.dumps(arguments))
                        getattr(model, name)(*arguments)
                    else:
                        way = rng.choice(["keys", "rows", "all", "one"])
                        found = handles[number]("look", way)
                        stays = self.keeps_old_saves and modes[number] == "r"
                        if not (stays and old_saves[number] is not None):
                            assert found == look(model, way)
                        else:
                            assert found == look(old_saves[number], way)
                except StaleHandleError as error:
                    assert old_saves[number] is not None and "Open it again" in str(error)
                    # A single writer may have to come before the readers.
                    again = [0, 1] if modes == ["r+", "r"] and number == 0 else [number]
                    for step, other in itertools.product(("close", "open"), again):
                        handles[other](step)
                        old_saves[other] = None
        assert facts(place.open(mode="r").to_tensordict()) == facts(model)

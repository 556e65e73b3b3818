"""Data to save, the formats to save it in, and a strict comparison."""

import contextlib
import json
import os
import traceback
from pathlib import Path

import torch
from torch import Tensor

import tensordict
from tensordict import (
    LazyStackedTensorDict,
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    UnbatchedTensor,
    is_non_tensor,
    lazy_stack,
)


class Reading(TensorClass):
    x: Tensor
    label: str
    extra: Tensor | None = None


class State(TypedTensorDict):
    x: Tensor


def ramp(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def small(value=0.0, rows=3):
    return TensorDict(
        a=torch.full((rows, 2), float(value)),
        inner={"b": torch.full((rows,), int(value))},
        words=NonTensorStack(*[f"{value}:{row}" for row in range(rows)]),
        batch_size=[rows],
    )


def rich():
    """One of everything that all formats hold."""
    return TensorDict(
        x=ramp(2, 3),
        half=ramp(2, dtype=torch.bfloat16),
        flag=torch.tensor([True, False]),
        none=torch.zeros(2, 0),
        hollow={},
        deep=TensorDict(z=ramp(2, 3, dtype=torch.int64), batch_size=[2, 3], names=["t", "u"]),
        text="héllo",
        pair=NonTensorData((1, {"k": (2.5,)}), batch_size=[2]),
        note=MetaData({"k": [1, None]}, batch_size=[2]),
        each=NonTensorStack("a", ("b", 1)),
        whole=UnbatchedTensor(ramp(5)),
        jagged=torch.nested.nested_tensor([ramp(1, 2), ramp(3, 2)], layout=torch.jagged),
        ragged=lazy_stack([TensorDict(y=ramp(1)), TensorDict(y=ramp(3))]),
        reading=Reading(x=ramp(2), label="probe", batch_size=[2]),
        state=State(x=ramp(2), batch_size=[2]),
        batch_size=[2],
        names=["t"],
    )


def load_memmap(path):
    return TensorDict.load_memmap(path)


# For each suffix, how to save and how to load.
FORMATS = {
    ".dir": (lambda td, path, **kw: td.memmap(path, True, **kw), load_memmap),
    ".tdz": (lambda td, path, **kw: td.save(path, **kw), load_memmap),
    ".deflate.tdz": (
        lambda td, path, **kw: td.save(path, compression="deflate", **kw),
        load_memmap,
    ),
    ".bin": (lambda td, path, **kw: td.consolidate(path, **kw), TensorDict.from_consolidated),
    ".safetensors": (tensordict.to_safetensors, tensordict.from_safetensors),
}


class Saved:
    """A place for data in one format."""

    def __init__(self, folder, suffix):
        self.path, self.suffix = Path(folder, "dätä set" + suffix), suffix

    def save(self, td, **options):
        return FORMATS[self.suffix][0](td, self.path, **options)

    def load(self):
        return FORMATS[self.suffix][1](self.path)

    def files(self):
        found = [self.path] if self.path.is_file() else sorted(self.path.rglob("*"))
        return [path for path in found if path.is_file()]


def facts(item):
    """Everything about an entry, as plain values that are equal only if nothing differs."""
    if isinstance(item, Tensor):
        if item.is_nested:
            return item.layout, [facts(row) for row in item.unbind()]
        return isinstance(item, UnbatchedTensor), item.dtype, tuple(item.shape), item.tolist()
    layout = type(item).__name__, tuple(item.batch_size)
    if is_non_tensor(item):
        return layout, repr(item.tolist())
    if isinstance(item, LazyStackedTensorDict):
        return layout, item.names, item.stack_dim, [facts(member) for member in item.tensordicts]
    return layout, item.names, [(key, facts(entry)) for key, entry in item._read_all_().items()]


def assert_same(found, expected):
    assert facts(found) == facts(expected)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@contextlib.contextmanager
def editing(path):
    fields = json.loads(Path(path).read_text())
    yield fields
    Path(path).write_text(json.dumps(fields))


def start_child(job):
    """Run a function in a forked process, which exits with 0 if it returns."""
    pid = os.fork()
    if pid == 0:
        try:
            job()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return pid


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

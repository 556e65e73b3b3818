"""What a call gave and left behind, as plain data that two libraries can be compared by."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Mapping

import numpy
import torch
from torch import Tensor

from tensordict import LazyStackedTensorDict, is_non_tensor, is_tensor_collection, is_tensorclass
from tests.calls.samples import GLOBALS, Samples


def is_container(value):
    return is_tensor_collection(type(value)) and not is_non_tensor(value)


def unwrapped(container):
    return container._tensordict if is_tensorclass(container) else container


def entries(container):
    """The entries by key. Where the members of a lazy stack differ, a list of theirs."""
    inner = unwrapped(container)
    found = {}
    for key in inner.keys():  # noqa: SIM118
        try:
            found[key] = inner.get(key)
        except RuntimeError:
            found[key] = [member.get(key) for member in inner.tensordicts]
        if inner is not container and is_container(found[key]):
            found[key] = container.get(key)
    return found


def holders(container):
    """The dense containers that hold the entries: the members, for a lazy stack."""
    container = unwrapped(container)
    if isinstance(container, LazyStackedTensorDict):
        return [holder for member in container.tensordicts for holder in holders(member)]
    return [container]


def storage(tensor):
    """One object for all views of a block of memory, while someone holds it."""
    return tensor.untyped_storage() if tensor.numel() and not tensor.is_nested else None


class Origins:
    """The containers and the memory of a call's arguments, by the name of the argument."""

    def __init__(self, arguments):
        self.objects, self.memory = {}, {}
        self.alive = []  # So that no identity is used twice.
        for name, value in arguments.items():
            self.add(name, value)

    def add(self, name, value):
        self.alive.append(value)
        if isinstance(value, Tensor):
            self.memory.setdefault(storage(value), name)
        elif is_container(value):
            self.objects[id(value)] = name
            for holder in holders(value):
                self.alive.append(holder)
                self.objects[id(holder)] = name
                self.add(name, entries(holder))
        elif isinstance(value, torch.nn.Module):
            self.add(name, list(value.parameters()))
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            self.add(name, [getattr(value, field.name) for field in dataclasses.fields(value)])
        elif isinstance(value, (dict, list, tuple)):
            for item in value.values() if isinstance(value, dict) else value:
                self.add(name, item)

    def of_containers(self, container):
        found = {self.objects.get(id(part), "new") for part in holders(container)}
        return self.objects.get(id(container)) or "+".join(sorted(found))

    def of_memory(self, tensors):
        places = {storage(tensor) for tensor in tensors if isinstance(tensor, Tensor)} - {None}
        return "+".join(sorted({self.memory.get(place, "new") for place in places}))


class Facts:
    """For each aspect, such as `batch size`, its value at each place, such as `result/n/x`."""

    def __init__(self, origins):
        self.origins = origins
        self.found = defaultdict(dict)

    def note(self, place, **aspects):
        for aspect, value in aspects.items():
            self.found[aspect.replace("_", " ")][place] = value

    def add(self, place, value, stored=None):
        if is_non_tensor(value):
            self.note(place, kind="non-tensor", non_tensor_class=type(value).__name__)
            self.note(place, non_tensor_value=repr(per_row(value)))
        elif is_container(value):
            self.add_container(place, value)
        elif isinstance(value, Tensor):
            self.add_tensor(place, value, [value] if stored is None else stored)
        elif isinstance(value, numpy.ndarray):
            self.note(place, kind="array", dtype=str(value.dtype), value=repr(value.tolist()))
        elif isinstance(value, Mapping):
            self.note(place, kind="mapping", keys=sorted(map(str, value)))
            for key, item in value.items():
                self.add(f"{place}/{key}", item)
        elif isinstance(value, (list, tuple)) and not all(map(is_plain, value)):
            self.note(place, kind="list" if isinstance(value, list) else "tuple", length=len(value))
            for position, item in enumerate(value):
                self.add(f"{place}/{position}", item)
        elif isinstance(value, type) and value.__module__ != "torch":
            self.note(place, kind="class", value=value.__name__)
        elif is_plain(value):
            self.note(place, kind="value", value=repr(value))
        else:
            self.note(place, kind=type(value).__name__)

    def add_container(self, place, container):
        inner, found = unwrapped(container), entries(container)
        self.note(
            place,
            kind="container",
            container_class=type(container).__name__,
            batch_size=list(container.batch_size),
            names=list(container.names),
            device=str(container.device),
            lock=container.is_locked,
            storage=[container.is_shared(), container.is_memmap()],
            keys=sorted(found),
            key_order=list(found),
            container_origin=self.origins.of_containers(container),
        )
        if isinstance(inner, LazyStackedTensorDict):
            self.note(place, stack_dim=inner.stack_dim)
            self.note(place, member_keys=[sorted(holder.keys()) for holder in holders(inner)])
        for key, entry in found.items():
            stored = [holder.get(key) for holder in holders(container)]
            self.add(f"{place}/{key}", entry, stored)

    def add_tensor(self, place, tensor, stored):
        self.note(place, kind="tensor", tensor_class=type(tensor).__name__, dtype=str(tensor.dtype))
        self.note(place, requires_grad=tensor.requires_grad)
        self.note(place, memory_origin=self.origins.of_memory(stored))
        if tensor.is_nested:
            tensor = torch.cat([part.flatten() for part in tensor.unbind()])
        self.note(place, shape=list(tensor.shape))
        if not tensor.is_meta:
            values = tensor.detach().to(torch.complex128).real
            self.note(place, numbers=values.flatten().tolist())


def is_plain(value):
    if isinstance(value, (list, tuple)):
        return all(map(is_plain, value))
    return value is None or isinstance(value, (str, int, float, type, torch.dtype, torch.device))


def per_row(entry):
    """A value for each row, whether the entry holds one value or many."""
    if not entry.batch_size or not hasattr(entry, "tensordicts"):
        value = entry.data
        for size in reversed(entry.batch_size):
            value = [value] * size
        return value
    return entry.tolist()


def observe(call, scene):
    """Run a row, and describe its result, and its arguments afterwards."""
    torch.manual_seed(0)
    samples = Samples(scene)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scope = samples.scope(call)
        arguments = {name: value for name, value in scope.items() if name not in GLOBALS}
        facts = Facts(Origins(arguments))
        facts.add("result", call.run(scope))
        for name, value in arguments.items():
            if is_container(value):
                facts.add(name, value)
    if "random" in call.marks:
        facts.found.pop("numbers", None)
    return dict(facts.found)

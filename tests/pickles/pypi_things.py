"""What `samples/pypi-*.zip` hold. This runs on PyPI's tensordict too, and may not change."""

import torch
from torch import Tensor, nn

import tensordict as t
from tensordict.nn import TensorDictModule, TensorDictParams, TensorDictSequential


@t.tensorclass
class Step:
    x: Tensor
    note: str
    extra: Tensor = None


@t.tensorclass
class Outer:
    step: Step
    y: Tensor


class Tagged(t.TensorDict):
    pass


if hasattr(t, "TypedTensorDict"):

    class State(t.TypedTensorDict):
        x: Tensor

    class Frozen(t.TensorClass["frozen"]):
        x: Tensor


def numbers(scale=1):
    return torch.arange(3.0) * scale


def small():
    return t.TensorDict({"a": numbers()}, [3])


def plain(scale=1):
    inner = t.TensorDict({"b": torch.ones(3, 2, dtype=torch.bfloat16) * scale}, [3, 2])
    td = t.TensorDict({"a": numbers(scale), "inner": inner}, [3], device="cpu")
    td.names = ["row"]
    return td.set_non_tensor("note", f"times {scale}")


def step(scale=1):
    return Step(x=numbers(scale), note=f"times {scale}", batch_size=[3])


def outer(scale=1):
    return Outer(step=step(scale), y=numbers(scale), batch_size=[3])


def lazy():
    members = [t.TensorDict({"v": torch.arange(size)}, []) for size in (1, 2, 3)]
    return t.LazyStackedTensorDict(*members, stack_dim=0)


def jagged():
    rows = [numbers(), numbers()[:1], numbers()]
    return small().set("rows", torch.nested.nested_tensor(rows, layout=torch.jagged))


def unbatched():
    assert issubclass(t.UnbatchedTensor, Tensor)  # In older releases it is a tensorclass.
    return small().set("table", t.UnbatchedTensor(torch.ones(5)))


def rich():
    text = torch.stack([t.NonTensorData(letter, batch_size=[]) for letter in "abc"])
    return jagged().update({"text": text, "step": step(), "lazy": lazy()})


def tagged():
    result = Tagged({"a": numbers()}, [3])
    result.tag = "mine"
    return result


def network():
    torch.manual_seed(0)
    return TensorDictSequential(TensorDictModule(nn.Linear(3, 2), ["a"], ["y"]))


def params(scale=1, **options):
    entries = {"w": numbers(scale), "n": {"count": torch.tensor(scale)}}
    return TensorDictParams(t.TensorDict(entries, []), **options)


def holder(scale=1):
    module = nn.Module()
    module.params = params(scale)
    return module


THINGS = {
    "plain": plain,
    "locked": lambda: plain().lock_(),
    "shared": lambda: small().share_memory_(),
    "row_view": lambda: small()._get_sub_tensordict(1),
    "subclass": tagged,
    "jagged": jagged,
    "unbatched": unbatched,
    "lazy": lazy,
    "locked_lazy": lambda: lazy().lock_(),
    "empty_lazy": lambda: t.LazyStackedTensorDict(batch_size=[3], stack_dim=1),
    "rich": rich,
    "consolidated": lambda: plain().consolidate(),
    "consolidated_rich": lambda: rich().consolidate(),
    "consolidated_lazy": lambda: lazy().consolidate(),
    "consolidated_tensorclass": lambda: step().consolidate(),
    "tensorclass": outer,
    "tensorclass_rows": lambda: torch.stack([step(1), step(2)], 1),
    "frozen": lambda: Frozen(x=numbers()),
    "typed": lambda: State(x=numbers(), batch_size=[3]),
    "rows": lambda: t.NonTensorStack("a", ["b", "c"], None),
    "linked_list": lambda: rich()["text"],
    "metadata": lambda: t.MetaData({"a": 1}, batch_size=[2]),
    "typed_metadata": lambda: t.MetaData[str]("a"),
    "params": params,
    "locked_params": lambda: params(lock=True),
    "params_of_a_module": lambda: TensorDictParams(t.TensorDict.from_module(holder()).lock_()),
    "module_with_params": holder,
    "network": network,
}

# Each takes a number that tells its instances apart. The state dict of that with 1 is saved.
STATEFUL = {"plain": plain, "tensorclass": outer, "module_with_params": holder}


def seen(thing):
    """What a user sees of an object, as JSON data."""
    if isinstance(thing, Tensor):
        if thing.is_nested:
            return [seen(row) for row in thing.unbind()]
        return [isinstance(thing, nn.Parameter), str(thing.dtype), thing.tolist()]
    if type(thing).__name__.startswith(("NonTensor", "MetaData")):
        values = thing.tolist() if type(thing).__name__ == "NonTensorStack" else thing.data
        return [list(thing.batch_size), values]
    if isinstance(thing, t.LazyStackedTensorDict):
        return [list(thing.batch_size), thing.is_locked, [seen(m) for m in thing.tensordicts]]
    if isinstance(thing, Step):
        return ["Step", list(thing.batch_size), seen(thing.x), seen(thing.note), thing.extra]
    if t.is_tensor_collection(thing):
        layout = [list(thing.batch_size), list(thing.names), str(thing.device), thing.is_locked]
        entries = {key: seen(entry) for key, entry in thing.items()}
        kind = type(thing).__name__.replace("_SubTensorDict", "RowView")
        return [kind, layout, entries, vars(thing).get("tag")]
    if isinstance(thing, TensorDictSequential):
        return seen(thing(t.TensorDict({"a": torch.zeros(3)}, [])))
    if isinstance(thing, nn.Module):
        return {name: seen(tensor) for name, tensor in thing.named_parameters()}
    return [seen(item) for item in thing] if isinstance(thing, list) else thing

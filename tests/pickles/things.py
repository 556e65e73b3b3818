"""One object of each kind whose pickle names a module, made with the first release's API.

The committed samples hold these objects and name these classes, so neither may change.
"""

import dataclasses
import functools

import torch
from torch import Tensor, nn
from torch.distributions import Normal

import tensordict as t
from tensordict import nn as tnn


class Step(t.TensorClass, strict=True):
    obs: Tensor
    note: t.PerRow[str]
    unit: str = "m"
    extra: Tensor | None = None


@t.tensorclass
class Outer:
    step: Step
    y: Tensor


class State(t.TypedTensorDict):
    eta: Tensor


class Tagged(t.TensorDict):
    pass


@dataclasses.dataclass
class Record:
    x: Tensor


class Point(t.TensorClass):
    x: Tensor


class Mover(tnn.TensorClassModuleBase[Point, Point]):
    def forward(self, x):
        return Point(x=x.x + 1, batch_size=x.batch_size)


def rows():
    return torch.arange(6.0).reshape(3, 2)


def plain():
    entries = {"x": rows(), "n": {"half": rows().bfloat16()}, "name": ["a", "b", "c"], "one": "all"}
    return t.TensorDict(entries, batch_size=[3], names=["row"], device="cpu")


def step():
    return Step(rows(), ["a", "b", "c"], batch_size=[3])


def lazy():
    return t.lazy_stack([t.TensorDict(x=torch.arange(n), note=str(n)) for n in (2, 3)])


def special():
    return t.TensorDict(
        jagged=torch.nested.nested_tensor([rows()[:1], rows()], layout=torch.jagged),
        unbatched=t.UnbatchedTensor(rows()),
        meta=t.MetaData("cfg"),
        batch_size=[2],
    )


def tagged():
    result = Tagged(x=rows())
    result.tag = "mine"
    return result


# These load with `weights_only=True` too.
CONTAINERS = {
    "plain": plain,
    "locked": lambda: plain().lock_(),
    "row": lambda: plain()[1],
    "lazy": lazy,
    "empty_lazy": lambda: t.LazyStackedTensorDict(batch_size=[3], stack_dim=1),
    "special": special,
    "tensorclass": step,
    "decorated": lambda: Outer(step=step(), y=torch.ones(3), batch_size=[3]),
    "lazy_tensorclass": lambda: t.lazy_stack([step(), step()]),
    "typed": lambda: State(eta=rows(), batch_size=[3]),
    "subclass": tagged,
    "non_tensor": lambda: t.NonTensorData({"a": 1}, batch_size=[2]),
    "non_tensor_stack": lambda: t.NonTensorStack("a", "b"),
    "metadata": lambda: t.MetaData("cfg"),
    "unbatched": lambda: t.UnbatchedTensor(rows(), [5]),
    "consolidated": lambda: plain().consolidate(),
    "consolidated_special": lambda: special().consolidate(),
    "consolidated_tensorclass": lambda: step().consolidate(),
    "shared": lambda: plain().share_memory_(),
    "unnamed_memmap": lambda: plain().memmap(),
    "params": lambda: t.TensorDictParams(gain=torch.ones(2), n={"count": torch.tensor(1)}),
    "state_dict": lambda: dict(plain().state_dict()),
}


def linear(in_key="x", out_key="y", width=2):
    torch.manual_seed(0)
    return tnn.TensorDictModule(nn.Linear(2, width), [in_key], [out_key])


def sampler():
    return tnn.ProbabilisticTensorDictModule(
        ["loc", "scale"],
        ["action"],
        distribution_class=Normal,
        default_interaction_type=tnn.InteractionType.MEAN,
        return_log_prob=True,
    )


def policy():
    split = tnn.TensorDictModule(tnn.NormalParamExtractor(), ["y"], ["loc", "scale"])
    return tnn.ProbabilisticTensorDictSequential(linear(width=4), split, sampler())


def scaled(mapping):
    layer = tnn.AddStateIndependentNormalScale(2, scale_mapping=mapping)
    return tnn.TensorDictModule(layer, ["x"], ["loc", "scale"])


def add_one(data):
    return data.set("y", data["x"] + 1)


MODULES = {
    "module": linear,
    "selecting": lambda: tnn.TensorDictSequential(linear(), linear("y", "z")).select_out_keys("z"),
    "selecting_module": lambda: scaled("exp").select_out_keys("loc"),
    "named_steps": lambda: tnn.TensorDictSequential({"first": linear()}),
    "policy": policy,
    "softplus": lambda: scaled("biased_softplus_1.0"),
    "identity": lambda: scaled("none"),
    "wrapper": lambda: tnn.TensorDictModuleWrapper(linear()),
    "function": lambda: tnn.WrapModule(add_one, in_keys=["x"], out_keys=["y"]),
    "ensemble": lambda: tnn.EnsembleModule(linear(), 2),
    "typed_module": lambda: Mover().as_td_module(),
    "cuda_graph": lambda: tnn.CudaGraphModule(linear()),
}


def raised(action):
    try:
        action()
    except Exception as error:
        return error
    raise AssertionError("It raised nothing.")


OTHERS = {
    "dataclass": lambda: t.from_dataclass(Record(rows())),
    "attrs": lambda: plain().exclude("name", "one").attrs(),
    "column": lambda: step().note,
    "namedtuple": lambda: t.TensorDict(x=rows()).to_namedtuple(),
    "pack_layout": lambda: State(eta=rows(), batch_size=[3]).pack()[1],
    "interaction_type": lambda: tnn.InteractionType.MODE,
    "thread_switch": lambda: tnn.set_interaction_type("mode"),
    "switch": lambda: t.set_list_to_stack(False),
    "public_function": lambda: functools.partial(t.collate, mask_key="mask"),
    "dimension_error": lambda: raised(lambda: plain().unsqueeze(5)),
    "key_error": lambda: raised(lambda: plain().get(1.5)),
    "field_type_error": lambda: raised(lambda: Step("text", ["a"], batch_size=[1])),
    "unknown_field_error": lambda: raised(lambda: step().set("nothing", rows())),
    "damaged_data_error": lambda: t.DamagedDataError("cut short"),
}


def handles(folder, address):
    """Objects whose pickles refer to data elsewhere. Each function stores that data anew."""
    return {
        "mapped": lambda: plain().memmap(f"{folder}/mapped"),
        "mapped_tensor": lambda: t.MemoryMappedTensor.from_tensor(rows(), filename=f"{folder}/x"),
        "hdf5": lambda: plain().to_h5(f"{folder}/data.h5"),
        "zarr": lambda: plain().to_zarr(f"{folder}/data.zarr"),
        "redis": lambda: plain().to_store(**address, td_id="plain"),
        "redis_tensorclass": lambda: step().to_store(**address, td_id="step"),
        "redis_stack": lambda: lazy().to_store(**address, td_id="lazy"),
        "redis_empty": lambda: t.TensorDictStore(**address, batch_size=[3], td_id="empty"),
    }


# Their pytree specs are dumped.
TREES = {"plain": plain, "lazy": lazy, "tensorclass": step, "params": CONTAINERS["params"]}

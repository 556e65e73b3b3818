"""Typed classes inside `torch.compile(fullgraph=True)`."""

from __future__ import annotations

from dataclasses import InitVar, field

import pytest
import torch
from jaxtyping import Float
from torch import Tensor

from tensordict import PerRow, TensorClass, TensorDict, TypedTensorDict, tensorclass, validate


class Rich(TensorClass):
    x: Tensor
    later: Later | None = None
    label: str = "a"
    ones: Tensor = field(default_factory=lambda: torch.ones(2))
    scale: InitVar[float] = 1.0

    def __post_init__(self, scale):
        self.x = self.x * scale


class Later(TensorClass, frozen=True):
    x: Tensor

    def __post_init__(self):
        object.__setattr__(self, "x", self.x.abs())


@tensorclass(autocast=True)
class Cast:
    x: Tensor
    count: int


class Custom(Rich):
    def __init__(self, x):
        super().__init__(x + 1, batch_size=[2])
        self.label = "custom"


class State(TypedTensorDict):
    x: Tensor
    noise: Tensor | None = None


class Cloud(TensorClass, strict=True):
    pos: Float[Tensor, "*batch n"]
    edges: Float[Tensor, "*batch n+1"] | None = None
    name: str = "cloud"
    tags: PerRow[str] = "tag"
    sizes: tuple[int, ...] = (1, 2)


class Checked(TypedTensorDict, strict=True):
    pos: Float[Tensor, "*batch 3"]
    count: int = 2


def assign(x):
    data = Rich(x, batch_size=[2])
    data.x = x + 1
    data.later = Later(-x, batch_size=[2])
    data.label = None
    return data[0].later.x + data.x


def strict_assign(x):
    cloud = Cloud(x, batch_size=[2])
    cloud.edges = torch.cat([x, x[:, :1]], 1)
    return validate(cloud).edges * len(cloud.name)


def strict_stack(x):
    cloud = Cloud(x, batch_size=[2])
    both = torch.stack([cloud, cloud])
    return both[0].pos * len(both.name)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="eager", fullgraph=True, **options)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Rich(x, scale=3.0, batch_size=[2]).clone().x,
        lambda x: Rich(x).ones,
        lambda x: Rich.from_tensordict(TensorDict(x=x, later={"x": -x})).later.x,
        lambda x: Later(-x).replace(x=x - 9).x,
        lambda x: Cast(x, 2.5).count * x,
        lambda x: Custom(x)[0].x,
        lambda x: State(**State(x=x), noise=x, batch_size=[2])[0]["noise"],
        lambda x: Checked(pos=x, batch_size=[2])[0].pos * Checked(pos=x[0]).count,
        lambda x: Checked.from_dict({"pos": x}, batch_size=[2]).pos,
        assign,
        strict_assign,
        strict_stack,
    ],
)
def test_results_equal_eager(function):
    x = torch.arange(6.0).view(2, 3)
    assert torch.equal(compiled(function)(x), function(x))


def test_instances_cross_the_boundary():
    def step(cloud, fixed):
        return Cloud(cloud.pos + fixed.x, tags=cloud.tags, batch_size=cloud.batch_size), Later(
            -fixed.x
        )

    graphs = []
    torch.compiler.reset()
    step = torch.compile(
        step, backend=lambda graph, _: graphs.append(graph) or graph.forward, fullgraph=True
    )
    for tag in "abc":
        cloud, fixed = step(
            Cloud(torch.zeros(2, 3), tags=[tag, "z"], batch_size=[2]), Later(torch.ones(3))
        )
        assert cloud.tags.tolist() == [tag, "z"] and cloud.pos.all() and fixed.is_locked
    assert len(graphs) == 1


def test_a_strict_check_fails_in_compiled_code_too():
    with pytest.raises(Exception, match=r"Checked\.pos"):
        compiled(lambda x: Checked(pos=x, batch_size=[2]).pos)(torch.zeros(2, 4))


def test_strict_checks_do_not_pin_a_dynamic_size():
    graphs = []
    torch.compiler.reset()
    build = torch.compile(
        lambda x: Cloud(x, torch.cat([x, x[:, :1]], 1), batch_size=x.shape[:1]).edges,
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
        fullgraph=True,
        dynamic=True,
    )
    assert [build(torch.zeros(n, n + 5)).shape[1] for n in (2, 3, 4)] == [8, 9, 10]
    assert len(graphs) == 1


class Tagged(TensorClass, strict=True):
    x: Tensor
    tag: PerRow[str]


def test_a_column_with_one_value_is_passed_on_without_recompiling():
    torch._dynamo.reset()
    graphs = []
    step = torch.compile(
        lambda old: Tagged(old.x + 1, old.tag, batch_size=old.batch_size),
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
        fullgraph=True,
    )
    for tag in "abc":
        assert step(Tagged(torch.zeros(2), tag, batch_size=[2])).tag == [tag, tag]
    assert len(graphs) == 1


def test_a_new_value_of_a_column_is_checked_while_tracing():
    build = torch.compile(lambda x: Tagged(x + 1, 3), backend="eager")
    with pytest.raises(TypeError, match="the int 3"):
        build(torch.zeros(2))


def test_plain_strings_that_a_graph_stacked_are_refused_when_read():
    class Unit(TensorClass, strict=True):
        x: Tensor
        name: str

    stack = torch.compile(lambda a, b: torch.stack([a, b]), backend="eager", fullgraph=True)
    stacked = stack(Unit(torch.zeros(1), "m"), Unit(torch.zeros(1), "km"))
    with pytest.raises(TypeError, match="PerRow"):
        _ = stacked.name

"""Operations trace with fullgraph=True, and give what they give in eager mode."""

import dataclasses

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tensordict import (
    NonTensorData,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    UnbatchedTensor,
    maybe_dense_stack,
)
from tests.containers import KINDS, check, features, ids, sample
from tests.contract import OPERATIONS, ROWS

CONTAINERS = ["dense", "tensorclass", "typed"]
STATIC_INDICES = [0, -1, slice(1, 3), None, ..., (1, 2), (..., None, 0), [2, 0], ([0, 2], [1, 0])]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture(params=CONTAINERS)
def make(request):
    return lambda rows: KINDS[request.param](sample(rows))


class Counter:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return graph.forward


def compiled(function, backend="eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def test_contract_operations(make):
    box = make(ROWS)
    results = compiled(lambda t: {name: run(t) for name, run in OPERATIONS.items()})(box)
    for name, result in results.items():
        assert type(result) is type(box), name
        check(result, OPERATIONS[name](ROWS))


def test_reading_rows(make):
    tensors = [torch.tensor(1), torch.tensor([[0, 1], [3, 2]]), ROWS % 2 == 0]
    indices = STATIC_INDICES + tensors
    results = compiled(lambda t: [t[index] for index in indices])(make(ROWS))
    for result, index in zip(results, indices, strict=True):
        check(result, ROWS[index])


@pytest.mark.parametrize("index", [1, slice(1, 3), torch.tensor([3, 0])], ids=str)
def test_writing_rows(make, index):
    box, expected = make(ROWS), ROWS.clone()
    expected[index] = new = ids(*ROWS[index].shape, start=100)
    compiled(lambda t, value: t.__setitem__(index, value))(box, make(new))
    check(box, expected)


def test_keys_and_writes(make):
    def step(t):
        t.set("extra", t.get("x").sum(-1)).update({"inner": {"y": t.get("id") * 1.5}})
        t.set_("x", t.get("x") + 1).update_(t.select("id").apply(lambda leaf: leaf + 1))
        listed = [leaf.sum() for key, leaf in t.items(True, True) if key in t.keys(True)]
        kept = t.replace(extra=t.pop("extra")).exclude("label").to(torch.float64) * 2
        return (
            kept.to_tensordict().flatten_keys().unflatten_keys().lock_(),
            listed,
            t.to_dict()["id"],
        )

    eager, traced = make(ROWS), make(ROWS)
    expected, result = step(eager), compiled(step)(traced)
    assert (result[0] == expected[0]).all() and result[0].is_locked and (eager == traced).all()
    torch.testing.assert_close(result[1:], expected[1:])


def test_blocks(make):
    def step(t):
        with t.to(torch.float64) as wide, wide.view(-1) as flat:
            flat.set("extra", flat.get("id") * 2)
        return t.get("extra")

    assert torch.equal(compiled(step)(make(ROWS)), ROWS * 2.0 + torch.zeros(()).double())


def test_construction():
    class Point(TensorClass):
        xy: Tensor
        weight: Tensor | None = None
        scale: Tensor = dataclasses.field(default_factory=lambda: torch.ones(4))
        name: str = "origin"

        def __post_init__(self):
            if self.weight is None:
                self.weight = self.xy.sum(-1)

    class State(TypedTensorDict):
        point: Point
        count: Tensor

    def build(xy):
        state = State(point=Point(xy, batch_size=[4]), count=xy[:, 0], batch_size=[4])
        state.count = state.count + 1
        return TensorDict({"state": state, ("n", "xy"): xy, "s": "text"}, [4], "cpu", ["t"])[1:]

    xy = features(ids(4))
    assert (compiled(build)(xy) == build(xy)).all()


def test_five_batch_sizes_make_at_most_two_graphs(make):
    def step(t):
        joined = torch.cat([t[1:].clone(), t[:1]]).to(torch.float64)
        return torch.stack([joined, joined + 1]).reshape(-1).apply(torch.abs)

    counter = Counter()
    run = compiled(step, counter)
    for size in (3, 4, 7, 9, 12):
        assert (run(make(ids(size))) == step(make(ids(size)))).all()
    assert counter.graphs <= 2


@pytest.mark.parametrize("per_row", [False, True])
def test_unread_strings_cause_no_recompilation(make, per_row):
    def step(t, other):
        return torch.stack([t.to(torch.float64)[1:].clone(), other[:2].double()]).flip((0,))

    counter = Counter()
    run = compiled(step, counter)
    for start in range(0, 60, 10):
        first, second = make(ids(3, start=start)), make(ids(3, start=start + 5))
        if not per_row:
            first.set("label", NonTensorData(f"a{start}")), second.set("label", f"b{start}")
        assert (run(first, second) == step(first, second)).all()
    assert counter.graphs == 1


def test_strings_can_be_read(make):
    box = make(ids(3)).set("label", "same")
    assert compiled(lambda t: t[1:].get_non_tensor("label") + "!")(box) == "same!"
    assert compiled(lambda t: t.get_non_tensor("label")[1])(make(ids(3))) == "r1"
    assert compiled(lambda t: t[2].get_non_tensor("label"))(make(ids(3))) == "r2"


def test_result_keeps_its_strings_when_the_input_is_written_to(make):
    box = make(ids(3))
    result = compiled(lambda t: t[[2, 2, 0]])(box)
    box[2] = make(torch.tensor(7))
    result[0] = make(torch.tensor(9))
    check(result, torch.tensor([9, 2, 0]))
    check(box, torch.tensor([0, 1, 7]))


def test_strings_are_written_through_views(make):
    def step(t, row):
        t[1:][0] = row
        return t[2:]

    box = make(ids(4))
    view = compiled(step)(box, make(torch.tensor(7)))
    view[1] = make(torch.tensor(9))
    check(box, torch.tensor([0, 7, 2, 9]))


def test_shifting_splitting_and_renaming_with_dynamic_sizes():
    def step(t):
        t[1:] = t[:-1]
        return t.tensor_split(2)[0].rename_keys({("inner", "y"): "y"})

    run = compiled(step)
    for size in (4, 6):
        traced, eager = run(sample(ids(size))), step(sample(ids(size)))
        assert traced.sorted_keys == eager.sorted_keys and (traced == eager).all()


def test_unbatched_tensors():
    def step(t):
        return maybe_dense_stack([t, t]).set("new", UnbatchedTensor(torch.ones(5)))[0, 1:]

    result = compiled(step)(TensorDict(a=ids(4), u=UnbatchedTensor(ids(7)), batch_size=[4]))
    assert result["u"].batch_size == result["new"].batch_size == (3,)
    assert result["u"].tolist() == list(range(7))


def test_one_string_survives_a_concatenation(make):
    first, second = (make(ids(2)).set("label", "".join("ab")) for _ in range(2))
    joined = compiled(lambda parts: torch.cat(parts))([first, second])
    assert joined.get_non_tensor("label") == "ab"


def test_inductor():
    def step(t):
        t = torch.cat([t, t.flip((0,))]).reshape(2, -1)[:, 1:]
        return t.replace(x=t.x * 1.0)

    box = KINDS["tensorclass"](sample(ids(3)))
    check(compiled(step, "inductor")(box), torch.tensor([[1, 2], [1, 0]]))


def squash(container):
    return container.apply(torch.tanh)


region = torch.compiler.nested_compile_region(lambda container: squash(container))

# Each gives the same as two calls of `squash`.
HIGHER_ORDER = {
    "checkpoint": lambda c: checkpoint(squash, squash(c), use_reentrant=False),
    "region": lambda c: region(region(c)),
    "cond": lambda c: torch.cond(c.get("x").sum() > 0, squash, torch.neg, (squash(c),)),
    "while_loop": lambda c: torch.while_loop(
        lambda turn, _: turn < 2, lambda turn, c: (turn + 1, squash(c)), (torch.tensor(0), c)
    )[1],
}


class Signal(TensorClass):
    x: Tensor
    unit: str


@pytest.mark.parametrize("name", HIGHER_ORDER)
def test_containers_pass_through_higher_order_operators(name):
    def signals(size):
        x = torch.rand(size, 3)
        return TensorDict(x=x, inner=Signal(x + 1, "m", batch_size=[size]), batch_size=[size])

    torch.compiler.reset()
    compiled = torch.compile(HIGHER_ORDER[name], backend="eager", fullgraph=True)
    labelled = signals(2).set("label", ["a", "b"])
    for td in (labelled, signals(4), signals(5)):
        result = compiled(td)
        assert (result == squash(squash(td))).all() and result.batch_size == td.batch_size
        assert type(result["inner"]) is Signal


def graphs_of(function, arguments):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(function, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    return [compiled(argument) for argument in arguments], len(graphs)


def test_a_batch_size_given_as_one_int_stays_dynamic():
    sizes = range(2, 6)
    results, count = graphs_of(
        lambda x: TensorDict(x=x * 2, batch_size=x.shape[0]), map(torch.ones, sizes)
    )
    assert [len(result) for result in results] == list(sizes) and count == 2


def test_keys_that_are_not_read_cause_no_recompile():
    def step(td):
        td.set_("x", td["x"] + td.get(("n", "y")))
        return td.select("x").get("x")

    def holding(extra):
        return TensorDict(
            {"x": torch.ones(2), "n": {"y": torch.ones(2)}, extra: torch.ones(2)}, [2]
        )

    results, count = graphs_of(step, map(holding, "abc"))
    assert [result.tolist() for result in results] == [[2, 2]] * 3 and count == 1

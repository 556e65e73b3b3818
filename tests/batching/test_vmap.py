import subprocess
import sys

import pytest
import torch
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

from tensordict import NonTensorStack, TensorDict, UnbatchedTensor, lazy_stack
from tests.batching.helpers import Card, Prob, dense_class, hand, strings
from tests.containers import KINDS, check, ids, sample


def same(value):
    return value


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(("source", "target"), [(0, 0), (1, 0), (0, 2), (-1, 1), (1, -1), (-3, -2)])
def test_dimensions_move_as_those_of_a_tensor(make, source, target, chunk_size):
    rows = ids(3, 2, 4)
    container = make(rows)
    result = vmap(same, source, target, chunk_size=chunk_size)(container)
    check(result, rows.movedim(source, target))
    assert dense_class(result) is dense_class(container)


def test_nested_maps_with_indexing_between(make):
    rows = ids(3, 2, 4)

    def inner(row):
        assert row.batch_size == (row.get("id").shape[0],)
        return row[[2, 0]]

    result = vmap(vmap(inner, 0, 1), 1, 0)(make(rows))
    check(result, rows[..., [2, 0]].permute(1, 2, 0))


def test_strings_follow_a_stack_made_inside(make):
    first, second = ids(3, 2), ids(3, 2, start=10)
    result = vmap(lambda a, b: torch.stack([a, b]), chunk_size=2)(make(first), make(second))
    check(result, torch.stack([first, second], 1))


def test_an_unmapped_container_is_expanded_and_not_changed(make):
    container = make(ids(2))

    def write(row, offset):
        row.set("extra", offset.expand(2))
        return row

    result = vmap(write, (None, 0))(container, torch.arange(3.0))
    check(result, ids(2).expand(3, 2))
    assert result.get("extra").tolist() == [[0, 0], [1, 1], [2, 2]]
    assert container.get("extra") is None


@pytest.mark.parametrize("target", [1, -1])
def test_what_does_not_depend_on_the_rows_is_expanded_along_out_dims(make, target):
    container = make(ids(2))
    result = vmap(lambda _: container, out_dims=target, chunk_size=1)(torch.ones(2))
    check(result, ids(2, 1).expand(2, 2))
    nested = vmap(lambda row: vmap(lambda _: row, out_dims=target)(torch.ones(2)))(make(ids(3, 2)))
    check(nested, ids(3, 2, 1).expand(3, 2, 2))


def test_containers_inside_other_arguments_and_results():
    def swap(data, scale, *, shift):
        return {"cards": data["cards"], "n": data["n"] * scale + shift}, hand(7)

    mapped = vmap(swap, ({"cards": 0, "n": 1}, None), (0, None))
    result, constant = mapped({"cards": hand(1, 2), "n": torch.ones(3, 2)}, 2, shift=1)
    assert result["cards"].label == ["c1", "c2"]
    assert torch.equal(result["n"], torch.full((2, 3), 3.0))
    assert constant.label == ["c7"]


def test_a_container_made_inside_gains_the_dimension():
    build = vmap(lambda x: TensorDict(x=x, note="n", batch_size=[2], names=["a"]), out_dims=(1,))
    result = build(torch.ones(3, 2, 5))
    assert (result.batch_size, result.names, result["note"]) == ((2, 3), ["a", None], "n")
    assert result["x"].shape == (2, 3, 5)


def test_names_and_device_stay_with_their_dimensions():
    td = TensorDict(x=torch.ones(2, 3), batch_size=[2, 3], names=["a", "b"], device="cpu")
    result = vmap(same)(td)
    assert (result.names, result.device) == ([None, "b"], torch.device("cpu"))


def test_a_string_can_be_passed_on_but_not_read():
    doubled = vmap(lambda card: Card(rank=card.rank * 2, label=card.label))(hand(1, 2))
    assert (doubled.rank.tolist(), doubled.label) == ([2, 4], ["c1", "c2"])
    with pytest.raises(RuntimeError, match="passed on but not read"):
        vmap(lambda card: card.rank * (card.label == "c1"))(hand(1, 2))


def test_a_string_that_is_the_same_in_all_rows_can_be_read():
    card = Card(rank=torch.ones(2), label="abc", batch_size=[2])
    assert vmap(lambda c: c.rank * len(c.label))(card).tolist() == [3, 3]
    pair = torch.stack([card, Card(rank=torch.ones(2), label="d", batch_size=[2])])
    assert vmap(lambda c: c.rank * len(c[1].label), 1)(pair).tolist() == [[1, 1], [1, 1]]


def test_the_strings_of_the_result_are_its_own():
    cards = hand(1, 2)
    result = vmap(same)(cards)
    result[0] = hand(5)[0]
    cards[1] = hand(6)[0]
    assert (strings(cards, "label"), strings(result, "label")) == (["c1", "c6"], ["c5", "c2"])


def test_containers_without_tensors_or_without_a_batch_size():
    assert vmap(same, 1)(TensorDict(batch_size=[2, 3])).batch_size == (3, 2)
    assert vmap(same)(NonTensorStack("a", "b")).tolist() == ["a", "b"]
    loose = TensorDict(x=torch.ones(3, 2), tags=["a", "b"])
    assert vmap(lambda td: td["x"].sum() * len(td["tags"]))(loose).tolist() == [4, 4, 4]


def test_an_unbatched_tensor_is_whole_in_each_row():
    td = TensorDict(x=torch.ones(3), table=UnbatchedTensor(torch.arange(5.0)), batch_size=[3])
    result = vmap(
        lambda row: row.set("x", row["x"] * row["table"].as_subclass(torch.Tensor).sum())
    )(td)
    assert result["x"].tolist() == [10, 10, 10]
    assert (result["table"].shape, result["table"].batch_size) == ((5,), (3,))


def test_an_unbatched_argument_or_result_gains_no_dimension():
    td = TensorDict(x=torch.ones(2, 3), table=UnbatchedTensor(torch.ones(5)), batch_size=[2, 3])
    table, x = vmap(lambda row: (row["table"] * 2, row["x"]), out_dims=1)(td)
    assert (type(table), table.tolist(), x.shape) == (UnbatchedTensor, [2] * 5, (3, 2))
    assert vmap(vmap(lambda row: row["table"]))(td).shape == (5,)
    assert vmap(lambda x, table: x.sum() * table)(td["x"], td["table"]).tolist() == [[3] * 5] * 2
    slopes = grad(lambda td: td["x"].sum() + td["table"].sum())(td)
    assert slopes["table"].untyped_storage().nbytes() > 0 and slopes["table"].sum() == 5


@pytest.mark.parametrize("chunk_size", [None, 1])
@pytest.mark.parametrize("dim", [0, 1])
def test_unlike_members_are_mapped_by_what_they_share(dim, chunk_size):
    members = [
        TensorDict(own=torch.ones(4, n), x=torch.ones(4) * n, batch_size=[4]) for n in (2, 5)
    ]
    members[0]["only"] = torch.ones(4)
    agents = lazy_stack(members, dim)
    result = vmap(lambda row: row.set("y", row["x"] + 1), dim, dim, chunk_size=chunk_size)(agents)
    first, second = result.unbind(dim)
    assert (first["y"][0], second["y"][0], second["own"].shape) == (3, 6, (4, 5))
    assert "only" in first and "only" not in second and "y" not in agents
    with pytest.raises(KeyError, match="own"):
        vmap(lambda row: row["own"], dim)(agents)


def test_the_name_of_a_function_does_not_matter():
    def push_jvp(row):
        return row

    assert vmap(push_jvp)(sample(ids(3, 2))).batch_size == (3, 2)


def test_members_of_different_shapes_stay_lazy():
    members = [TensorDict(x=torch.ones(3, n), batch_size=[3]) for n in (1, 2)]
    result = vmap(lambda row: row * 2)(lazy_stack(members, 1))
    assert [m["x"].tolist() for m in result.tensordicts] == [[[2]] * 3, [[2, 2]] * 3]


def test_bad_dimensions_and_sizes_are_refused():
    td = sample(ids(3))
    with pytest.raises(ValueError, match=r"out of range for batch size \[3\]"):
        vmap(same, 1)(td)
    with pytest.raises(IndexError, match="out of range for batch size"):
        vmap(same, 0, 1)(td)
    with pytest.raises(ValueError, match="same size in the mapped dimension"):
        vmap(lambda a, b: b)(td, torch.ones(2))
    with pytest.raises(ValueError, match=r"vmap\(same.*not compatible"):
        vmap(same, (0, 0))(td)
    with pytest.raises(ValueError, match="out_dim is None"):
        vmap(same, 0, None)(td)


def test_programs_without_containers_see_torch_as_it_is():
    x = torch.arange(6.0).view(2, 3)
    result = vmap(lambda d: {"y": d["x"] * 2}, out_dims=-1)({"x": x})
    assert torch.equal(result["y"], x.T * 2)
    with pytest.raises(ValueError, match=r"vmap\(same, in_dims=5"):
        vmap(same, 5)(x)
    graphs = []
    compiled = torch.compile(
        vmap(torch.sum), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    assert compiled(x).tolist() == [3, 12] and len(graphs) == 1


def test_importing_does_not_load_dynamo():
    code = "import sys, tensordict; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("kind", ["dense", "tensorclass", "typed"])
def test_compiled_maps_keep_strings_and_do_not_specialise_on_them(kind):
    torch.compiler.reset()
    graphs = []
    mapped = vmap(vmap(same), 1, 0, chunk_size=2)
    compiled = torch.compile(mapped, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for start in (0, 10, 20):
        rows = ids(2, 3, start=start)
        check(compiled(KINDS[kind](sample(rows))), rows.T)
    assert len(graphs) == 1


def cubes(card):
    return (card.rank**3).sum()


def test_grad_and_per_row_grad():
    cards = hand(1, 2, 3)
    compiled = torch.compile(vmap(grad(cubes)), backend="eager", fullgraph=True)
    for transform in (grad(cubes), vmap(grad(cubes)), jacrev(cubes), jacfwd(cubes), compiled):
        slopes = transform(cards)
        assert (type(slopes), slopes.batch_size) == (Card, (3,))
        assert (slopes.rank.tolist(), slopes.label) == ([3, 12, 27], ["c1", "c2", "c3"])


@pytest.mark.parametrize("jacobian", [jacrev, jacfwd])
@pytest.mark.parametrize("ranks", [torch.tensor([1.0, 2.0]), torch.arange(6.0).view(2, 3)])
def test_jacobians_agree_with_those_of_tensors(jacobian, ranks):
    def cards(x):
        return Card(rank=x, label=["a", "b"], batch_size=[2])

    expected = jacobian(torch.square)(ranks)
    assert torch.equal(jacobian(lambda c: c.rank.square())(cards(ranks)).rank, expected)
    result = jacobian(lambda x: cards(x.square()))(ranks)
    assert torch.equal(result.rank, expected) and result.label == ["a", "b"]
    blocks = jacobian(lambda td: td * td)(TensorDict(x=ranks, batch_size=[2]))
    assert torch.equal(blocks["x", "x"], expected)


def test_leading_dimensions_of_a_jacobian_join_the_batch_size():
    result = jacrev(lambda c: torch.stack([c.rank.sum(), c.rank.prod()]))(hand(1, 2, 3))
    assert result.batch_size == (2, 3)
    assert result.label == [["c1", "c2", "c3"]] * 2


def test_other_transforms():
    td = TensorDict(x=torch.tensor([1.0, 2.0]), batch_size=[2])
    assert jvp(lambda t: t * t, (td,), (td,))[1]["x"].tolist() == [2, 8]
    assert vjp(lambda t: t * t, td)[1](td)[0]["x"].tolist() == [2, 8]
    assert hessian(lambda t: (t["x"] ** 3).sum())(td)["x", "x"].tolist() == [[6, 0], [0, 12]]


def test_post_init_does_not_change_a_gradient():
    prob = Prob(p=torch.tensor([0.5]), batch_size=[1])
    for transform in (grad, jacrev):
        assert transform(lambda q: -4 * q.p.sum())(prob).p.tolist() == [-4]


def test_a_gradient_is_unbatched_only_where_its_input_is():
    td = TensorDict(x=torch.ones(2), table=UnbatchedTensor(torch.ones(5)), batch_size=[2])
    slopes = grad(lambda td: td["x"].sum())(td)
    assert (type(slopes["x"]), type(slopes["table"])) == (torch.Tensor, UnbatchedTensor)

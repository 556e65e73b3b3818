import io

import pytest
import torch
from torch.utils import _pytree as pytree

from tensordict import NonTensorData, TensorDict, UnbatchedTensor, lazy_stack
from tensordict._api.protocols import containers_as_leaves
from tests.batching.helpers import LINE_CLASSES, Card, hand, jagged, rows_of
from tests.containers import KINDS, check, ids, labels, sample


def grid():
    inner = TensorDict(y=torch.ones(3, 4, 2, 5), batch_size=[3, 4, 2])
    entries = dict(x=torch.ones(3, 4, 6), inner=inner, note="n", notes={"a": "b"})
    return TensorDict(entries, [3, 4], names=["p", "q"])


def test_round_trip(make):
    container = make(ids(2, 3))
    leaves, spec = pytree.tree_flatten(container)
    assert all(type(leaf) is torch.Tensor for leaf in leaves)
    for known in (spec, pytree.treespec_loads(pytree.treespec_dumps(spec))):
        rebuilt = pytree.tree_unflatten(leaves, known)
        assert type(rebuilt) is type(container) and known == spec
        check(rebuilt, ids(2, 3))


def test_key_paths_lead_to_the_leaves(make):
    container = make(ids(2))
    for path, leaf in pytree.tree_leaves_with_path(container):
        assert torch.equal(pytree.key_get(container, path), leaf)


def test_key_paths_of_a_class_are_those_of_a_dict():
    (path, _), *_ = pytree.tree_leaves_with_path(hand(1))
    assert pytree.keystr(path) == "['rank']" and path in {(pytree.MappingKey("rank"),)}


@pytest.mark.parametrize(
    ("function", "outer", "inner"),
    [
        (lambda t: t * 2, (3, 4), (3, 4, 2)),
        (lambda t: t[0], (4,), (4, 2)),
        (lambda t: t[:2], (2, 4), (2, 4, 2)),
        (lambda t: t[None], (1, 3, 4), (1, 3, 4, 2)),
        (lambda t: t.flatten(0, 1), (12,), (12, 2)),
        (lambda t: t.sum(1), (3,), (3, 2)),
        (lambda t: t.sum(-1), (3, 4), (3, 4, 2)),
        (lambda t: t.flatten(1), (3,), (3,)),
        (lambda t: t.sum(), (), ()),
    ],
)
def test_the_batch_size_follows_the_leaves(function, outer, inner):
    result = pytree.tree_map(function, grid())
    assert (result.batch_size, result["inner"].batch_size) == (outer, inner)
    assert result["notes"].batch_size == result.get("note").batch_size == outer
    assert (result["note"], list(result.keys())) == ("n", list(grid().keys()))


def test_names_and_device_are_kept_while_they_hold():
    td = grid().to("cpu")
    assert pytree.tree_map(lambda t: t[:2], td).names == ["p", "q"]
    assert pytree.tree_map(lambda t: t.transpose(0, 1), td).names == [None, None]
    assert pytree.tree_map(lambda t: t[0], td).names == [None]
    assert pytree.tree_map(torch.clone, td).device == torch.device("cpu")
    assert pytree.tree_map(lambda t: t.to("meta"), td).device is None


def test_containers_of_different_sizes_map_together():
    assert pytree.tree_map(lambda *ts: torch.cat(ts), grid(), grid()[:2]).batch_size == (5, 4)


def test_per_row_strings_are_never_put_beside_other_rows():
    leaves, spec = pytree.tree_flatten(hand(1, 2, 3))
    with pytest.raises(RuntimeError, match="per-row values at key 'label'"):
        spec.unflatten([leaf[1:] for leaf in leaves])
    with pytest.raises(RuntimeError, match="per-row values at key 'label'"):
        pytree.tree_map(lambda t: t.topk(2).values, hand(1, 2, 3))
    with pytest.raises(ValueError, match="context mismatch"):
        pytree.tree_map(torch.add, hand(1, 2), hand(2, 1))
    assert pytree.tree_map(torch.add, hand(1, 2), hand(1, 2)).label == ["c1", "c2"]
    assert pytree.tree_map(lambda t: t[None], hand(1, 2)).label == [["c1", "c2"]]
    assert pytree.tree_map(lambda t: t[None], hand(1, 2)[0]).label == "c1"


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t[0],
        lambda t: t[1:],
        lambda t: t[torch.tensor([2, 0, 1])],
        lambda t: t[:, [1, 1, 0]] * 1,
        lambda t: t.flip(0),
        lambda t: t.flatten(0, 1),
        lambda t: t.transpose(0, 1),
        lambda t: torch.cat([t, t[:1]]),
        lambda t: torch.stack([t, t.flip(1)]),
        lambda t: t.clone().mul_(1),
    ],
)
def test_tree_map_moves_per_row_values_with_their_rows(function):
    rows = ids(3, 2)
    td = sample(rows).set("only", TensorDict(label=labels(rows), batch_size=[3, 2]))
    result = pytree.tree_map(function, {"td": td})["td"]
    check(result, function(rows))
    assert result["only"].get("label").tolist() == labels(function(rows))
    assert pytree.tree_map(function, td.get("label")).tolist() == labels(function(rows))


def test_tree_map_over_features_leaves_per_row_values_alone():
    cards = Card(rank=torch.ones(2, 2), label=["a", "b"], batch_size=[2])
    for function in (lambda t: t.flip(-1), lambda t: t[..., [1, 0]], lambda t: t[..., 0]):
        assert pytree.tree_map(function, cards).label == ["a", "b"]
    assert pytree.tree_map(lambda *ts: torch.cat(ts), cards, cards).label == ["a", "b"] * 2
    seen = []
    pytree.tree_map(seen.append, cards)
    assert len(seen) == 1


def test_the_result_has_strings_of_its_own():
    cards = hand(1, 2)
    pytree.tree_map(torch.clone, cards)[0] = hand(5)[0]
    assert cards.label == ["c1", "c2"]


@pytest.mark.parametrize("cls", LINE_CLASSES[1:])
def test_structure_does_not_depend_on_the_order_of_keywords(cls):
    one, two = torch.tensor(1), torch.tensor(2)
    first = cls(words=one, score=two, text="t")
    others = [
        cls(text="t", score=two, words=one),
        cls.from_tensordict(TensorDict(score=two, text="t", words=one)),
    ]
    for other in others:
        assert pytree.tree_structure(other) == pytree.tree_structure(first)
        assert pytree.tree_leaves(other) == [1, 2]
    assert pytree.tree_structure(first) != pytree.tree_structure(first.exclude("score"))


def test_leaves_need_not_be_tensors(make):
    container = make(ids(2))
    shapes = pytree.tree_map(lambda t: str(t.dtype), container)
    assert pytree.tree_leaves(shapes) == [str(t.dtype) for t in pytree.tree_leaves(container)]
    assert pytree.tree_structure(shapes) == pytree.tree_structure(container)
    assert "id" in repr(shapes) and "id" in repr(pytree.tree_structure(container))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_special_entries():
    strided = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    td = TensorDict(j=jagged(1, 2), s=strided, u=UnbatchedTensor(torch.ones(5)), batch_size=[2])
    result = pytree.tree_map(torch.clone, td)
    assert result.batch_size == (2,) and rows_of(result["j"]) == rows_of(td["j"])
    plain = pytree.tree_map(lambda t: torch.ones(t.shape), td.select("u"))
    assert isinstance(plain["u"], UnbatchedTensor) and plain.batch_size == (2,)
    assert pytree.tree_map(torch.clone, NonTensorData("a", batch_size=[2])).tolist() == ["a", "a"]


def test_a_lazy_stack_needs_containers_as_members():
    stack = lazy_stack([TensorDict(x=1)])
    with pytest.raises(TypeError, match="holds containers"):
        pytree.tree_map(lambda _: 0, stack, is_leaf=lambda node: type(node) is TensorDict)


def test_subclasses_keep_their_class():
    class Mine(TensorDict):
        pass

    assert type(pytree.tree_map(torch.clone, Mine(x=1))) is Mine


def test_containers_can_be_made_leaves():
    td = grid()
    with containers_as_leaves():
        assert pytree.tree_leaves([td])[0] is td
    assert len(pytree.tree_leaves([td])) == 2


class Doubler(torch.nn.Module):
    def forward(self, cards):
        inner = TensorDict(twice=cards.rank * 2, batch_size=cards.batch_size)
        return TensorDict(cards=cards, inner=inner, batch_size=cards.batch_size)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(strict):
    def cards(n):
        return Card(rank=torch.ones(n, 2), label="c", batch_size=[n])

    sizes = ([{0: torch.export.Dim("batch")}],)
    program = torch.export.export(Doubler(), (cards(3),), dynamic_shapes=sizes, strict=strict)
    result = program.module()(cards(5))
    assert result.batch_size == result["inner"].batch_size == result["cards"].batch_size == (5,)
    assert result["cards"].label == "c" and result["inner", "twice"].sum() == 20


class Identity(torch.nn.Module):
    def forward(self, container):
        return container.clone()


@pytest.mark.parametrize("kind", ["dense", "lazy", "tensorclass", "typed"])
def test_an_exported_program_can_be_saved(kind):
    container, file = KINDS[kind](sample(ids(2))), io.BytesIO()
    torch.export.save(torch.export.export(Identity(), (container,)), file)
    result = torch.export.load(file).module()(container)
    assert type(result) is type(container)
    check(result, ids(2))

import pytest
import torch
from torch.nn import functional

from tensordict import (
    NonTensorStack,
    PerRow,
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
    pad,
    pad_sequence,
    unpad_sequence,
)
from tests.batching.helpers import LINE_CLASSES, Card, Prob, dense_class, jagged, lines, strings
from tests.containers import check, ids, labels, sample


@pytest.mark.parametrize("options", [{}, dict(inplace=True), dict(inplace=True, safe=False)])
@pytest.mark.parametrize("sizes", [(1, 2, 0, 1), (0, 0, 2, 0), (-1, 1, 1, -1), (0, 0, 0, 0)])
def test_pad_agrees_with_torch(make, sizes, options):
    rows = ids(2, 3)
    container = make(rows)
    result = pad(container, sizes, -1, **options)
    expected = functional.pad(rows, sizes[2:] + sizes[:2], value=-1)
    assert (result is container) == bool(options) and dense_class(result) is dense_class(container)
    assert result.batch_size == result.get("inner").batch_size == expected.shape
    assert torch.equal(result.get("id"), expected)
    assert (result.get("x")[expected < 0] == -1).all()
    blanked = [[None if label == "r-1" else label for label in row] for row in labels(expected)]
    assert strings(result, "label") == blanked


def test_pad_keeps_names_shared_values_and_unbatched_tensors():
    td = TensorDict(s="s", u=UnbatchedTensor(torch.ones(5)), batch_size=[2], names=["a"])
    result = td.pad([0, 1])
    assert (result.names, result["s"]) == (["a"], ["s", "s", None])
    assert (result["u"].shape, result["u"].batch_size) == ((5,), (3,))
    assert td.pad([0, -1])["s"] == "s"
    assert NonTensorStack("a").pad([1, 0]).tolist() == [None, "a"]


def test_pad_keeps_a_ragged_stack_lazy():
    inner = [lazy_stack([TensorDict(x=torch.ones(n), u=UnbatchedTensor(ids(3)))]) for n in (1, 2)]
    result = lazy_stack(inner).pad([0, 1, 1, 0], 5)
    rows = [[x.tolist() for x in row] for row in result.get("x", as_list=True)]
    assert rows == [[[5], [1]], [[5, 5], [1, 1]], [[5, 5], [5, 5]]]


@pytest.mark.parametrize("sizes", [[1], [0, 0, 0, 0, 1, 1], [-2, -1]])
def test_bad_sizes(sizes):
    with pytest.raises(RuntimeError, match="pad_size"):
        sample(ids(2, 3)).pad(sizes)


def test_a_refused_pad_changes_nothing(make):
    container = make(ids(2, 3))
    container.set("extra", ids(2, 3).byte())
    with pytest.raises(RuntimeError, match="'extra' with -1"):
        container.pad([1, 1, 1, 1], -1, inplace=True)
    with pytest.raises(RuntimeError, match="locked"):
        container.lock_().pad([1, 1], inplace=True)
    check(container, ids(2, 3))


def test_what_cannot_be_padded():
    with pytest.raises(RuntimeError, match="to_padded_tensor"):
        TensorDict(x=jagged(1, 2), batch_size=[2]).pad([0, 1])
    with pytest.raises(TypeError, match="takes a container"):
        pad(torch.ones(2), [0, 1])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dim", [0, 1])
def test_padding_a_batch_dimension_and_undoing_it(make, side, dim):
    parts = [ids(n, 2, start=10 * n).movedim(0, dim) for n in (1, 3)]
    samples = [make(part) for part in parts]
    batch = pad_sequence(samples, dim, -1, padding_side=side)
    assert type(batch) is dense_class(samples[0]) and batch.batch_size == (2, *parts[1].shape)
    real = batch.get("id") >= 0
    assert real[0].movedim(dim, 0)[:, 0].tolist() == [side == "right", False, side == "left"]
    check(batch[real], torch.cat([part.flatten() for part in parts]))
    assert strings(batch[~real], "label") == [None] * 4
    restored = unpad_sequence(batch, real.any(2 - dim), pad_dim=dim)
    for at, part in enumerate(parts):
        check(restored[at], part)


def test_masks_of_a_batch_dimension_have_the_batch_size():
    parts = [ids(2, 1), ids(2, 3)]
    batch = pad_sequence(
        [sample(part).refine_names("a", "b") for part in parts], 1, return_mask=True
    )
    assert batch.names == [None, "a", "b"]
    assert batch["masks", "inner", "y"].tolist() == [[[True, False, False]] * 2, [[True] * 3] * 2]
    restored = unpad_sequence(batch, pad_dim=1)
    check(restored[0], parts[0])
    assert "masks" not in restored[0] and restored[0].names == ["a", "b"]


@pytest.mark.parametrize("cls", LINE_CLASSES)
@pytest.mark.parametrize("dim", [0, -1])
def test_scalars_and_masks_in_every_class(cls, dim):
    batch = pad_sequence(lines(cls, 2, 0, 3), dim, return_mask=True, padding_side="left")
    assert type(batch) is cls and batch.get("words").tolist() == [[0, 0, 1], [0, 0, 0], [0, 1, 2]]
    assert batch.get(("masks", "words")).tolist() == [[False, True, True], [False] * 3, [True] * 3]
    assert batch.get("score").tolist() == [1, 0, 1.5]
    assert strings(batch, "text") == ["t2", "t0", "t3"]
    for restored in (unpad_sequence(batch, pad_dim=dim), unpad_sequence(batch, batch.get("masks"))):
        assert [row.tolist() for row in restored.get("words", as_list=True)] == [
            [0, 1],
            [],
            [0, 1, 2],
        ]
        assert dense_class(restored) is cls and restored.get("masks") is None
        assert strings(restored, "text") == ["t2", "t0", "t3"]


def test_each_entry_has_its_own_length_and_value():
    samples = [
        TensorDict(a=torch.ones(2, n), b={"c": ids(2, 3 - n)}, words=["w"] * n, batch_size=[])
        for n in (1, 2)
    ]
    batch = pad_sequence(samples, 1, {("b", "c"): 2**60 + 1}, return_mask=("m", "n"))
    assert batch["a"][0].tolist() == [[1, 0]] * 2 and batch["b", "c"][1, 0, 1].item() == 2**60 + 1
    assert batch["m", "n", "b", "c"].tolist() == [[True, True], [True, False]]
    assert batch["words"] == [["w"], ["w", "w"]]
    restored = unpad_sequence(batch.exclude("m"), batch["m", "n"], pad_dim=1)
    assert (restored[0]["a"].shape, restored[0]["b", "c"].shape) == ((2, 1), (2, 2))


def test_a_nested_container_may_have_the_length():
    samples = [TensorDict(steps=sample(ids(n)), u=UnbatchedTensor(TABLE)) for n in (1, 2)]
    batch = pad_sequence(samples, return_mask=True)
    assert (batch.batch_size, batch["steps"].batch_size) == ((2,), (2, 2))
    restored = unpad_sequence(batch)
    check(restored[0]["steps"], ids(1))
    assert restored[0]["u"].shape == (5,)


TABLE = torch.ones(5)


def test_dtypes_are_promoted_and_gradients_flow():
    weight = torch.tensor([0.5, 0.5], requires_grad=True)
    batch = pad_sequence([TensorDict(x=ids(1)), TensorDict(x=weight)])
    batch["x"].sum().backward()
    assert batch["x"].tolist() == [[0, 0], [0.5, 0.5]] and weight.grad.tolist() == [1, 1]


def test_post_init_does_not_see_the_padding():
    assert pad_sequence([Prob(torch.ones(n)) for n in (1, 2)], padding_value=-1).p[0, 1] == -1


def test_a_strict_class_keeps_its_one_value_in_the_padding():
    class Clip(TensorClass, strict=True):
        frames: torch.Tensor
        codec: str
        notes: PerRow[str]

    clips = [Clip(frames=torch.ones(n), codec="raw", notes="n", batch_size=[n]) for n in (1, 2)]
    for batch in (pad_sequence(clips)[0], clips[0].pad([0, 1])):
        assert (batch.codec, batch.notes.tolist()) == ("raw", ["n", ""])


def test_a_frozen_class_stays_locked():
    class Frozen(TensorClass, frozen=True):
        x: torch.Tensor
        masks: TensorDict | None = None

    batch = pad_sequence([Frozen(x=torch.ones(n)) for n in (1, 2)], return_mask=True)
    assert batch.is_locked and batch.masks.is_locked and unpad_sequence(batch).is_locked
    assert torch.vmap(lambda row: row)(batch).is_locked
    assert torch.utils._pytree.tree_map(torch.clone, batch).is_locked


def test_out_is_written_in_place():
    storage = torch.full((2, 2), 9)
    out = TensorDict(words=storage, batch_size=[2])
    assert pad_sequence(lines(TensorDict, 1, 2), out=out) is out
    assert storage.tolist() == [[0, 0], [0, 1]] and out["text"] == ["t1", "t2"]


def test_pad_sequence_compiles():
    pad_all = torch.compile(
        lambda s: pad_sequence(s, return_mask=True), backend="eager", fullgraph=True
    )
    batch = pad_all(lines(TensorDict, 1, 2))
    assert batch["masks", "words"].sum() == 3 and batch["text"] == ["t1", "t2"]


def one(*shape, **options):
    return TensorDict(x=torch.ones(shape), **options)


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        ([], {}, RuntimeError, "empty list"),
        ([one(1), 3], {}, TypeError, "the samples"),
        ([one(1), TensorDict(x="s")], {}, TypeError, "key 'x'"),
        ([TensorDict(x="s"), one(1)], {}, RuntimeError, "key 'x'"),
        ([one(1), one(1, y=1)], {}, KeyError, "different keys"),
        ([one(1, 2), one(2, 3)], {}, RuntimeError, "only at pad_dim 0"),
        ([one(1), one(1, 1)], {}, RuntimeError, "same number of dimensions"),
        (
            [one(1, 1, batch_size=1), one(2, 1, batch_size=2)],
            dict(pad_dim=1),
            RuntimeError,
            "pad_dim 1",
        ),
        ([one(1)], dict(pad_dim=1), IndexError, "out of range for key 'x'"),
        ([one(1)], dict(padding_side="up"), ValueError, "'left' or 'right'"),
        ([one(1)], dict(padding_value={"y": 1}), KeyError, "'y' not found"),
        ([one(1, s="s")], dict(padding_value={"s": 1}), KeyError, "holds no tensor"),
        ([one(1)], dict(return_mask="x"), ValueError, "would replace"),
        ([one(1)], dict(return_mask=("x", "m")), KeyError, "is a leaf"),
        ([Card(torch.ones(1), "c")], dict(return_mask=True), RuntimeError, "Declare `masks"),
    ],
)
def test_bad_input_to_pad_sequence(samples, options, error, message):
    with pytest.raises(error, match=message):
        pad_sequence(samples, **options)


@pytest.mark.parametrize(
    ("batch", "mask", "error", "message"),
    [
        (one(1), None, ValueError, "needs a batch"),
        (one(1, 3, batch_size=1), None, ValueError, "no 'masks' entry"),
        (
            one(1, 3, batch_size=1),
            torch.ones(1, 2),
            ValueError,
            r"shape \[1, 3\], but got \[1, 2\]",
        ),
        (one(1, 3, batch_size=1), torch.tensor([[1, 0, 1]]), ValueError, "contiguous"),
        (one(1, 3, batch_size=1), TensorDict(), KeyError, "'x' not found"),
        (one(1, 3, batch_size=1), TensorDict(x="s"), KeyError, "no tensor"),
        (
            one(1, 2, y=torch.ones(1, 2), batch_size=[1, 2]),
            TensorDict(x=[[True, True]], y=[[True, False]]),
            ValueError,
            "differs from that of its batch",
        ),
    ],
)
def test_bad_input_to_unpad_sequence(batch, mask, error, message):
    with pytest.raises(error, match=message):
        unpad_sequence(batch, mask)

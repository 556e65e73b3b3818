import pickle

import pytest
import torch
from jaxtyping import Float, Int
from torch import Tensor

from tensordict import (
    TensorClass,
    TensorDict,
    UnbatchedTensor,
    lazy_stack,
    pack_sequences,
    pad_ragged,
    unpack_sequences,
)
from tests.sequences.samples import PROMPTS, TOKENS, jagged, replies, rows_of


def test_one_row_for_each_token(cls):
    packed = pack_sequences(replies(cls))
    assert (type(packed.tokens), packed.tokens.batch_size) == (cls, (6,))
    assert packed.tokens.get("tokens").tolist() == [1, 2, 3, 4, 5, 6]
    assert packed.tokens.get("reward").tolist() == [0, 0, 2, 2, 2, 3]
    assert packed.tokens.to_dict()["prompt"] == list("aaaaac")
    assert packed.positions.tolist() == [0, 1, 0, 1, 2, 0]
    assert packed.sequence_ids.tolist() == [0, 0, 2, 2, 2, 3]
    assert (packed.offsets.tolist(), packed.offsets.dtype) == ([0, 2, 2, 5, 6], torch.int32)
    assert packed.max_length == 3


@pytest.mark.parametrize("rows", [slice(None), slice(1, 3), slice(1, 2), slice(0), [3, 0]])
def test_unpacking_undoes_it(cls, rows):
    batch = replies(cls)[rows]
    back = unpack_sequences(pack_sequences(batch))
    assert (type(back), back.batch_size) == (cls, batch.batch_size)
    assert back.tolist(convert_tensors=True) == batch.tolist(convert_tensors=True)


def test_results_line_up_with_the_batch_and_carry_gradients():
    batch = replies()
    packed = pack_sequences(batch)
    weight = torch.ones((), requires_grad=True)
    scores = unpack_sequences(packed, packed.positions * weight)
    assert rows_of(scores * batch["tokens"]) == [[0, 2], [], [0, 4, 10], [0]]
    scores.values().sum().backward()
    assert weight.grad == 4
    outputs = unpack_sequences(packed, TensorDict(h=torch.ones(6, 2), batch_size=[6]))
    assert [tuple(row["h"].shape) for row in outputs] == [(2, 2), (0, 2), (3, 2), (1, 2)]


def test_what_is_added_or_changed_stays_for_each_token():
    packed = pack_sequences(replies().set("table", UnbatchedTensor(torch.ones(7))))
    packed.tokens["reward"].add_(packed.positions)
    packed.tokens["piece"] = list("uvwxyz")
    for back in (unpack_sequences(packed), unpack_sequences(packed, packed.tokens.clone())):
        assert rows_of(back["reward"]) == [[0, 1], [], [2, 3, 4], [3]]
        assert back["piece"] == [["u", "v"], [], ["w", "x", "y"], ["z"]]
        assert back["prompt"] == PROMPTS
        assert back["table"].batch_size == (4,)


def test_keys_choose_among_entries_of_different_lengths():
    batch = replies().set(("question", "ids"), jagged([[7], [8], [9], [9, 9]]))
    with pytest.raises(ValueError, match=r"row 0 has 2 tokens at 'tokens' and 1 at \('question'"):
        pack_sequences(batch)
    packed = pack_sequences(batch, [("question", "ids")])
    assert "tokens" not in packed.tokens
    assert packed.tokens["question", "ids"].tolist() == [7, 8, 9, 9, 9]
    assert rows_of(unpack_sequences(packed)["tokens"]) == TOKENS


@pytest.mark.parametrize("counts", [(1, 3), (2, 2)])
def test_a_lazy_stack(counts):
    stack = lazy_stack([TensorDict(x=torch.full((n, 5), n), score=n) for n in counts])
    packed = pack_sequences(stack, ["x"])
    assert packed.tokens["x"][:, 0].tolist() == [n for n in counts for _ in range(n)]
    assert unpack_sequences(packed)["score"].tolist() == list(counts)


def test_a_ragged_dimension_that_is_not_the_first():
    turned = jagged([torch.randn(2, 5), torch.randn(3, 5)]).transpose(1, 2)
    packed = pack_sequences(TensorDict(x=turned, batch_size=[2]))
    assert torch.equal(packed.tokens["x"], torch.cat(turned.unbind(), 1).T)
    assert rows_of(unpack_sequences(packed)["x"]) == rows_of(turned)


def test_bad_arguments():
    batch = replies()
    with pytest.raises(ValueError, match="no jagged entry"):
        pack_sequences(batch.select("reward"))
    with pytest.raises(KeyError, match="'reward' holds no tensor with a sequence"):
        pack_sequences(batch, ["reward"])
    with pytest.raises(KeyError, match="Did you mean 'tokens'"):
        pack_sequences(batch, ["token"])
    with pytest.raises(ValueError, match="one batch dimension"):
        pack_sequences(TensorDict(batch_size=[2, 3]))
    with pytest.raises(ValueError, match=r"6 tokens, but got shape \[1, 6\]"):
        unpack_sequences(pack_sequences(batch), torch.ones(1, 6))
    with pytest.raises(TypeError, match="what pack_sequences"):
        unpack_sequences(batch)


def test_a_strict_class_with_shapes_and_a_post_init():
    class Scored(TensorClass, strict=True, frozen=True):
        tokens: Int[Tensor, "*batch t"]
        reward: Float[Tensor, "*batch"]
        source: str

        def __post_init__(self):
            assert self.tokens.is_nested, "It was shown padded or packed tokens."

    batch = Scored(jagged(TOKENS, torch.int64), torch.ones(4), "web", batch_size=[4])
    packed, padded = pack_sequences(batch), pad_ragged(batch)[0]
    assert (packed.tokens.source, padded.source, padded.is_locked) == ("web", "web", True)
    assert rows_of(unpack_sequences(packed).tokens) == TOKENS


def test_it_survives_pickling_and_inference_mode():
    sent = pickle.loads(pickle.dumps(pack_sequences(replies())))
    assert unpack_sequences(sent)["reward"].tolist() == [0, 1, 2, 3]
    with torch.inference_mode():
        packed = pack_sequences(replies())
        assert unpack_sequences(packed)["reward"].tolist() == [0, 1, 2, 3]
        packed.tokens["reward"].add_(1)
        assert rows_of(unpack_sequences(packed)["reward"]) == [[1, 1], [], [3, 3, 3], [4]]

"""The sequence functions keep the class of their batch."""

from typing import assert_type

import torch
from torch import Tensor

import tensordict
from tensordict import PerRow, TensorClass, TensorDict, TypedTensorDict


class Replies(TensorClass):
    tokens: Tensor
    reward: Tensor
    prompt: PerRow[str]


class Scores(TypedTensorDict):
    logp: Tensor


def padding(batch: Replies, scores: Scores, plain: TensorDict) -> None:
    assert_type(tensordict.lengths(batch.tokens), Tensor)
    assert_type(tensordict.pad_ragged(batch), tuple[Replies, TensorDict])
    assert_type(tensordict.pad_ragged(scores, -1, "left")[0], Scores)
    assert_type(tensordict.pad_ragged(plain, {("a", "b"): 1}, {"c": "left"})[0], TensorDict)


def packing(batch: Replies, scores: Scores) -> None:
    packed = tensordict.pack_sequences(batch, ["tokens"])
    assert_type(packed.tokens, Replies)
    assert_type(packed.max_length, int)
    assert_type(tensordict.unpack_sequences(packed), Replies)
    assert_type(tensordict.unpack_sequences(packed, packed.positions), Tensor)
    assert_type(tensordict.unpack_sequences(packed, scores), Scores)


def micro_batches(batch: Replies, scores: Scores) -> None:
    parts = tensordict.split_by_budget(batch, tensordict.lengths(batch.tokens), 4096)
    assert_type(parts[0], Replies)
    assert_type(parts.restore([part.reward for part in parts]), Tensor)
    assert_type(parts.restore(scores for _ in parts), Scores)
    assert_type(tensordict.split_by_budget(scores, [1, 2], 2.5).indices[0], Tensor)


def groups_and_patterns(batch: Replies, scores: Scores) -> None:
    assert_type(tensordict.group_reduce(batch.reward, batch.prompt, "mean"), Tensor)
    assert_type(tensordict.group_reduce(batch.reward, ["a", "b"], "count"), Tensor)
    assert_type(tensordict.group_reduce(scores, torch.zeros(2), "std", correction=0), Scores)
    assert_type(tensordict.rearrange(batch, "(b t) -> b t", t=2), Replies)

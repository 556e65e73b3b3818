"""A batch of replies, whose tokens and log-probabilities line up."""

import torch
from torch import Tensor

from tensordict import PerRow, TensorClass, TensorDict, TypedTensorDict


class Replies(TensorClass, strict=True):
    tokens: Tensor
    logp: Tensor
    reward: Tensor
    prompt: PerRow[str]


class TypedReplies(TypedTensorDict):
    tokens: Tensor
    logp: Tensor
    reward: Tensor
    prompt: PerRow[str]


def jagged(rows, dtype=None):
    return torch.nested.nested_tensor(
        [torch.as_tensor(row, dtype=dtype) for row in rows], layout=torch.jagged
    )


def rows_of(tensor):
    return [row.tolist() for row in tensor.unbind()]


TOKENS = [[1, 2], [], [3, 4, 5], [6]]
PROMPTS = ["a", "b", "a", "c"]


def replies(cls=TensorDict):
    tokens = jagged(TOKENS, torch.int64)
    reward = torch.tensor([0.0, 1.0, 2.0, 3.0])
    return cls(tokens=tokens, logp=tokens * -0.5, reward=reward, prompt=PROMPTS, batch_size=[4])

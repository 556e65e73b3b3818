"""The keywords that torch's functions take for a tensor work for a container."""

import pytest
import torch

from tensordict import TensorDict

X = torch.arange(6.0).view(2, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.cat([x, x], axis=1),
        lambda x: torch.concatenate([x, x], axis=-1),
        lambda x: torch.stack([x, x], axis=1),
        lambda x: torch.gather(x, axis=0, index=torch.ones(1, 3, dtype=torch.int64)),
        lambda x: torch.broadcast_to(x, size=(4, 2, 3)),
        lambda x: torch.std(x, axis=0, keepdims=True),
        lambda x: torch.sum(a=x, axis=1),
        lambda x: torch.sum(x, 0, out=x[0].clone()),
        lambda x: torch.eq(x1=x, x2=x, out=None),
        lambda x: torch.zeros_like(x=x),
        lambda x: torch.add(x1=x, x2=x, alpha=2),
        lambda x: torch.clamp(x, 1, 3),
    ],
)
def test_as_for_a_tensor(call):
    assert call(TensorDict(x=X, batch_size=[2, 3]))["x"].equal(call(X))

"""On a GPU the functions give what they give on the CPU."""

import pytest
import torch

import tensordict
from tests.sequences.samples import replies

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def results(batch):
    packed, counts = tensordict.pack_sequences(batch), tensordict.lengths(batch["tokens"])
    parts = tensordict.split_by_budget(batch, counts, 3)
    return [
        *tensordict.pad_ragged(batch, -1, "left"),
        packed.tokens,
        packed.positions,
        tensordict.unpack_sequences(packed),
        parts.restore(parts),
        parts.restore([part["reward"] for part in parts]),
        tensordict.group_reduce(batch["reward"], batch["prompt"], "mean"),
        tensordict.group_reduce(batch["reward"], counts > 1, "max"),
    ]


def test_cuda_agrees_with_the_cpu():
    for found, wanted in zip(results(replies().to("cuda")), results(replies()), strict=True):
        assert found.device.type == "cuda"
        tensordict.assert_close(
            tensordict.TensorDict(x=found).cpu(), tensordict.TensorDict(x=wanted), strict=True
        )

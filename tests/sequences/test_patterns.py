import einops
import pytest
import torch

from tensordict import TensorDict, rearrange
from tests.containers import KINDS, check, ids, sample

PATTERNS = [
    ("b t -> (b t)", {}),
    ("b t -> (t b)", {}),
    ("b t -> t b", {"b": 2, "t": 6}),
    ("b (n k) -> (b n) k", {"k": 3}),
    ("b (n k) -> k b n", {"n": 2}),
    ("... t -> t 1 ...", {}),
    ("... -> (...)", {}),
    ("b t->() b t", {}),
]


@pytest.mark.parametrize("kind", KINDS)
def test_it_does_to_the_rows_what_einops_does_to_a_tensor(kind):
    rows = ids(2, 6)
    batch = KINDS[kind](sample(rows))
    for pattern, sizes in PATTERNS:
        result = rearrange(batch, pattern, **sizes)
        check(result, einops.rearrange(rows, pattern, **sizes))
        assert kind.startswith("lazy") or type(result) is type(batch)


def test_views_names_and_further_batch_dimensions():
    batch = TensorDict(x=torch.zeros(2, 6, 1), batch_size=[2, 6], names=["env", "time"])
    batch["agents"] = TensorDict(y=torch.zeros(2, 6, 4), batch_size=[2, 6, 4])
    result = rearrange(batch, "b (n k) -> n k b", k=2)
    assert (result.names, result["agents"].batch_size) == ([None, None, "env"], (3, 2, 2, 4))
    result["x"][0, 1, 1] = 5
    assert batch["x"][1, 1] == 5


@pytest.mark.parametrize("pattern", ["b t f -> (b t) f", "b t -> b", "b (n k) -> b n k", "b t"])
def test_a_pattern_that_does_not_fit(pattern):
    with pytest.raises(ValueError, match=r"batch size \[2, 6\]"):
        rearrange(sample(ids(2, 6)), pattern)

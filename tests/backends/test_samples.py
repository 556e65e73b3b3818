"""Files and stores of each version of their format. Every later release must open them.

Never write these again. Add a sample for each new version of a format.
"""

import json
from pathlib import Path

import pytest
import torch

from tensordict import MetaData, NonTensorData, TensorDict, TensorDictStore, lazy_stack
from tests.containers import Inner, ids

SAMPLES = Path(__file__).parent / "samples"


def dense():
    entries = {
        "x": ids(3, 2).bfloat16(),
        "a/b.c": ids(3) > 0,
        "inner": Inner(y=ids(3, 2), batch_size=[3, 2]),
        "each": ["a", None, "é"],
        "numbers": [NonTensorData(n) for n in range(3)],
        "pair": NonTensorData((1, b"b")),
        "note": MetaData("m"),
    }
    return TensorDict(entries, [3], names=["t"])


def ragged():
    members = [TensorDict(x=ids(n + 1), same=ids(2), text=f"t{n}") for n in range(2)]
    members[1]["only"] = ids(1)
    return lazy_stack(members, stack_dim_name="n")


def replay(server, name):
    for key, entry in json.loads((SAMPLES / name).read_text()).items():
        if isinstance(entry, list):
            server.client.sadd(key, *entry)
        elif isinstance(entry, dict):
            server.client.hset(key, mapping=entry)
        else:
            server.client.set(key, entry.encode("latin-1"))
    return TensorDictStore.from_store(td_id="sample", **server.address)


@pytest.mark.parametrize("name", ["v1.h5", "v1.zarr", "v1.redis.json"])
def test_dense(request, name):
    if name.endswith("json"):
        request.getfixturevalue("address")
        opened = replay(request.getfixturevalue("server"), name)
    else:
        opened = getattr(TensorDict, f"from_{name[3:]}")(SAMPLES / name)
    assert list(opened.keys()) == list(dense().keys()) and (opened == dense()).all()
    assert (opened.names, opened["inner"].batch_size) == (["t"], (3, 2))
    assert (type(opened["inner"]), type(opened.get("note"))) == (Inner, MetaData)
    assert (opened["x"].dtype, opened["pair"]) == (torch.bfloat16, (1, b"b"))


def test_lazy_stack(server, address):
    opened = replay(server, "v1_stack.redis.json")
    assert opened.names == ["n"]
    assert all((found == member).all() for found, member in zip(opened, ragged(), strict=True))


def test_shards_of_version_2(server, address):
    opened = replay(server, "v2_shards.redis.json")
    assert list(opened.keys()) == list(dense().keys()) and (opened == dense()).all()
    assert (opened[[2, 0]] == dense()[[2, 0]]).all()

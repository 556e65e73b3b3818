"""verl, unmodified, runs the data path of one GRPO step. Ray is imported but never started."""

import hashlib
import os
import pickle

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VERL_USE_EXTERNAL_PLUGINS="none",
)

import numpy as np
import torch
from verl import DataProto
from verl.protocol import (
    fold_batch_dim,
    pad_dataproto_to_divisor,
    unfold_batch_dim,
    unpad_dataproto,
)
from verl.utils import tensordict_utils as tu

torch.set_num_threads(1)
torch.manual_seed(0)
total = hashlib.sha256()


def show(name, *values):
    plain = [[r.tolist() for r in v.unbind()] if torch.is_tensor(v) else list(v) for v in values]
    text = repr(plain).encode()
    total.update(text)
    print(f"{name} rows={len(plain[0])} sha={hashlib.sha256(text).hexdigest()[:12]}")


def dense_path():
    prompts = DataProto.from_dict(
        tensors={"ids": torch.randint(100, (5, 6)), "row": torch.arange(5)},
        non_tensors={"uid": np.array([f"p{i}" for i in range(5)], dtype=object)},
        meta_info={"temperature": 0.7},
    )
    padded, extra = pad_dataproto_to_divisor(prompts.repeat(3, interleave=True), 4)
    done = []
    for shard in padded.chunk(4):
        shard = pickle.loads(pickle.dumps(shard))  # what a trip to a worker does
        out = DataProto.from_dict({"score": shard.batch["ids"].sum(-1) % 7})
        done.append(shard.union(out).to("cpu"))
    batch = unpad_dataproto(DataProto.concat(done), extra)
    score = fold_batch_dim(batch, 5)
    score.batch["adv"] = 3 * score.batch["score"] - score.batch["row"]
    batch = unfold_batch_dim(score)
    batch.reorder(torch.randperm(len(batch)))
    assert [f"p{i}" for i in batch.batch["row"].tolist()] == list(batch.non_tensor_batch["uid"])
    show("scored", batch.batch["adv"], batch.non_tensor_batch["uid"])
    kept = batch.select_idxs(batch.batch["score"] > 1).select(["ids", "adv"]).rename("adv", "a")
    show("filtered", kept.batch["ids"], kept.batch["a"])
    for mini in batch.make_iterator(5, epochs=1, seed=3, dataloader_kwargs={"shuffle": True}):
        show("minibatch", mini.batch["row"], mini.non_tensor_batch["uid"])
    back = DataProto.from_tensordict(batch.to_tensordict())
    assert back.meta_info["temperature"] == 0.7
    show("round_trip", back.batch["ids"], back.non_tensor_batch["uid"])


def ragged_path():
    rows = [torch.randint(100, (n,)) for n in (3, 7, 2, 5, 4, 6)]
    td = tu.get_tensordict(
        {
            "ids": torch.nested.as_nested_tensor(rows, layout=torch.jagged),
            "n": torch.tensor([len(r) for r in rows]),
            "text": [f"s{len(r)}" for r in rows],
        },
        {"pad_id": 0},
    )
    parts = [
        pickle.loads(pickle.dumps(tu.contiguous(p).consolidate()))
        for p in tu.chunk_tensordict(td, 3)
    ]
    td = tu.index_select_tensor_dict(tu.concat_tensordict(parts[::-1]), [5, 0, 2, 2])
    assert [len(r) for r in td["ids"].unbind()] == td["n"].tolist()
    assert tu.get(td, "text") == [f"s{n}" for n in td["n"].tolist()] and tu.get(td, "pad_id") == 0
    show("ragged", td["ids"], tu.get(td, "text"))
    for mini in tu.make_iterator(td, 2, epochs=1, seed=0):
        show("ragged_minibatch", mini["ids"], tu.get(mini, "text"))


if __name__ == "__main__":
    dense_path()
    ragged_path()
    print("checksum", total.hexdigest()[:16])

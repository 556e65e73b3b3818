"""The sequence functions beside hand-written versions: `python benchmarks/sequences.py`."""

import heapq
import math
import time

import einops
import torch

import tensordict
from tensordict import TensorDict

ROWS, LONGEST, BUDGET = 256, 1024, 16384


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def make_batch():
    counts = torch.randint(1, LONGEST, (ROWS,))
    offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    total = int(offsets[-1])
    return {
        "tokens": jagged(torch.randint(50000, (total,)), offsets),
        "logp": jagged(torch.randn(total), offsets),
        "reward": torch.randn(ROWS),
    }


def pad_by_hand(batch):
    padded, masks = dict(batch), {}
    for key, tensor in batch.items():
        if tensor.is_nested:
            counts, values = tensor.offsets().diff(), tensor.values()
            masks[key] = torch.arange(int(counts.max())) < counts[:, None]
            padded[key] = values.new_zeros(masks[key].shape).masked_scatter_(masks[key], values)
    return padded, masks


def pack_by_hand(batch):
    offsets = batch["tokens"].offsets()
    counts = offsets.diff()
    rows = torch.repeat_interleave(counts)
    tokens = {k: t.values() if t.is_nested else t.index_select(0, rows) for k, t in batch.items()}
    positions = torch.arange(len(rows)) - offsets.index_select(0, rows)
    return tokens, positions, offsets.int(), int(counts.max())


def unpack_by_hand(tokens, batch):
    return {k: jagged(tokens[k], t.offsets()) if t.is_nested else t for k, t in batch.items()}


def split_by_hand(batch, costs):
    costs = costs.tolist()
    order = sorted(range(len(costs)), key=costs.__getitem__, reverse=True)
    for count in range(math.ceil(sum(costs) / BUDGET), len(costs) + 1):
        heap = [(0, number, []) for number in range(count)]
        for row in order:
            load, number, rows = heap[0]
            rows.append(row)
            heapq.heapreplace(heap, (load + costs[row], number, rows))
        if max(heap)[0] <= BUDGET:
            break
    pieces = {k: t.values().split(costs) for k, t in batch.items() if t.is_nested}
    parts = []
    for _, _, rows in heap:
        offsets = torch.tensor([0, *[costs[row] for row in rows]]).cumsum(0)
        part = {k: jagged(torch.cat([p[row] for row in rows]), offsets) for k, p in pieces.items()}
        parts.append(part | {"reward": batch["reward"][rows]})
    return parts


def mean_by_hand(values, labels):
    if isinstance(labels, list):
        numbers = {}
        groups = torch.tensor([numbers.setdefault(label, len(numbers)) for label in labels])
    else:
        groups = labels.unique(return_inverse=True)[1]
    sizes = groups.bincount()
    return (values.new_zeros(len(sizes)).index_add_(0, groups, values) / sizes)[groups]


def cases():
    """For each name, our call and the hand-written one."""
    plain = make_batch()
    batch, counts = TensorDict(plain, [ROWS]), plain["tokens"].offsets().diff()
    packed, tokens = tensordict.pack_sequences(batch), pack_by_hand(plain)[0]
    rewards, labels = torch.randn(4096), torch.randint(512, (4096,))
    words = [f"prompt {label}" for label in labels.tolist()]
    steps = {key: torch.randn(64, 128, 32) for key in "abcd"}
    rollout = TensorDict(steps, [64, 128])
    return {
        "lengths": (
            lambda: tensordict.lengths(plain["tokens"]),
            lambda: plain["tokens"].offsets().diff(),
        ),
        "pad_ragged": (lambda: tensordict.pad_ragged(batch), lambda: pad_by_hand(plain)),
        "pack_sequences": (lambda: tensordict.pack_sequences(batch), lambda: pack_by_hand(plain)),
        "unpack_sequences": (
            lambda: tensordict.unpack_sequences(packed),
            lambda: unpack_by_hand(tokens, plain),
        ),
        "split_by_budget": (
            lambda: tensordict.split_by_budget(batch, counts, BUDGET),
            lambda: split_by_hand(plain, counts),
        ),
        "group_reduce, tensor": (
            lambda: tensordict.group_reduce(rewards, labels, "mean"),
            lambda: mean_by_hand(rewards, labels),
        ),
        "group_reduce, text": (
            lambda: tensordict.group_reduce(rewards, words, "mean"),
            lambda: mean_by_hand(rewards, words),
        ),
        "rearrange": (
            lambda: tensordict.rearrange(rollout, "b t -> (t b)"),
            lambda: {k: einops.rearrange(t, "b t ... -> (t b) ...") for k, t in steps.items()},
        ),
    }


def seconds(call):
    start = time.thread_time()
    call()
    return time.thread_time() - start


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"{'':22}{'ours, us':>10}{'by hand':>10}{'ratio':>7}")
    for name, calls in cases().items():
        turns = [[seconds(call) for call in calls] for _ in range(30)]
        ours, theirs = map(min, zip(*turns, strict=True))
        print(f"{name:22}{ours * 1e6:10.0f}{theirs * 1e6:10.0f}{ours / theirs:7.2f}")


if __name__ == "__main__":
    main()

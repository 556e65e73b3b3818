"""A store with three shards on a cluster of three nodes, against the same store on one of them.

    python -m benchmarks.shards [--rows N]

The nodes are started here, on loopback. Each time is the best of runs that take turns.
"""

import argparse

import torch

from benchmarks.backends import BATCH, best, make, report
from tests.backends import servers


def memory(nodes):
    return [node.client.info("memory")["used_memory_dataset"] for node in nodes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    rows = parser.parse_args().rows
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data, index = make(rows), torch.randint(rows, (BATCH,))
    with servers.cluster(persists=False) as nodes:
        before = memory(nodes)
        spread = data.to_store(shards=3, **nodes[0].address)
        held = [now - was for now, was in zip(memory(nodes), before, strict=True)]
        shares = ", ".join(f"{size / sum(held):.1%}" for size in held)
        print(f"{'memory of each node':24} {shares} of {sum(held) / 2**20:.0f} MiB")
        whole = data.to_store(**nodes[0].address)
        assert (spread[index] == whole[index]).all()
        times = best(lambda: spread[index], lambda: whole[index], repeats=300)
        report(f"read {BATCH} random rows", *times, 1.5, "one")
        batch = data[index]
        times = best(
            lambda: spread.__setitem__(index, batch),
            lambda: whole.__setitem__(index, batch),
            repeats=100,
        )
        report(f"write {BATCH} random rows", *times, 1.5, "one")


if __name__ == "__main__":
    main()

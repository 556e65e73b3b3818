"""Import time, guards, memory, strings and strict classes, for this package and for a peer build.

    python benchmarks/costs.py --peer DIR

Each figure comes from a process of its own, as both packages are called ``tensordict``.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import timeit
import tracemalloc

import torch
from torch import Tensor


def best(function, number=1, repeat=5):
    return (
        min(timeit.repeat(function, timer=time.process_time, number=number, repeat=repeat)) / number
    )


def import_time():
    start = time.process_time()
    import tensordict  # noqa: F401

    return {"import after torch, ms": (time.process_time() - start) * 1e3}


def guards():
    from tensordict import TensorClass

    class Particles(TensorClass):
        pos: Tensor
        vel: Tensor
        mass: Tensor

        def step(self, force, dt):
            vel = self.vel + dt * force / self.mass.unsqueeze(-1)
            return Particles(self.pos + dt * vel, vel, self.mass, batch_size=self.batch_size)

    found = []

    def keep_all(entries):
        found.extend(entries)
        return [True] * len(entries)

    step = torch.compile(
        Particles.step, backend="eager", fullgraph=True, options={"guard_filter_fn": keep_all}
    )
    xyz = torch.zeros(4, 5, 3)
    step(Particles(xyz, xyz.clone(), torch.ones(4, 5), batch_size=[4, 5]), xyz.clone(), 0.01)
    return {"guards of Particles.step": len(found)}


def memory():
    from tensordict import TensorClass, TensorDict, TypedTensorDict

    fields = {"a": Tensor, "b": Tensor, "c": Tensor}
    values, figures = dict.fromkeys(fields, torch.zeros(4)), {}
    for base in (TensorDict, TensorClass, TypedTensorDict):
        kind = (
            base
            if base is TensorDict
            else type(base)("Three", (base,), {"__annotations__": fields})
        )
        kind(**values, batch_size=[4])
        tracemalloc.start()
        kept = [kind(**values, batch_size=[4]) for _ in range(2000)]
        figures[f"bytes per {base.__name__}"] = tracemalloc.get_traced_memory()[0] / len(kept)
        tracemalloc.stop()
    return figures


def strings():
    from torch.utils.data import default_collate

    from tensordict import TensorClass

    class Row(TensorClass):
        x: Tensor
        name: str

    rows = [Row(torch.zeros(4), f"row {i}") for i in range(10_000)]
    batch, order = torch.stack(rows), torch.randperm(len(rows))
    return {
        "stack 10,000 rows with a string, ms": best(lambda: torch.stack(rows)) * 1e3,
        "index 10,000 rows with a string, ms": best(lambda: batch[order]) * 1e3,
        "collate 10,000 rows with a string, ms": best(lambda: default_collate(rows)) * 1e3,
    }


def strict():
    from jaxtyping import Float

    import tensordict

    options = {"strict": True} if "typed" in tensordict.__version__ else {}

    class Rays(tensordict.TensorClass, **options):
        origin: Float[Tensor, "*batch n 3"]
        direction: Float[Tensor, "*batch n 3"]
        weight: Float[Tensor, "*batch n"]

    xyz, weight = torch.zeros(8, 5, 3), torch.zeros(8, 5)
    seconds = best(lambda: Rays(xyz, xyz, weight, batch_size=[8]), 500, 15)
    return {"construct with shapes (strict here, unchecked there), us": seconds * 1e6}


MEASURES = {
    function.__name__: function for function in (import_time, guards, memory, strings, strict)
}


def measure(name, path):
    command = [sys.executable, "-W", "ignore", __file__, "--worker", name]
    environment = {**os.environ, "PYTHONPATH": path}
    runs = 3 if name == "import_time" else 1
    results = [json.loads(subprocess.check_output(command, env=environment)) for _ in range(runs)]
    return {label: min(result[label] for result in results) for label in results[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer", metavar="DIR", help="pip --target folder of the peer")
    parser.add_argument("--worker", choices=MEASURES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        torch.set_num_threads(1)
        print(json.dumps(MEASURES[args.worker]()))
        return
    print(f"{'':<58}{'ours':>10}{'peer':>10}{'peer/ours':>11}")
    for name in MEASURES:
        ours, peer = measure(name, ""), measure(name, args.peer)
        for label, figure in ours.items():
            print(
                f"{label:<58}{figure:10.2f}{peer[label]:10.2f}{peer[label] / figure:11.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

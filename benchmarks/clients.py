"""Time verl, physicsnemo, Ray and a first compilation, on this package and on PyPI's tensordict.

    python benchmarks/clients.py --peer FOLDER --clients FOLDER:FOLDER

The first two run the programs of `tests/clients`, without their printing. The packages take turns,
each in a new process, and a case counts its least time. Ray runs on this machine's loopback.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
TURNS = 3


def least(function, repeat=15, timer=time.process_time):
    with contextlib.redirect_stdout(io.StringIO()):
        return min(timeit.repeat(function, timer=timer, number=1, repeat=repeat))


def verl():
    import verl_data

    verl_data.show = lambda *_: None
    return {"dense path": least(verl_data.dense_path), "ragged path": least(verl_data.ragged_path)}


def physicsnemo():
    import physicsnemo_mesh as mesh

    mesh.show = lambda *_: None
    parts = "geometry transformations selections topology fields gradients domains".split()  # noqa: SIM905
    return {name: least(getattr(mesh, name)) for name in parts}


def object_store():
    import ray

    from tensordict import TensorDict

    batch = TensorDict({f"k{n}": torch.rand(2048, 1024) for n in range(8)}, [2048])
    local = {"address": "local", "_node_ip_address": "127.0.0.1", "include_dashboard": False}
    with ray.init(
        num_cpus=1, num_gpus=0, object_store_memory=1 << 29, log_to_driver=False, **local
    ):
        stored = ray.put(batch)
        return {
            "put 64 MiB": least(lambda: ray.put(batch), 7, time.perf_counter),
            "get 64 MiB": least(lambda: ray.get(stored), 7, time.perf_counter),
        }


def compiling():
    from tensordict import TensorDict

    def step(batch):
        batch = batch.apply(torch.tanh) * 2
        batch["total"] = batch["k0"] + batch["k49"]
        return batch[:4]

    batch = TensorDict({f"k{n}": torch.rand(8, 3) for n in range(50)}, [8])
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))  # It imports the compiler.
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    return {"first call of a 50-key step": least(lambda: compiled(batch), 1)}


MEASURES = {f.__name__: f for f in (verl, physicsnemo, object_store, compiling)}


def measure(name, package, clients):
    path = os.pathsep.join(map(str, [package, clients, ROOT / "tests" / "clients"]))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder}
        command = [sys.executable, "-W", "ignore", __file__, "--worker", name]
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--peer", type=Path, help="the folder that holds PyPI's tensordict")
    parser.add_argument("--clients", help="the folders that hold verl, Ray and physicsnemo")
    parser.add_argument("--only", choices=MEASURES)
    parser.add_argument("--worker", choices=MEASURES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        torch.set_num_threads(1)
        print(json.dumps(MEASURES[options.worker]()))
        return
    if not (options.peer and options.clients):
        parser.error("pass --peer and --clients")
    print(f"{'Case':<42}{'PyPI (ms)':>11}{'Here (ms)':>11}{'Speed':>8}")
    for name in [options.only] if options.only else MEASURES:
        turns = [
            [measure(name, package, options.clients) for package in (options.peer, ROOT)]
            for _ in range(TURNS)
        ]
        for case in turns[0][0]:
            peer, ours = (min(turn[side][case] for turn in turns) * 1e3 for side in (0, 1))
            print(f"{name + ', ' + case:<42}{peer:11.2f}{ours:11.2f}{peer / ours:8.2f}", flush=True)


if __name__ == "__main__":
    main()

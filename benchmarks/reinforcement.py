"""Time TorchRL end to end, on this package and on PyPI's tensordict.

    python benchmarks/reinforcement.py --peer FOLDER --clients FOLDER [--only REGEX] [--profile]

Each package runs in a process of its own, on one thread. The two take turns at each case. Times
are the least CPU time, and the speed is the median ratio of neighbouring turns, which a busy
machine disturbs least. `--profile` shows where this package spends a case's time.
"""

import argparse
import cProfile
import functools
import math
import os
import pstats
import re
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TURNS = 15
SECONDS_A_TURN = 0.03
STEPS = 32
BATCH = 64


def environment(strings):
    from torchrl.envs import Compose, RewardSum, StepCounter, TransformedEnv
    from torchrl.testing.mocking_classes import CountingEnv, CountingEnvWithString

    base = (CountingEnvWithString if strings else CountingEnv)(max_steps=10)
    return TransformedEnv(base, Compose(StepCounter(), RewardSum()))


def transitions(strings, rows=BATCH):
    import torch

    from tensordict import NonTensorStack, TensorDict

    def state():
        text = {"note": NonTensorStack(*map(str, range(rows)))} if strings else {}
        flags = {key: torch.zeros(rows, 1, dtype=torch.bool) for key in ("done", "terminated")}
        return {"observation": torch.randn(rows, 8), **flags, **text}

    action = {"action": torch.rand(rows, 2), "action_log_prob": torch.zeros(rows)}
    following = {**state(), "reward": torch.randn(rows, 1)}
    return TensorDict({**state(), **action, "next": following}, [rows])


def actor():
    from torchrl.data import Bounded
    from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

    from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential

    body = TensorDictSequential(
        TensorDictModule(MLP(8, 4, num_cells=[32, 32]), "observation", "hidden"),
        TensorDictModule(NormalParamExtractor(), "hidden", ["loc", "scale"]),
    )
    return ProbabilisticActor(
        body,
        ["loc", "scale"],
        spec=Bounded(-1, 1, (2,)),
        distribution_class=TanhNormal,
        return_log_prob=True,
    )


def rollout(strings):
    env = environment(strings)
    return lambda: env.rollout(STEPS, break_when_any_done=False)


def batched_rollout(strings):
    from torchrl.envs import SerialEnv

    env = SerialEnv(3, functools.partial(environment, strings))
    return lambda: env.rollout(STEPS // 4, break_when_any_done=False)


def step_mdp(strings):
    from torchrl.envs import step_mdp

    step = transitions(strings)[0]
    return lambda: step_mdp(step)


def collector(strings):
    from torchrl.collectors import Collector
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
    batches = iter(
        Collector(environment(strings), None, frames_per_batch=STEPS, replay_buffer=buffer)
    )
    return lambda: next(batches)


def extend(strings):
    from torchrl.data import LazyTensorStorage, ReplayBuffer

    from tensordict import lazy_stack

    buffer = ReplayBuffer(storage=LazyTensorStorage(10 * BATCH))
    steps = lazy_stack(transitions(strings).unbind(0))
    return lambda: buffer.extend(steps)


def sample(strings):
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(2000), batch_size=BATCH)
    buffer.extend(transitions(strings, 2000))
    return buffer.sample


def trained(loss, batch):
    losses = loss(batch.copy())
    sum(value for key, value in losses.items() if key.startswith("loss")).backward()


def ppo(strings):
    from torchrl.modules import MLP, ValueOperator
    from torchrl.objectives import ClipPPOLoss

    critic = ValueOperator(MLP(8, 1, num_cells=[32, 32]), ["observation"])
    return functools.partial(trained, ClipPPOLoss(actor(), critic), transitions(strings))


def sac(strings):
    from torchrl.modules import MLP, ValueOperator
    from torchrl.objectives import SACLoss, SoftUpdate

    critic = ValueOperator(MLP(10, 1, num_cells=[32, 32]), ["observation", "action"])
    loss, batch = SACLoss(actor(), critic), transitions(strings)
    targets = SoftUpdate(loss, eps=0.99)
    return lambda: (trained(loss, batch), targets.step())


CASES = {
    make.__name__ + (", strings" if strings else ""): functools.partial(make, strings)
    for make in (rollout, batched_rollout, step_mdp, collector, extend, sample, ppo, sac)
    for strings in (False, True)
}


@functools.cache
def prepared(name):
    """The call of a case, warmed up, and how many of them fill a turn."""
    call = CASES[name]()
    call()
    start = time.process_time()
    call()
    return call, math.ceil(SECONDS_A_TURN / (time.process_time() - start))


def serve(profiles):
    """Answer each name on stdin with the CPU time of one call."""
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr  # TorchRL logs to stdout.
    for line in sys.stdin:
        call, count = prepared(line.strip())
        start = time.process_time()
        for _ in range(count):
            call()
        print((time.process_time() - start) / count, file=answers, flush=True)
        if profiles:
            with cProfile.Profile(time.process_time) as profile:
                for _ in range(3 * count):
                    call()
            print(line.strip(), f"({3 * count} calls)")
            stats = pstats.Stats(profile).sort_stats("cumtime")
            stats.print_stats(re.escape(str(ROOT / "tensordict")), 25)


def start(package, clients, *options):
    paths = os.pathsep.join(map(str, (package, clients)))
    return subprocess.Popen(
        [sys.executable, __file__, "--serve", *options],
        env={**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def seconds(worker, name):
    print(name, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def compare(peer, clients, names):
    speeds = []
    print(f"{'Case':26}{'PyPI (ms)':>11}{'Here (ms)':>11}{'Speed':>8}")
    with start(peer, clients) as theirs, start(ROOT, clients) as ours:
        for name in names:
            turns = [(seconds(theirs, name), seconds(ours, name)) for _ in range(TURNS)]
            before, after = map(min, zip(*turns, strict=True))
            speeds.append(statistics.median(first / second for first, second in turns))
            print(f"{name:26}{before * 1e3:11.3f}{after * 1e3:11.3f}{speeds[-1]:8.2f}", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(speeds):.2f}. Least: {min(speeds):.2f}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="the folder that holds PyPI's tensordict")
    parser.add_argument("--clients", type=Path, help="the folder that holds TorchRL")
    parser.add_argument("--only", default="", help="a pattern for the names of the cases")
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    names = [name for name in CASES if re.search(options.only, name)]
    if options.serve:
        serve(options.profile)
    elif not options.clients or not (options.peer or options.profile):
        parser.error("pass --clients, and --peer or --profile")
    elif options.profile:
        with start(ROOT, options.clients, "--profile") as ours:
            for name in names:
                seconds(ours, name)
    else:
        compare(options.peer, options.clients, names)


if __name__ == "__main__":
    main()

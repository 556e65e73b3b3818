"""How time and peak Python memory grow at ten times the keys, depth, rows and stack members.

    python benchmarks/growth.py

Work that is linear grows about tenfold, and views of more rows do not grow at all.
"""

import pickle
import time
import timeit
import tracemalloc

import torch

from tensordict import TensorDict, lazy_stack


def wide(size):
    return TensorDict({f"k{i}": torch.zeros(8) for i in range(size)}, [8])


def deep(size):
    return TensorDict({("n",) * level + ("x",): torch.zeros(8) for level in range(size)}, [8])


def long(size):
    return TensorDict(x=torch.zeros(size), s=[str(i) for i in range(size)], batch_size=[size])


def stacked(size):
    return lazy_stack([TensorDict(x=torch.zeros(2), n={"y": torch.zeros(2)}) for _ in range(size)])


AXES = {"keys": (wide, 100), "depth": (deep, 9), "rows": (long, 5000), "members": (stacked, 100)}
OPERATIONS = {
    "slice": lambda td: td[:4],
    "write a row": lambda td: td.__setitem__(0, td[1].clone()),
    "clone": lambda td: td.clone(),
    "cat": lambda td: torch.cat([td, td]),
    "apply": lambda td: td.apply(torch.neg),
    "add": lambda td: td + td,
    "update": lambda td: td.copy().update(td),
    "keys": lambda td: list(td.keys(True, True)),
    "flatten_keys": lambda td: td.flatten_keys().unflatten_keys(),
    "lock": lambda td: td.lock_().unlock_(),
    "pickle": lambda td: pickle.loads(pickle.dumps(td)),
    "repr": repr,
}


def cost(operation, td):
    seconds = min(timeit.repeat(lambda: operation(td), timer=time.process_time, number=3, repeat=5))
    tracemalloc.start()
    operation(td)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main():
    torch.set_num_threads(1)
    print(f"{'time / memory':<16}" + "".join(f"{axis:>16}" for axis in AXES))
    pairs = [(make(size), make(10 * size)) for make, size in AXES.values()]
    for name, operation in OPERATIONS.items():
        costs = [(cost(operation, small), cost(operation, large)) for small, large in pairs]
        cells = [f"{b[0] / a[0]:.1f} / {b[1] / a[1]:.1f}" for a, b in costs]
        print(f"{name:<16}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()

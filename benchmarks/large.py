"""Time and peak memory on 256 MiB of tensors against hand-written torch, and CSV against pandas.

    python benchmarks/large.py

Memory is how far the resident size rises during a call, which only Linux can tell.
"""

import math
import re
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch

import tensordict
from tensordict import TensorDict

ROWS = 8192
MIB = 1 << 20
# On the container, and on each tensor `t` and its partner `u` of two dicts.
CASES = {
    "x.clone()": "t.clone()",
    "x.half()": "t.half()",
    "x + y": "t + u",
    "x * 2": "t * 2",
    "x.add_(y)": "t.add_(u)",
    "x.lerp_(y, 0.5)": "t.lerp_(u, 0.5)",
    "x.update_(y)": "t.copy_(u)",
    "x.sum(0)": "t.sum(0)",
    "x == y": "t == u",
    "x[order]": "t[order]",
    "x[mask]": "t[mask]",
    "x.__setitem__(order, y)": "t.__setitem__(order, u)",
    "x.where(mask, y)": "t.where(mask[:, None], u)",
    "x.masked_fill(mask, 0.0)": "t.masked_fill(mask[:, None], 0.0)",
    "x.gather(0, order)": "t.gather(0, order[:, None].expand_as(t))",
    "x.flip(0)": "t.flip(0)",
    "x.repeat_interleave(2, 0)": "t.repeat_interleave(2, 0)",
    "torch.cat([x, y])": "torch.cat([t, u])",
    "torch.stack([x, y])": "torch.stack([t, u])",
    "torch.full_like(x, 1.0)": "torch.full_like(t, 1.0)",
    "tensordict.pad(x, [0, 8])": "torch.nn.functional.pad(t, [0, 0, 0, 8])",
    "tensordict.lazy_stack([x, y]).contiguous()": "torch.stack([t, u])",
    "x.consolidate()": "t.clone()",
}


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def costs(*functions, turns=5):
    """The least seconds and bytes of each function, in turns."""
    found = [(math.inf, math.inf)] * len(functions)
    for _ in range(turns):
        for place, function in enumerate(functions):
            Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
            before, start = resident("VmRSS"), time.process_time()
            result = function()
            spent = time.process_time() - start, resident("VmHWM") - before
            found[place] = tuple(map(min, found[place], spent))
            del result
    return found


def report(name, ours, plain):
    (seconds, size), (floor, least) = costs(ours, plain)
    print(f"{name:<46}{seconds / floor:7.2f}{size / MIB:9.0f}{least / MIB:9.0f}", flush=True)


def tables(folder):
    rows = 200_000
    numbers = pd.DataFrame({f"c{n}": torch.rand(rows).numpy() for n in range(8)})
    words = numbers.assign(text=[f"row {n}" for n in range(rows)])
    gaps = words.assign(text=[f"row\n{n}" if n % 3 else None for n in range(rows)])
    for name, frame in {"numbers": numbers, "text": words, "gaps and line breaks": gaps}.items():
        frame.to_csv(path := folder / "table.csv", index=False)
        report(f"from_csv, {name}", lambda: tensordict.from_csv(path), lambda: pd.read_csv(path))


def main():
    torch.set_num_threads(1)
    a, b = ({f"k{n}": torch.rand(ROWS, 2048) for n in range(4)} for _ in range(2))
    scope = {"torch": torch, "tensordict": tensordict, "a": a, "b": b}
    scope |= {"x": TensorDict(a, [ROWS]), "y": TensorDict(b, [ROWS])}
    scope |= {"order": torch.randperm(ROWS), "mask": torch.rand(ROWS) < 0.9}
    print(f"{'Call':<46}{'Time':>7}{'MiB':>9}{'by hand':>9}")
    for call, by_hand in CASES.items():
        plain = f"[{by_hand} for t, u in zip(a.values(), b.values())]"
        report(call, eval(f"lambda: {call}", scope), eval(f"lambda: {plain}", scope))
    with tempfile.TemporaryDirectory() as folder:
        tables(Path(folder))


if __name__ == "__main__":
    main()

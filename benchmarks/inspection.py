"""Time describe, assert_finite and diff beside hand-written versions, and a hundred dry runs."""

import functools
import tempfile
import time
import timeit
from pathlib import Path

import torch

import tensordict
from tensordict import TensorDict
from tensordict._dry_run.command import check

HEAD = "from jaxtyping import Float\nfrom torch import Tensor\nfrom tensordict import dry_run\n"
FUNCTION = """
@dry_run
def f{number}(x: Float[Tensor, "b t d"], w: Float[Tensor, "d"]) -> Float[Tensor, "b"]:
    return ((x * w).softmax(-1) @ w).sum({dim})
"""


def describe_by_hand(td):
    return {
        key: (x.shape, x.dtype, x.min().item(), x.max().item(), x.mean().item(), x.isnan().sum())
        for key, x in td.items(True, True)
    }


def assert_finite_by_hand(td):
    for key, x in td.items(True, True):
        assert not x.is_floating_point() or x.isfinite().all(), key


def diff_by_hand(a, b):
    first, second = dict(a.items(True, True)), dict(b.items(True, True))
    shared = [key for key in first if key in second]
    unequal = [
        key
        for key in shared
        if first[key].dtype != second[key].dtype or not torch.equal(first[key], second[key])
    ]
    return unequal + list(first.keys() ^ second.keys())


def seconds(function, *arguments):
    call = functools.partial(function, *arguments)
    return min(timeit.repeat(call, timer=time.process_time, repeat=15, number=5))


def main():
    torch.set_num_threads(1)
    for shape in ((8, 4), (1024, 256)):
        a = TensorDict({(f"g{n % 3}", f"k{n}"): torch.randn(shape) for n in range(12)}, shape[:1])
        for ours, by_hand, arguments in (
            (tensordict.describe, describe_by_hand, [a]),
            (tensordict.assert_finite, assert_finite_by_hand, [a]),
            (tensordict.diff, diff_by_hand, [a, a.clone()]),
        ):
            ratio = seconds(ours, *arguments) / seconds(by_hand, *arguments)
            print(f"{ours.__name__:14} 12 leaves of {list(shape)}: {ratio:.2f} times by hand")
    with tempfile.TemporaryDirectory() as folder:
        for name, dim in (("right", 1), ("wrong", 0)):
            path = Path(folder, f"{name}.py")
            path.write_text(HEAD + "".join(FUNCTION.format(number=n, dim=dim) for n in range(100)))
            start = time.process_time()
            check([str(path)])
            print(f"100 {name} functions: {time.process_time() - start:.2f} s")


if __name__ == "__main__":
    main()

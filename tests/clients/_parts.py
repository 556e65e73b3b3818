"""What the client scripts share: a list of parts, and a way to print any result."""

import random
import sys
import traceback

import numpy
import torch

from tensordict import is_non_tensor, is_tensor_collection, is_tensorclass

PARTS = {}


def part(function):
    PARTS[function.__name__] = function
    return function


def show(name, value):
    """Print the layout of a value, and a weighted mean of each tensor in it."""
    if isinstance(value, torch.Tensor):
        weights = torch.arange(1, value.numel() + 1).view(value.shape)  # So that order counts.
        print(name, list(value.shape), value.dtype, f"{(value.double() * weights).mean():.4f}")
    elif is_non_tensor(value):
        print(name, repr(value.tolist()))
    elif is_tensorclass(value):
        print(name, type(value).__name__)
        show(name, value._tensordict)
    elif is_tensor_collection(value):
        print(name, list(value.batch_size), value.names)
        try:
            entries = dict(value.items())
        except RuntimeError:
            entries = {}
        members = getattr(value, "tensordicts", ())
        if any(set(member.keys()) != set(entries) for member in members):
            entries = dict(enumerate(members))
        for key in sorted(entries):
            show(f"{name}/{key}", entries[key])
    elif isinstance(value, (dict, list, tuple)):
        for key, item in sorted(value.items()) if isinstance(value, dict) else enumerate(value):
            show(f"{name}/{key}", item)
    else:
        print(name, value)


def main():
    """Run the parts that the command line names, or all. One that fails does not hide the rest."""
    torch.set_num_threads(1)
    failed = []
    for name in sys.argv[1:] or PARTS:
        torch.manual_seed(0)
        numpy.random.seed(0)
        random.seed(0)
        print(f"== {name}", flush=True)
        try:
            PARTS[name]()
        except Exception:
            traceback.print_exc()
            failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)

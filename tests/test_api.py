"""Released names and signatures keep working.

`python -m tests.test_api` adds what is new to the snapshot. Removing or changing a line by hand
breaks a program that someone has written.
"""

import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import tensordict

SNAPSHOT = Path(__file__).with_name("api_snapshot.txt")
MODULES = [
    *("", ".backend", ".base", ".functional", ".memmap", ".persistent", ".store", ".tensorclass"),
    *(".tensordict", ".typedtensordict", ".utils", ".nn", ".nn.common", ".nn.distributions"),
    *(".nn.probabilistic", ".nn.utils"),
]


def parameters(thing):
    """Names, kinds and defaults, without annotations, whose spelling varies between Pythons."""
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return ""
    literal = (type(None), bool, int, float, str, tuple)
    shown = [
        p.replace(
            annotation=p.empty,
            default=p.default if p.default is p.empty or type(p.default) in literal else ...,
        )
        for p in signature.parameters.values()
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("tensordict")


def describe(path, thing, seen):
    if not (callable(thing) and ours(thing)) or thing in seen:
        yield path
        return
    seen.add(thing)
    if not inspect.isclass(thing):
        yield path + parameters(thing)
        return
    yield path + (parameters(thing.__init__) if ours(thing.__init__) else "")
    common = (
        issubclass(thing, tensordict.TensorCollection) and thing is not tensordict.TensorCollection
    )
    for name in dir(thing):
        owner = next((base for base in thing.__mro__ if name in vars(base)), None)
        if (
            name.startswith("_")
            or not ours(owner)
            or (common and owner in tensordict.TensorCollection.__mro__)
        ):
            continue
        member = getattr(thing, name, None)
        yield f"{path}.{name}" + (parameters(member) if inspect.isroutine(member) else "")


def surface():
    lines, seen = set(), set()
    for suffix in MODULES:
        module = importlib.import_module("tensordict" + suffix)
        for name in module.__all__:
            lines.update(describe(f"{module.__name__}.{name}", getattr(module, name), seen))
    return lines


def test_the_snapshot_matches():
    recorded, current = set(SNAPSHOT.read_text().splitlines()), surface()
    assert not recorded - current, "These released names or signatures have changed."
    assert not current - recorded, "Record these with: python -m tests.test_api"


def test_every_public_name_has_a_docstring():
    for suffix in MODULES:
        module = importlib.import_module("tensordict" + suffix)
        for thing in [getattr(module, name) for name in module.__all__]:
            members = inspect.getmembers(thing) if inspect.isclass(thing) else []
            for name, member in [(module.__name__, thing), *members]:
                if callable(member) and ours(member) and not name.startswith("_"):
                    assert inspect.getdoc(member), (thing, name)


def test_import_is_light():
    heavy = [
        "torch._dynamo",
        "h5py",
        "zarr",
        "redis",
        "pandas",
        "pyarrow",
        "safetensors",
        "tensordict._backends",
        "tensordict._containers.stores",
    ]
    program = (
        "import gc, sys, torch; before = set(sys.modules); import tensordict\n"
        f"print(gc.isenabled(), *[m for m in {heavy} if m in sys.modules and m not in before])\n"
        "print(tensordict.store.TensorDictStore is tensordict.TensorDictStore, end=' ')\n"
        "print(callable(tensordict.memmap))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True) == "True\nTrue True\n"
    )


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(surface())) + "\n")

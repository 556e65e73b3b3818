"""A process that runs the table's rows on one library, since they all have the same import name."""

import gc
import json
import os
import subprocess
import sys
import time
import warnings
from dataclasses import astuple
from pathlib import Path

from tests.calls.table import CALLS, Scene

ROOT = Path(__file__).parents[2]
# By default glibc returns large blocks to the system, and page faults then swamp a short timing.
STEADY = {
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
}
PREPARING_SECONDS = 0.001


class RowError(Exception):
    """A row raised in the worker."""


class Worker:
    """The parent's end. `folder` holds the `tensordict` package to run."""

    def __init__(self, folder):
        self.folder = Path(folder).resolve()
        if not (self.folder / "tensordict" / "__init__.py").is_file():
            raise SystemExit(f"There is no tensordict package in {folder}.")
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", __spec__.name, str(self.folder)],
            cwd=ROOT,
            env={**os.environ, **STEADY},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, action, *arguments):
        plain = [astuple(item) if isinstance(item, Scene) else item for item in arguments]
        print(json.dumps([action, *plain]), file=self.process.stdin, flush=True)

    def receive(self):
        line = self.process.stdout.readline()
        if not line:
            raise SystemExit(f"The worker for {self.folder} ended with {self.process.wait()}.")
        reply = json.loads(line)
        if "error" in reply:
            raise RowError(reply["error"])
        return reply["value"]

    def ask(self, action, *arguments):
        self.send(action, *arguments)
        return self.receive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.communicate()


class Stopwatch:
    """Times a row in a loop of its own, so that no wrapper call counts."""

    def __init__(self, call, scene):
        self.call, self.scene = call, scene
        self.clock = time.perf_counter if "waits" in call.marks else time.process_time
        start = time.perf_counter()
        self.arguments, scope = self.prepare()
        self.preparing = time.perf_counter() - start
        self.names = [name for name in call.variables if name in scope]
        source = (
            "def loop(_turns, _clock):\n"
            "    _start = _clock()\n"
            f"    for {', '.join(self.names)}, in _turns:\n"
            f"        {call.code}\n"
            "    return _clock() - _start"
        )
        defined = {}
        exec(source, defined)
        self.loop = defined["loop"]
        self.unused = self.arguments, scope

    def prepare(self):
        from tests.calls.samples import Samples

        samples = Samples(self.scene)
        return samples, samples.scope(self.call)

    def seconds(self, calls):
        """The time of one call, as the mean of several."""
        if "once" not in self.call.marks:
            prepared = [self.unused] * calls
        elif self.unused:
            prepared, self.unused = [self.unused], None
        else:
            affordable = max(1, int(PREPARING_SECONDS / self.preparing))
            prepared = [self.prepare() for _ in range(min(calls, affordable))]
        turns = [tuple(scope[name] for name in self.names) for _, scope in prepared]
        # Reading the clock takes a system call, which would show in a single short call.
        overhead = min(self.loop((), self.clock) for _ in range(2))
        return max(self.loop(turns, self.clock) - overhead, 1e-8 * len(turns)) / len(turns)


class Actions:
    """What the parent may ask for."""

    def start(self, code, scene):
        self.stopwatch = None
        gc.collect(0)
        self.stopwatch = Stopwatch(CALLS[code], Scene(*scene))
        modules = len(sys.modules)
        seconds = self.stopwatch.seconds(1)
        # A call that imports a library says nothing of the next one.
        return seconds if len(sys.modules) == modules else self.stopwatch.seconds(1)

    def time(self, calls, samples):
        return min(self.stopwatch.seconds(calls) for _ in range(samples))

    def observe(self, code, scene):
        from tests.calls.facts import observe

        gc.collect(0)
        return observe(CALLS[code], Scene(*scene))

    def keywords(self):
        from tests.calls.keywords import keywords

        return keywords()


def serve(folder):
    # What a library prints must not pass for a reply.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path.insert(0, folder)
    warnings.simplefilter("ignore")
    import tensordict

    assert Path(tensordict.__file__).is_relative_to(folder), tensordict.__file__
    warnings.showwarning = lambda *arguments, **options: None
    gc.disable()
    actions = Actions()
    for line in sys.stdin:
        action, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(actions, action)(*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])

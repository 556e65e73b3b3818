"""Time every row of the table in tests/calls beside PyPI's tensordict, and beside a git revision.

    python -m benchmarks.wide --peer DIR [--revision REV] [--only REGEX] [--scene WORDS]

A case is a row in a scene: a kind of container, a layout, numbers or strings, tiny or large. Each
library lives in a process of its own. They take turns at each case, make the same number of calls,
and count their least CPU time, so that other work on the machine hardly shows.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tests.calls.table import CONTAINERS, CONTENTS, LAYOUTS, ROWS, SCENES, SIZES, Call, Scene
from tests.calls.worker import ROOT, RowError, Worker

OURS, PEER = "ours", "PyPI"
START, END = "<!-- make bench-wide -->", "<!-- end -->"
SLOWER = 1 / 1.15
NOISE = 0.4
SAMPLE_SECONDS = 0.0002
MOST_CALLS = 200
SECOND_LOOKS = 3
LONG_SECONDS = 0.004
VERY_LONG_SECONDS = 0.05


@dataclass
class Case:
    call: Call
    scene: Scene
    seconds: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)

    def speed(self, library):
        """How many times as fast as `library` this checkout is; None if either raised."""
        if OURS in self.seconds and library in self.seconds:
            return self.seconds[library] / self.seconds[OURS]
        return None

    def is_in_doubt(self):
        """Whether it looks slower than another library, by as little as noise can explain."""
        return any(NOISE < (self.speed(library) or 1) < SLOWER for library in self.seconds)


def measure(case, workers, turns):
    """Lower the case's times to the least that these turns see."""

    def ask(library, *request):
        try:
            seconds = workers[library].ask(*request)
        except RowError as error:
            case.errors[library] = str(error)
            case.seconds.pop(library, None)
        else:
            case.seconds[library] = min(seconds, case.seconds.get(library, math.inf))

    for library in workers:
        if library not in case.errors:
            ask(library, "start", case.call.code, case.scene)
    for turn in range(turns):
        slowest = max(case.seconds.values(), default=0)
        if len(case.seconds) < 2 or (turn and slowest > LONG_SECONDS):
            return
        calls = min(MOST_CALLS, math.ceil(SAMPLE_SECONDS / slowest))
        # The first sample after another process has run finds the processor's caches cold.
        samples = 2 if slowest < LONG_SECONDS else 1
        for library in list(case.seconds):
            if case.seconds[library] < VERY_LONG_SECONDS or case.is_in_doubt():
                ask(library, "time", calls, samples)


def measure_all(cases, workers, turns):
    for done, case in enumerate(cases):
        if sys.stderr.isatty():
            print(f"{done} of {len(cases)}", end="\r", file=sys.stderr)
        measure(case, workers, turns)
    # A burst of noise can last through all turns of a case, so come back to those that look slow.
    for _ in range(SECOND_LOOKS):
        for case in cases:
            if case.is_in_doubt() and max(case.seconds.values()) < VERY_LONG_SECONDS:
                measure(case, workers, turns)


def groups(cases):
    yield "all", cases
    for word in (*CONTAINERS, *LAYOUTS, *CONTENTS, *SIZES):
        yield word, [case for case in cases if word in str(case.scene).split()]
    for area in sorted({case.call.area for case in cases}):
        yield area, [case for case in cases if case.call.area == area]


def summaries(timed, library):
    for name, group in groups(timed):
        if speeds := [case.speed(library) for case in group]:
            slower = sum(speed < SLOWER for speed in speeds)
            yield name, len(speeds), statistics.geometric_mean(speeds), slower


def report(cases, library, listed):
    timed = sorted((c for c in cases if c.speed(library)), key=lambda case: case.speed(library))
    print(
        f"\n== Against {library}, which raises in {sum(library in c.errors for c in cases)} cases"
    )
    print(f"{'':<14}{'cases':>7}{'times as fast':>15}{'over 15% slower':>17}")
    for name, count, mean, slower in summaries(timed, library):
        print(f"{name:<14}{count:>7}{mean:>15.2f}{slower:>17}")
    print(f"\nThe slowest\n{'speed':>6}{'our µs':>11}{'their µs':>11}  {'scene':<32}call")
    for case in timed[:listed]:
        times = "".join(f"{case.seconds[name] * 1e6:11.2f}" for name in (OURS, library))
        print(f"{case.speed(library):6.2f}{times}  {case.scene!s:<32}{case.call.code}")


def plot(cases, file):
    """A point for each case, by the time that PyPI's tensordict takes and our speed against it."""
    from matplotlib import pyplot

    pyplot.rcParams.update({"font.size": 9, "axes.titlesize": 9})
    figure, panels = pyplot.subplots(1, 3, figsize=(9, 4), sharex=True, sharey=True)
    for container, axes in zip(CONTAINERS, panels, strict=True):
        shown = [case for case in cases if case.speed(PEER) and case.scene.container == container]
        for size, colour in zip(SIZES, ("#4051b5", "#e07b00"), strict=True):
            sized = [case for case in shown if case.scene.size == size]
            times = [case.seconds[PEER] * 1e6 for case in sized]
            speeds = [case.speed(PEER) for case in sized]
            axes.scatter(times, speeds, 6, colour, alpha=0.5, linewidths=0, label=f"{size} tensors")
        mean = statistics.geometric_mean([case.speed(PEER) for case in shown] or [1])
        axes.axhline(1, color="black", linewidth=0.8)
        axes.axhline(SLOWER, color="black", linewidth=0.8, linestyle=":")
        axes.set(xscale="log", yscale="log", xlabel="PyPI's time, µs")
        axes.set_title(f"{container}: {len(shown)} cases, mean {mean:.2f}")
    panels[0].set_ylabel("times as fast as PyPI's tensordict")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].legend(loc="upper left", markerscale=2)
    figure.tight_layout()
    figure.savefig(file, dpi=130)


def write_page(cases, page):
    """Replace the figures between the two marks of a page, and the plot beside it."""
    timed = sorted((c for c in cases if c.speed(PEER)), key=lambda case: case.speed(PEER))
    lines = [
        "| Cases | Number | Times as fast, geometric mean | Over 15% slower |",
        "|---" * 4 + "|",
    ]
    for name, count, mean, slower in summaries(timed, PEER):
        lines.append(f"| {name} | {count:,} | {mean:.2f} | {slower} |")
    picture = page.with_suffix(".png")
    lines += [
        "",
        f"![How many times as fast as PyPI's tensordict each case is]({picture.name})",
        "",
    ]
    lines += [
        "The dotted line marks 15% slower. The ten slowest calls, each in its worst scene:",
        "",
    ]
    lines += ["| Call | Scene | µs | PyPI, µs | Times as fast |", "|---" * 5 + "|"]
    worst = {case.call: case for case in reversed(timed)}
    for case in [case for case in timed if worst[case.call] is case][:10]:
        times = " | ".join(f"{case.seconds[name] * 1e6:,.1f}" for name in (OURS, PEER))
        lines.append(f"| `{case.call.code}` | {case.scene} | {times} | {case.speed(PEER):.2f} |")
    before, rest = page.read_text().split(START)
    page.write_text("\n".join([before + START, "", *lines, "", rest[rest.index(END) :]]))
    plot(cases, picture)


def export(revision, folder):
    archive = subprocess.check_output(["git", "archive", revision, "tensordict"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def select(only, words, every_scene):
    return [
        Case(call, scene)
        for call in ROWS
        if "untimed" not in call.marks and (call.area == only or re.search(only, call.code))
        for scene in (filter(call.fits, SCENES) if every_scene else call.spread())
        if set(words.split()) <= set(str(scene).split())
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--peer", metavar="DIR", help="the folder into which PyPI's tensordict is installed")
    add("--revision", metavar="REV", help="also time this git revision")
    add("--only", metavar="REGEX", default="", help="the rows that match, or an area: shapes, ...")
    add("--scene", metavar="WORDS", default="", help="the scenes with these words: 'lazy tiny'")
    add("--every-scene", action="store_true", help="all 36 scenes of each row, in place of six")
    add("--turns", metavar="N", type=int, default=2, help="turns of each library at a case")
    add("--slowest", metavar="N", type=int, default=10, help="how many cases to list")
    add("--json", metavar="FILE", type=Path, help="write the times of all cases")
    add("--page", metavar="FILE", type=Path, help="rewrite the figures and the plot of a page")
    options = parser.parse_args()
    cases = select(options.only, options.scene, options.every_scene)
    if not cases:
        parser.error("no case matches")
    if not (options.peer or (options.revision and not options.page)):
        parser.error("--peer is needed, or --revision without --page")

    with ExitStack() as stack:
        folders = {OURS: ROOT, PEER: options.peer}
        if options.revision:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            folders[options.revision] = export(options.revision, scratch)
        workers = {name: stack.enter_context(Worker(at)) for name, at in folders.items() if at}
        measure_all(cases, workers, options.turns)

    for library in list(workers)[1:]:
        report(cases, library, options.slowest)
    if options.peer and options.revision:
        times = [case.seconds for case in cases if len(case.seconds) == len(workers)]
        mean = statistics.geometric_mean([t[PEER] / t[options.revision] for t in times] or [1])
        print(f"\n{options.revision} is {mean:.2f} times as fast as {PEER}.")
    if options.json:
        rows = [
            {"call": c.call.code, "area": c.call.area, "scene": str(c.scene), "seconds": c.seconds}
            for c in cases
        ]
        options.json.write_text(json.dumps(rows, indent=1) + "\n")
    if options.page:
        write_page(cases, options.page)
    failed = [case for case in cases if OURS in case.errors]
    for case in failed:
        print(f"FAILED {case.call.code}  [{case.scene}]  {case.errors[OURS]}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())

"""One call of a subject, with one choice of inputs."""

from __future__ import annotations

import contextlib
import linecache
import math
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType

from tensordict._dry_run import sandbox
from tensordict._dry_run.checks import failures
from tensordict._dry_run.checks.problems import Problem, SourceLine
from tensordict._dry_run.checks.results import Matcher
from tensordict._dry_run.checks.silent import Rules
from tensordict._dry_run.checks.watch import TooLarge, Watch
from tensordict._dry_run.inputs import sizes as sizing
from tensordict._dry_run.inputs.builder import InputBuilder, UnbuildableError
from tensordict._dry_run.inputs.sizes import Recipe
from tensordict._dry_run.inputs.tensors import Filler
from tensordict._dry_run.sandbox import Clock, TimeLimit
from tensordict._dry_run.subjects import Subject


@dataclass
class Trial:
    """How one call went.

    Attributes:
        sizes: The size that each dimension had.
        failures: The exception, or what is wrong with the result. Other inputs may do better.
        silent: What the rules found on the way.
        progress: How far it came. Of two failed trials, the further is nearer the real mistake.
        guesses: Where an annotation said too little.
        refused: Whether the user's own `raise` or `assert` ended it.
        work: Roughly how many elements it computed.
    """

    recipe: Recipe
    sizes: dict[str, int] = field(default_factory=dict)
    failures: list[Problem] = field(default_factory=list)
    silent: list[Problem] = field(default_factory=list)
    progress: tuple[int, int] = (-1, 0)
    guesses: list[str] = field(default_factory=list)
    refused: bool = False
    work: int = 0

    @property
    def returned(self) -> bool:
        """Whether the call came to its end."""
        return self.progress[0] > 0

    @property
    def is_final(self) -> bool:
        """Whether there is no point in calling the subject again, in any way."""
        return any(problem.code in ("timeout", "argument") for problem in self.failures)


def attempt(
    subject: Subject, recipe: Recipe, case: int, clock: Clock, budget: float = math.inf
) -> Trial:
    """Build the arguments, make the call and judge it."""
    survey = subject.survey
    sizes = sizing.choose(survey, recipe, subject.literals)
    filler = Filler(span=sizes.of(recipe.span) if recipe.span else 2, ordered=recipe.ordered)
    builder, rules = InputBuilder(survey, sizes, filler, case, recipe.loose), Rules(survey, sizes)
    watch = Watch(rules, subject.place.path, clock, budget)
    trial = Trial(recipe, guesses=builder.guesses)
    try:
        with sandbox.isolated(), clock.enforced():
            with watch.active():
                call = subject.prepare(builder)
                for name, tensor in builder.tensors:
                    rules.add_argument(name, tensor)
                with _frames_of(getattr(subject.function, "__code__", None)) as frames:
                    result = call()
            matcher = Matcher({**sizes.known, **builder.runs}, survey)
            # A frame that has ended still knows the line on which it returned.
            places = [SourceLine(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
            stack = tuple([place for place in places if watch.is_own(place.path)])
            found = matcher.run(result, subject.expected)
            trial.failures = [problem._replace(stack=stack) for problem in found]
            trial.progress = 1, -matcher.distance - len(found)
    except TooLarge:
        trial.failures = [Problem("exception", ("the tensors grew too large for a dry run",))]
    except TimeLimit as error:
        message = (
            f"the dry run did not end within {clock.seconds:g} s; give smaller sizes as keywords "
            "of @dry_run, or raise --timeout"
        )
        trial.failures = [Problem("timeout", (message,), watch.lines_of(error))]
    except UnbuildableError as error:
        advice = f"annotate it more exactly, or give a value, as in @dry_run({error.name}=...)"
        trial.failures = [Problem("argument", (f"{error}; {advice}",))]
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # Also `SystemExit`, which must not end the check.
        problem = failures.explain(error, watch.culprit(error))
        trial.failures = [problem._replace(stack=watch.lines_of(error))]
        trial.progress, trial.refused = (0, len(watch.sites)), _is_deliberate(error, watch)
    trial.sizes = {
        name: size for name, size in sizes.known.items() if name in sizes.used | survey.fixed
    }
    trial.silent, trial.work = list(watch.problems.values()), watch.work
    return trial


@contextlib.contextmanager
def _frames_of(code: CodeType | None) -> Iterator[list[FrameType]]:
    """Catch the frame in which some code first runs, unless a profiler is at work."""
    frames: list[FrameType] = []

    def catch(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_code is code:
            frames.append(frame)
            sys.setprofile(None)

    if sys.getprofile() is not None:
        yield frames
        return
    sys.setprofile(catch)
    try:
        yield frames
    finally:
        sys.setprofile(None)


def _is_deliberate(error: BaseException, watch: Watch) -> bool:
    """Say whether the user's code itself refused its input, for another reason than a size."""
    frame, number = list(traceback.walk_tb(error.__traceback__))[-1]
    if not watch.is_own(frame.f_code.co_filename):
        return False
    line = linecache.getline(frame.f_code.co_filename, number).lstrip()
    is_assertion = isinstance(error, AssertionError)
    return line.startswith("raise ") or (is_assertion and not re.search(r"shape|size|len\(", line))

"""A whole dry run: looking for inputs that the code accepts, and reporting what no input mends.

Right code often needs more than distinct primes: an image that halves five times, a width that
divides into heads, a wave longer than its window. So a failure counts only if it stays through a
series of other inputs, and the attempt that came furthest is the one that is reported.
"""

from __future__ import annotations

import math
import re
from collections.abc import Container, Iterator

from tensordict._dry_run.checks.problems import Problem, SourceLine, Twin, spell
from tensordict._dry_run.findings import Finding, unless_ignored
from tensordict._dry_run.inputs import sizes as sizing
from tensordict._dry_run.inputs import slots
from tensordict._dry_run.inputs.sizes import Recipe
from tensordict._dry_run.inputs.survey import LOOSE, Survey
from tensordict._dry_run.sandbox import Clock
from tensordict._dry_run.subjects import Subject
from tensordict._dry_run.trials import Trial, attempt

TIMEOUT = 20.0
"""The seconds that one dry run may take, unless the user says otherwise."""

_MAX_CASES = 6
_TOO_SMALL = re.compile(
    r"small|larger|greater|exceed|less than|at least|out of|divisi|multiple|invalid for|padding|"
    r"zero|empty|expected 0|maximum|more than|multiply up|even|//",
    re.IGNORECASE,
)
_MAX_WORK = 2**25  # Elements that a further attempt may compute, however small the first was.


def run(subject: Subject, timeout: float = TIMEOUT) -> list[Finding]:
    """Dry-run one subject."""
    try:
        subject.read()
    except Exception as error:  # Reading runs default factories, which may raise anything.
        problem = Problem("argument", (str(error),))
        return unless_ignored(problem, str(error), subject)
    clock, recipe = Clock(timeout), Recipe()
    trials: dict[int, Trial] = {}
    for case in range(min(subject.survey.cases, _MAX_CASES)):
        trial = trials[case] = _best_trial(subject, recipe, case, clock)
        recipe = recipe if trial.failures else trial.recipe
        if trial.is_final:
            break
    # Code may insist on an optional value, or refuse one of two, as long as some case runs.
    accepted = any(not trial.refused for trial in trials.values())
    findings: list[Finding] = []
    for case, trial in trials.items():
        if accepted and trial.refused:
            trial.failures = []
        # A mistake that every case meets is reported once, as the first case saw it.
        seen = {(SourceLine(finding.path, finding.line), finding.code) for finding in findings}
        findings += dict.fromkeys(_findings(subject, trial, case, clock, seen))
    return findings


def _best_trial(subject: Subject, start: Recipe, case: int, clock: Clock) -> Trial:
    """A trial that passes if there is one, or else the one that came furthest."""
    best = attempt(subject, start, case, clock)
    tried, least = {_inputs(subject, start)}, best.work
    while best.failures and not best.is_final:
        for recipe in _alternatives(subject.survey, best):
            if clock.left < clock.seconds / 2:
                return best
            if (inputs := _inputs(subject, recipe)) in tried:
                continue
            tried.add(inputs)
            budget = 10 * least + _MAX_WORK / (4 if best.returned else 1)
            trial = attempt(subject, recipe, case, Clock(clock.left / 2), budget)
            if not trial.is_final and (not trial.failures or trial.progress > best.progress):
                best = trial
                break  # One obstacle is passed. The next may need any of the alternatives.
        else:
            break
    return best


def _inputs(subject: Subject, recipe: Recipe) -> object:
    """What a recipe comes to. Many give the same for a given subject."""
    sizes = sizing.choose(subject.survey, recipe, subject.literals).known
    return tuple(sorted(sizes.items())), recipe.loose, recipe.span, recipe.ordered


def _alternatives(survey: Survey, failed: Trial) -> Iterator[Recipe]:
    """Other inputs to try after a failure, the cheapest first."""
    recipe, dimensions = failed.recipe, survey.dimensions
    if survey.has_loose and recipe.loose is None:
        stated = [[n for n in s if isinstance(n, str)] for s in survey.shapes if s != [LOOSE]]
        leading = next((names for names in stated if names and names[0] in survey.stated), [])
        for loose in ([LOOSE, f"{LOOSE}2"], leading[:1], leading[:2], leading):
            if loose:
                yield recipe._replace(loose=tuple(loose))
        if any(slots.named_batch(cls) for cls in survey.classes):
            yield recipe._replace(loose=())
    if any(problem.firm for problem in failed.failures):
        return
    yield recipe._replace(shift=1)
    yield recipe._replace(counts="large")
    # An index into the wrong dimension fits if that one is the larger, so it gets no such chance.
    if "index" not in _text(failed).lower():
        yield recipe._replace(reverse=True)
    if survey.has_integers:
        yield from (recipe._replace(span=name) for name in dimensions)
    yield recipe._replace(ordered=True)
    if not _confuses_dimensions(survey, failed):
        yield from _larger(survey, failed)


def _larger(survey: Survey, failed: Trial) -> Iterator[Recipe]:
    """Sizes that are larger and have more factors."""
    base = failed.recipe._replace(counts="by name", reverse=False, shift=0)
    yield base._replace(unit=8, scaled="last")
    yield base._replace(unit=8, scaled="all")
    if not _may_need_more(survey, failed):
        return
    yield base._replace(unit=16, scaled="last", counts="halving")
    given = [n for n in (survey.defaults | survey.given).values() if type(n) is int and 1 < n < 64]
    for unit in (min(math.lcm(*given), 256), 32, 24, 20):
        yield base._replace(unit=unit, scaled="last")
        yield base._replace(unit=unit, scaled="inner")
        yield base._replace(unit=unit, scaled="all" if unit < 32 else "inner")
    if "layer's sizes" not in _text(failed):  # No length of the input changes a layer's width.
        yield base._replace(unit=1280, scaled="wave")
        yield base._replace(unit=128, scaled="last")
        yield base._replace(unit=12800, scaled="wave")


def _text(trial: Trial) -> str:
    return " ".join(part for p in trial.failures for part in p.parts if isinstance(part, str))


def _confuses_dimensions(survey: Survey, trial: Trial) -> bool:
    """Say whether one dimension stands where another must, which no larger size mends."""
    named = {1, *trial.sizes.values()}
    # A slice to a given length, such as `x[:, :size]`, comes out short if the input is.
    is_cut = trial.returned and any(name in trial.sizes for name in survey.fixed)
    return not is_cut and any(p.mixes_up and named.issuperset(p.sizes) for p in trial.failures)


def _may_need_more(survey: Survey, trial: Trial) -> bool:
    """Say whether a failure looks like one of a size that is too small or does not divide."""
    if any(problem.code == "broadcast" for problem in trial.silent):
        return False  # It most likely follows from that.
    is_own_check = any(not p.sizes and p.code in ("shape", "exception") for p in trial.failures)
    if is_own_check or _TOO_SMALL.search(_text(trial)):
        return True
    # A size that is no dimension was computed by the code, and may have been rounded on the way.
    named = {1, *trial.sizes.values()}
    is_computed = not all(named.issuperset(problem.sizes) for problem in trial.failures)
    return is_computed or (trial.returned and any(name in trial.sizes for name in survey.fixed))


def _findings(
    subject: Subject, trial: Trial, case: int, clock: Clock, seen: Container[tuple[SourceLine, str]]
) -> list[Finding]:
    """Put the problems of a trial into words, after a second run has told names from chance."""
    problems = [
        problem
        for problem in (*trial.silent, *_unexplained(trial))
        if ((*problem.stack, subject.place)[0], problem.code) not in seen
    ]
    twin = None
    if not trial.is_final and any(p.sizes for p in problems) and clock.left > 0:
        recipe = trial.recipe._replace(shift=trial.recipe.shift + 1)
        twin = attempt(subject, recipe, case, Clock(clock.left), _MAX_WORK + 30 * trial.work)
    findings = []
    for problem in problems:
        others = [*twin.silent, *twin.failures] if twin else []
        other = next((other for other in others if problem.resembles(other)), None)
        if problem in trial.silent and problem.sizes and _is_chance(problem, other, trial, twin):
            continue
        message = spell(problem, trial.sizes, Twin(other, twin.sizes) if other and twin else None)
        if problem in trial.failures and not trial.is_final:
            message += _context(subject, trial, problem, case)
        findings += unless_ignored(problem, message, subject)
    return findings


def _unexplained(trial: Trial) -> list[Problem]:
    """The failures, without those that only follow from what a rule has reported."""
    wiring = [problem.stack for problem in trial.silent if problem.code == "wiring"]
    return [p for p in trial.failures if not (p.code == "wiring" and p.stack in wiring)]


def _is_chance(problem: Problem, other: Problem | None, trial: Trial, twin: Trial | None) -> bool:
    """Say whether a rule only fired because two sizes happened to be equal."""
    if other is not None:
        return problem.suspect is not None and problem.suspect == other.suspect
    came_as_far = twin is not None and (twin.returned or twin.progress >= trial.progress)
    return came_as_far or problem.suspect is not None


def _naming_advice(survey: Survey, trial: Trial, problem: Problem) -> list[str]:
    """Where a parameter meets a dimension of another name, the two may be meant as one."""
    met = [part for part in problem.parts if isinstance(part, int)]
    met += [part[-1] for part in problem.parts if isinstance(part, tuple) and part]
    names = [name for name, size in trial.sizes.items() if size in met]
    parameters = {*survey.parameters, *survey.defaults}
    if parameters & set(survey.dimensions):
        return []
    return [
        f"if `{dimension}` is `{parameter}`, give both one name"
        for dimension in names
        for parameter in names
        if dimension in survey.dimensions and parameter in parameters
    ][:1]


def _context(subject: Subject, trial: Trial, problem: Problem, case: int) -> str:
    """What the reader must know of the inputs: their sizes, and what had to be guessed."""
    notes = []
    quoted = " ".join(part for part in problem.parts if isinstance(part, str))
    numbers = set(map(int, re.findall(r"\b\d+\b", quoted)))
    sizes = [f"{name}={size}" for name, size in trial.sizes.items() if size in numbers]
    if sizes:
        notes.append(", ".join(sizes))
    if case % 2 and subject.survey.has_optional:
        notes.append("with optional values unset")
    notes += _naming_advice(subject.survey, trial, problem)
    wrong_rank = problem.firm and problem.code == "shape"
    if wrong_rank if trial.returned else not problem.firm or problem.code == "wiring":
        notes += dict.fromkeys(trial.guesses[:2])
    return f" ({'; '.join(notes)})" if notes else ""

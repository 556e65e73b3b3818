"""Each checker, run once on all of cases/ and on the examples in the docs."""

import functools
import runpy
import typing

import corpus
import pytest
import typeguard
from checkers import CHECKERS, ROOT, CheckerFailed, run

DOCUMENTED = [kind for kind, entry in corpus.KINDS.items() if "row" in entry]


@pytest.fixture(scope="module")
def diagnostics_of(tmp_path_factory):
    @functools.cache
    def check(checker):
        folder = tmp_path_factory.mktemp(checker).resolve()
        corpus.copy_for(checker, folder)
        try:
            return CHECKERS[checker](folder)
        except CheckerFailed as failure:  # Cached as well, so that it is not run for each case.
            return failure

    def diagnostics(checker):
        result = check(checker)
        if isinstance(result, CheckerFailed):
            pytest.fail(str(result), pytrace=False)
        return result

    return diagnostics


@pytest.mark.parametrize(
    ("checker", "case"),
    [
        pytest.param(checker, case, id=f"{checker}-{case.name}")
        for checker in CHECKERS
        for case in corpus.CASES
        if checker in case.checkers
    ],
)
def test_diagnostics_match_the_marks(diagnostics_of, checker, case):
    mismatches = case.mismatches(checker, diagnostics_of(checker))
    assert not mismatches, "\n".join(mismatches)


@pytest.mark.parametrize("checker", CHECKERS)
def test_the_checker_ran_and_reported_only_on_the_cases(diagnostics_of, checker):
    files = {item.file for item in diagnostics_of(checker)}
    assert "wrong/constructors.py" in files
    assert files <= {case.name for case in corpus.CASES}


def test_a_checker_that_cannot_start_is_a_failure(tmp_path):
    with pytest.raises(CheckerFailed):
        run(tmp_path, "a_checker_that_is_not_installed")


@pytest.mark.parametrize("case", corpus.RIGHT, ids=lambda case: case.name)
def test_right_programs_run_and_have_the_types_that_checkers_infer(case, monkeypatch, tmp_path):
    monkeypatch.setattr(typing, "assert_type", typeguard.check_type)
    monkeypatch.syspath_prepend(corpus.HERE / "cases")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(case.path), run_name="__main__")


@pytest.mark.parametrize("kind", DOCUMENTED)
def test_each_documented_kind_is_tried_on_every_checker(kind):
    tried = {c for case in corpus.CASES if kind in case.kinds.values() for c in case.checkers}
    assert tried == set(CHECKERS)


@pytest.mark.parametrize("kind", DOCUMENTED)
def test_the_docs_say_what_each_checker_does(kind):
    entry = corpus.KINDS[kind]
    # For a mistake, "yes" is a report. For a right program, it is silence.
    cells = ["yes" if (c in entry) != entry.get("right", False) else "no" for c in CHECKERS]
    assert f"| {entry['row']} | {' | '.join(cells)} |" in (ROOT / "docs/typing.md").read_text()

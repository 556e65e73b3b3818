"""Programs from several fields, as they are and with one mistake planted in each function."""

import re
import shutil
from pathlib import Path

import pytest

from tensordict._dry_run.command import check

CORPUS = Path(__file__).parent / "corpus"
PLANTED = re.compile(r"^( .*)  # (.+) => (.+)$", re.MULTILINE)
# The wrong reshape gives the right shape, and moves no dimension that keeps its size.
MISSED = {"patches"}


def planted(source):
    def plant(found):
        assert found[2] in found[1]
        return found[3].join(found[1].rsplit(found[2], 1))

    return PLANTED.subn(plant, source)


@pytest.mark.parametrize("name", ["vision", "graphs", "audio", "idioms"])
def test_right_programs_draw_no_report(name, tmp_path):
    path = Path(shutil.copy(CORPUS / f"{name}.py", tmp_path))
    findings, runs = check([str(path)])
    assert [str(finding) for finding in findings] == []
    assert runs == len(re.findall(r"^ *@(tensordict\.)?(dry_run|checked)", path.read_text(), re.M))


@pytest.mark.parametrize("name", ["vision", "graphs", "audio"])
def test_each_planted_mistake_is_caught(name, tmp_path):
    source, mistakes = planted((CORPUS / f"{name}.py").read_text())
    (tmp_path / "planted.py").write_text(source)
    findings, runs = check([str(tmp_path / "planted.py")])
    missed = {name for name in MISSED if f"def {name}(" in source}
    assert mistakes == runs == len({finding.target for finding in findings} | missed)
    assert not {finding.code for finding in findings} & {"argument", "import", "timeout"}

"""Run every row of the table on this package and on PyPI's tensordict, and compare the facts.

    python -m tests.calls.compare DIR [--only REGEX]

It fails for a difference that `declared.py` lacks, for a declaration that no longer applies, and
for a keyword of PyPI's tensordict that is not accepted here.
"""

import argparse
import re
import sys
from collections import Counter

from tests.calls.declared import DECLARED, LEFT_OUT
from tests.calls.differences import differences
from tests.calls.table import ROWS
from tests.calls.worker import ROOT, RowError, Worker


def ask_both(workers, *request):
    """The answers, with the text of an error in the place of one."""
    for worker in workers:
        worker.send(*request)
    for worker in workers:
        try:
            yield worker.receive()
        except RowError as error:
            yield str(error)


def missing_keywords(peer, ours):
    for path, theirs in peer.items():
        if theirs and path not in ours:
            yield path
        elif theirs and ours[path] and not ours[path]["open"]:
            lacking = set(theirs["keywords"]) - set(ours[path]["keywords"])
            yield from (f"{path}({name}=)" for name in sorted(lacking) if name[0] != "_")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("peer", metavar="DIR", help="the folder that holds PyPI's tensordict")
    parser.add_argument("--only", metavar="REGEX", default="", help="the rows that match")
    options = parser.parse_args()
    calls = [call for call in ROWS if re.search(options.only, call.code)]
    cases = [(call, scene) for call in calls for scene in call.small_scenes() + call.variants()]

    faults, used, refused = [], Counter(), 0
    with Worker(options.peer) as peer, Worker(ROOT) as ours:
        for call, scene in cases:
            expected, found = ask_both((peer, ours), "observe", call.code, scene)
            refused += isinstance(expected, str)
            for worker, answer in ((peer, expected), (ours, found)):
                if isinstance(answer, str) and "partner" in call.variables:
                    worker.process.communicate()  # Its two ranks may no longer be in step.
                    worker.start()
            for difference in differences(call, scene, expected, found):
                reasons = [declared for declared in DECLARED if declared.covers(difference)]
                used.update(reasons[:1])
                if not reasons:
                    faults.append(f"UNDECLARED {difference}")
        if not options.only:
            faults += [f"GONE {declared.case}" for declared in DECLARED if not used[declared]]
            missing = missing_keywords(*ask_both((peer, ours), "keywords"))
            faults += [f"MISSING {name}" for name in missing if not re.search(LEFT_OUT, name)]

    print(*faults, sep="\n")
    print(
        f"{len(cases)} cases, of which PyPI's tensordict raises in {refused}. "
        f"{used.total()} declared differences of {len({d.case for d in used})} kinds, "
        f"{len(faults)} faults."
    )
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

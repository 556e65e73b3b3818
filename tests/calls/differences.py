"""The differences between the facts of one call on two libraries."""

import math
from dataclasses import dataclass

from tests.calls.table import Call, Scene


@dataclass(frozen=True)
class Difference:
    call: Call
    scene: Scene
    aspect: str
    place: str
    peer: object
    ours: object

    def __str__(self):
        values = f"PyPI's {str(self.peer)[:100]}, ours {str(self.ours)[:100]}"
        return f"{self.call.code}  [{self.scene}]  {self.aspect} of {self.place}: {values}"


def alike(aspect, first, second):
    if aspect != "numbers":
        return first == second
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(first, second, strict=True)
    )


def differences(call, scene, peer, ours):
    """The first difference in each aspect, for the result and for each argument.

    `peer` and `ours` are facts, or the text of an error. Where PyPI's tensordict raises, no
    program depends on the result.
    """
    if isinstance(peer, str):
        return
    if isinstance(ours, str):
        yield Difference(call, scene, "error", "result", "none", ours)
        return
    # What follows from another difference is not reported again.
    explained = {"kind": set(), "keys": set(), "shape": set()}
    for aspect in dict.fromkeys([*explained, *peer]):
        reported = set()
        for place, expected in peer.get(aspect, {}).items():
            found = ours.get(aspect, {}).get(place, expected)
            follows = (
                any(f"{place}/".startswith(f"{above}/") for above in explained["kind"])
                or (aspect == "key order" and place in explained["keys"])
                or (aspect == "numbers" and place in explained["shape"])
            )
            if follows or alike(aspect, expected, found):
                continue
            explained.get(aspect, set()).add(place)
            if (root := place.partition("/")[0]) not in reported:
                reported.add(root)
                yield Difference(call, scene, aspect, place, expected, found)

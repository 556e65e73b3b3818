"""The deliberate differences that the table meets, each under its row of docs/compatibility.md."""

import re
from dataclasses import dataclass

# UCXX and MDS, on every container.
LEFT_OUT = r"\.(asend|arecv|to_mds)$"


@dataclass(frozen=True)
class Declared:
    """`aspects`, `rows` and `places` are regular expressions. The scene has all words of `scene`."""

    case: str
    aspects: str
    rows: str
    scene: str = ""
    places: str = ""

    def covers(self, difference):
        return bool(
            re.fullmatch(self.aspects, difference.aspect)
            and re.search(self.rows, difference.call.code)
            and set(self.scene.split()) <= set(str(difference.scene).split())
            and re.search(self.places, difference.place)
        )


DECLARED = []

"""The table of sample calls, for the wide benchmark and the comparison with PyPI's tensordict.

Each line of `rows/*.txt` is Python source. Its variables are the attributes of `samples.Samples`.
A heading such as `[view once lazy]` describes the lines below it. Its first word is what they give:

    copy    new containers, whose tensors share no memory with the arguments
    view    new containers, whose tensors all share memory with the arguments
    new     new containers, whose tensors may do either
    self    one of the arguments
    other   anything else, such as an entry, a number or None

Further words:

    dense, lazy, tensorclass   runs on these containers only
    numbers, tiny, flat        runs only without strings, on tiny tensors, without nesting
    members                    on a lazy stack, may give its members, or a dense copy
    writes                     changes an argument, as every `self` row may
    once                       writes, and cannot be repeated on the same arguments
    waits                      waits for a disk or a process, so elapsed time counts
    random                     the values differ from call to call
    untimed                    a variant or a corner that the benchmark leaves out
"""

import ast
import itertools
import zlib
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path

CONTAINERS = ("dense", "lazy", "tensorclass")
LAYOUTS = ("flat", "deep", "wide")
CONTENTS = ("numbers", "strings")
SIZES = ("tiny", "large")
RESULTS = ("copy", "view", "new", "self", "other")
MARKS = {
    *CONTAINERS,
    "numbers",
    "tiny",
    "flat",
    "members",
    "writes",
    "once",
    "waits",
    "random",
    "untimed",
}


@dataclass(frozen=True)
class Scene:
    """The kind of data that a call runs on."""

    container: str = "dense"
    layout: str = "flat"
    contents: str = "numbers"
    size: str = "tiny"
    variant: str = ""

    def __str__(self):
        return " ".join(astuple(self)).strip()


SCENES = [Scene(*words) for words in itertools.product(CONTAINERS, LAYOUTS, CONTENTS, SIZES)]
VARIANTS = [Scene("lazy", variant="sideways"), Scene("dense", variant="unbatched")]
"""For the comparison only: a stack along the second dimension, and an `UnbatchedTensor` entry."""


@dataclass(frozen=True)
class Call:
    """A row of the table."""

    code: str
    area: str
    gives: str
    marks: frozenset

    @cached_property
    def tree(self):
        return ast.parse(self.code)

    @cached_property
    def variables(self):
        return sorted({node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)})

    @property
    def writes(self):
        return self.gives == "self" or bool(self.marks & {"writes", "once"})

    def fits(self, scene):
        return (
            scene.container in (self.marks & set(CONTAINERS) or CONTAINERS)
            and not ("numbers" in self.marks and scene.contents == "strings")
            and not ("tiny" in self.marks and scene.size == "large")
            and not ("flat" in self.marks and scene.layout == "deep")
        )

    def spread(self):
        """Six of the 36 scenes: each container and each layout twice, all contents and sizes once.

        The choice turns with the text of the row, so the table as a whole covers all 36 evenly.
        """
        turn = zlib.crc32(self.code.encode())
        scenes = []
        for place, container in enumerate(CONTAINERS):
            for second in (0, 1):
                layout = LAYOUTS[(turn + place + second) % 3]
                contents = CONTENTS[(turn // 3 + second) % 2]
                size = SIZES[(turn // 6 + place + second) % 2]
                scenes.append(Scene(container, layout, contents, size))
        return self.fitted(scenes)

    def small_scenes(self):
        """Each container, once flat with numbers and once deep with strings."""
        kinds = [("flat", "numbers"), ("deep", "strings")]
        return self.fitted(Scene(container, *kind) for container in CONTAINERS for kind in kinds)

    def variants(self):
        uses_container = set(self.variables) & {"td", "locked", "named", "trainable", "flags"}
        return list(filter(self.fits, VARIANTS)) if uses_container else []

    def fitted(self, scenes):
        """For each scene of a container that the row runs on, the nearest that fits."""
        nearest = [
            Scene(
                scene.container,
                "flat" if scene.layout == "deep" and "flat" in self.marks else scene.layout,
                "numbers" if "numbers" in self.marks else scene.contents,
                "tiny" if "tiny" in self.marks else scene.size,
            )
            for scene in scenes
        ]
        return [scene for scene in dict.fromkeys(nearest) if self.fits(scene)]

    def run(self, scope):
        """Run the row, and return the value of its last statement if that is an expression."""
        *first, last = self.tree.body
        if not isinstance(last, ast.Expr):
            return exec(self.code, scope)
        exec(compile(ast.Module(first, []), "<row>", "exec"), scope)
        return eval(compile(ast.Expression(last.value), "<row>", "eval"), scope)


def read(file):
    gives, marks = None, []
    for line in file.read_text().splitlines():
        words = line.strip("[]").split()
        if line.startswith("[") and words[0] in RESULTS:
            gives, *marks = words
            if unknown := set(marks) - MARKS:
                raise ValueError(f"{file.name}: unknown words {unknown} in {line}")
        elif line and not line.startswith("#"):
            yield Call(line, file.stem, gives, frozenset(marks))


ROWS = [call for file in sorted(Path(__file__).parent.glob("rows/*.txt")) for call in read(file)]
CALLS = {call.code: call for call in ROWS}

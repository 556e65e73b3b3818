"""`example` and `allocate`: an instance of a typed class, from its annotations alone."""

from __future__ import annotations

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, cast

from tensordict._api.collection import TensorCollection
from tensordict._containers.dense import TensorDict
from tensordict._core.deprecations import warn
from tensordict._core.types import PathLike, Shape, ShapeLike
from tensordict._dry_run.inputs import sizes as sizing
from tensordict._dry_run.inputs.builder import InputBuilder, UnbuildableError, check_keywords
from tensordict._dry_run.inputs.sizes import Recipe
from tensordict._dry_run.inputs.survey import LOOSE, Survey
from tensordict._dry_run.inputs.tensors import Filler, Zeros
from tensordict._typed.base import Typed
from tensordict._typed.hints import Annotation

# Unbounded, as a checker without the plugin cannot tell that a decorated class is a tensorclass.
T = TypeVar("T")


def example(cls: type[T], /, batch_size: ShapeLike = (), *, seed: int = 0, **sizes: object) -> T:
    """Build a valid instance of a typed class from its annotations, with random values.

    Floats lie between 0 and 1, integers are 0 or 1 so that they can index any dimension, and a
    mask has both values. Optional fields are set. A bare `Tensor` is float32 and has the batch
    size as its shape. The global random state is not used.

    Args:
        cls: A tensorclass or a `TypedTensorDict`.
        batch_size: The batch size of the result.
        seed: The same seed gives the same values.
        **sizes: The size of a named dimension. Each other dimension gets a small prime of its own.
            The name of a field gives the field's value or, for a bare `Tensor`, its last size.

    Raises:
        TypeError: If a keyword names nothing, or an annotation says too little to make a value.
    """
    typed, shape, survey = _read("example", cls, batch_size, sizes)
    used = [*shape, *[size for size in sizes.values() if type(size) is int]]
    chosen = sizing.choose(survey, Recipe(), shape)
    filler = Filler(operator.index(seed), span=1 if 1 in used else 2)
    try:
        return cast("T", _Example(survey, chosen, filler).container(typed, shape))
    except UnbuildableError as error:
        raise _needs_value("example", typed, error) from None


def allocate(
    cls: type[T], /, batch_size: ShapeLike, path: PathLike | None = None, **sizes: object
) -> T:
    """Make a buffer of zeros for a typed class, in memory or memory-mapped.

    Shapes and dtypes come from the annotations, as in `example`. Text is empty, a `Literal` or an
    enum has its first value, and a `__post_init__` runs only on a buffer on disk, as on any load.

    Args:
        cls: A tensorclass or a `TypedTensorDict`.
        batch_size: The batch size of the result.
        path: A new or empty directory to put it in. Zeros there take no space.
        **sizes: As in `example`. A dimension that is left out draws a warning. Give None for an
            optional field to leave it unset.

    Raises:
        FileExistsError: If `path` holds data, which `load_memmap` would open.
    """
    typed, shape, survey = _read("allocate", cls, batch_size, sizes)
    if path is not None and os.path.exists(path) and (os.path.isfile(path) or os.listdir(path)):
        raise FileExistsError(
            f"allocate() makes a new buffer, but {os.fspath(path)!r} already holds data. Open it "
            f"with {typed.__name__}.load_memmap(), or give another path."
        )
    builder = _Blank(survey, sizing.choose(survey, Recipe(), shape), Zeros(path is not None))
    try:
        zeros: Any = builder.container(typed, shape)  # Any: `Typed` has no public methods.
    except UnbuildableError as error:
        raise _needs_value("allocate", typed, error) from None
    guessed = {
        name: size
        for name, size in builder.sizes.known.items()
        if name in builder.sizes.used - builder.leading
        and name not in {*sizes, *survey.defaults, LOOSE}
    }
    if guessed:
        keywords = ", ".join(f"{name}={size}" for name, size in guessed.items())
        warn(UserWarning, f"allocate() made up {keywords}. Give each dimension as a keyword.")
    # Through the class, since a field may hide the method.
    return cast("T", zeros if path is None else TensorCollection.memmap_like(zeros, path))


class _Example(InputBuilder):
    """Chooses at random where a dry run would try each choice in turn."""

    def _one_of(self, choices: Sequence[object]) -> object:
        return choices[self.filler.pick(len(choices))]


class _Blank(_Example):
    """Gives everything its zero, and keeps it from the checks of a `__post_init__`."""

    def _scalar(self, name: str, kind: type) -> object:
        if kind is int and name in self.survey.dimensions:
            return self.sizes.of(name)
        return kind() if kind in (int, float, complex, str, bytes) else super()._scalar(name, kind)

    def _one_of(self, choices: Sequence[object]) -> object:
        return False if choices == [True, False] else choices[0]

    def _collection(self, name: str, kind: type, arguments: tuple[Annotation, ...]) -> object:
        fixed = kind is tuple and ... not in arguments
        return super()._collection(name, kind, arguments if fixed else ())

    def container(self, cls: type[Typed], batch_size: Shape) -> Typed:
        values = self.fields(cls, batch_size)
        for name, field in cls._schema_.fields.items():
            if name not in values and field.has_default:
                values[name] = field.initial(own_copy=True)
        items = {k: v for k, v in values.items() if k in cls._schema_.fields and v is not None}
        source = cls._staged_(items, TensorDict(batch_size=batch_size))
        return cls._take_in_(source, owned=True, complete=False, post_init=False)


def _read(
    function: str, cls: object, batch_size: ShapeLike, keywords: Mapping[str, object]
) -> tuple[type[Typed], Shape, Survey]:
    if not (isinstance(cls, type) and issubclass(cls, Typed)) or cls._schema_.is_root:
        raise TypeError(
            f"{function}() takes a subclass of TensorClass or TypedTensorDict, but got {cls!r}."
        )
    shape = TensorDict(batch_size=batch_size)._shape_
    survey = Survey(keywords)
    survey.add_class(cls)
    survey.shapes = [words for words in survey.shapes[1:] if words]  # The first is the batch size.
    check_keywords(survey, keywords, cls.__name__)
    return cls, tuple(shape), survey


def _needs_value(function: str, cls: type, error: UnbuildableError) -> TypeError:
    return TypeError(
        f"{function}() cannot build the field {error.name!r} of {cls.__name__}: {error.reason}. "
        f"Give it a default, or pass a value as {error.name}=..."
    )

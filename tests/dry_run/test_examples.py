import dataclasses
import enum
import threading
from typing import Any, Literal, NotRequired, Optional

import pytest
import torch
from jaxtyping import BFloat16, Bool, Complex, Float, Int, Shaped, UInt8
from torch import Tensor

import tensordict
from tensordict import PerRow, TensorClass, TensorDict, TypedTensorDict, allocate, example


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Outcome(TensorClass, strict=True):
    obs: Float[Tensor, "*batch obs"]
    done: Bool[Tensor, "*batch"]


class Step(TensorClass, strict=True):
    obs: Float[Tensor, "*batch obs"]
    action: Int[Tensor, "*batch"]
    stats: BFloat16[Tensor, "*batch 2*d"]
    next: Outcome
    agents: Shaped[Outcome, "*batch agents"]
    source: PerRow[str]
    colour: PerRow[Colour]
    phase: Literal["train", "test"]
    bare: Tensor
    hidden: Float[Tensor, "*batch d"] | None = None
    rate: int = 16000


class Text(TypedTensorDict):
    tokens: Int[Tensor, "*batch seq"]
    score: NotRequired[Float[Tensor, "*batch"]]
    prompt: PerRow[str]
    language: str


@tensordict.tensorclass
class Loose:
    image: UInt8[Tensor, "*batch h w 3"]
    spectrum: Complex[Tensor, "..."]
    ids: torch.LongTensor
    anything: Any
    extras: TensorDict
    count: int
    name: str
    tags: list[str] = dataclasses.field(default_factory=list)


class Tree(TensorClass, strict=True):
    value: Tensor
    child: Optional["Tree"] = None


@pytest.mark.parametrize("make", [example, allocate])
@pytest.mark.parametrize("batch_size", [[], [1], [0], [8, 5], 4])
@pytest.mark.parametrize(
    "cls, sizes",
    [(Step, dict(obs=17, d=2, agents=3)), (Text, dict(seq=6)), (Tree, {})],
    ids=["Step", "Text", "Tree"],
)
def test_the_result_is_valid(make, cls, sizes, batch_size):
    made = make(cls, batch_size, **sizes)
    assert type(made) is cls and made.batch_size == TensorDict(batch_size=batch_size).batch_size
    assert tensordict.validate(made) is made


def test_shapes_and_dtypes_follow_the_annotations():
    step = example(Step, [8, 5], obs=17, d=3, agents=2)
    assert step.obs.shape == step.next.obs.shape == (8, 5, 17)
    assert step.stats.shape == (8, 5, 6) and step.stats.dtype == torch.bfloat16
    assert step.agents.batch_size == (8, 5, 2) and step.hidden.shape == (8, 5, 3)
    assert step.bare.shape == (8, 5) and step.bare.dtype == torch.float32
    assert step.rate == 16000 and step.phase in ("train", "test")
    assert len(set(step.source.flatten().tolist())) == 40
    assert set(step.colour.flatten().tolist()) == set(Colour)


def test_a_class_that_is_not_strict():
    made = example(Loose, [4], h=2, w=6)
    assert made.image.shape == (4, 2, 6, 3) and made.image.dtype == torch.uint8
    assert made.spectrum.is_complex() and made.ids.dtype == torch.int64
    assert made.extras.batch_size == (4,) and made.name == "name" and made.count == 1


@pytest.mark.parametrize("make", [example, allocate])
@pytest.mark.parametrize("batch_size", [[], [4, 2]])
@pytest.mark.parametrize(
    "base", [TensorClass, TypedTensorDict, TensorClass["autocast"], TensorClass["nocast"]]
)
def test_python_objects_stay_what_they_are(make, batch_size, base):
    class Settings(base):
        level: Literal[1, 2]
        rate: float
        flag: bool
        pair: tuple[int, int]
        table: dict[str, int]
        steps: int = 3

    made = tensordict.validate(make(Settings, batch_size))
    assert not any(isinstance(value, Tensor) for value in made.to_dict().values())


def test_a_field_that_post_init_fills():
    class Scaled(TensorClass, strict=True):
        x: Float[Tensor, "*batch d"]
        factor: dataclasses.InitVar[float]
        y: Float[Tensor, "*batch d"] = dataclasses.field(init=False)

        def __post_init__(self, factor):
            self.y = self.x * factor

    made = example(Scaled, [2], factor=4.0)
    assert torch.equal(made.y, 4 * made.x) and allocate(Scaled, [2], d=3).y.shape == (2, 3)


def test_dimensions_that_are_left_out_all_differ():
    step = example(Step, [5, 7])
    assert len({*step.obs.shape, step.hidden.shape[-1], step.agents.shape[-1]}) == 5


def test_values_are_safe():
    for seed in range(5):
        step = example(Step, [2], seed=seed)
        assert sorted(step.next.done.tolist()) == [False, True]
        assert step.obs.log().isfinite().all() and (step.obs < 1).all()
        assert step.obs.gather(-1, step.action[:, None]).shape == (2, 1)
    assert not example(Step, [6], obs=1).action.any()


def test_the_seed_decides_and_the_global_state_is_untouched():
    state = torch.get_rng_state()
    first, again, other = (example(Step, [8], seed=seed).obs for seed in (0, 0, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_a_keyword_may_name_a_field():
    step = example(Step, [2], bare=9, rate=8000, hidden=None, phase="test")
    assert (step.bare.shape, step.rate, step.hidden, step.phase) == ((2, 9), 8000, None, "test")


def test_batch_dimensions_may_be_named():
    class Named(TensorClass, strict=True):
        x: Float[Tensor, "b t d"]
        y: Float[Tensor, "b t"]

    assert example(Named, [8, 5], d=2).x.shape == (8, 5, 2)
    with pytest.raises(ValueError, match=r"'b' is a batch dimension of Named\.x"):
        example(Named, [8], b=3)


@pytest.mark.parametrize("make", [example, allocate])
def test_bad_arguments(make):
    class Odd(TensorClass):
        lock: threading.Thread

    with pytest.raises(TypeError, match=r"no dimension, field or parameter 'osb'.*'obs'"):
        make(Step, [2], osb=3)
    with pytest.raises(TypeError, match="size of 'd' must be an int"):
        make(Step, [2], d=2.5)
    with pytest.raises(ValueError, match="'d' must not be negative"):
        make(Step, [2], d=-1)
    with pytest.raises(TypeError, match="subclass of TensorClass"):
        make(TensorDict, [2])
    with pytest.raises(TypeError, match="field 'lock' of Odd"):
        make(Odd, [2])


@pytest.mark.parametrize("on_disk", [False, True])
def test_allocate_gives_zeros_whose_rows_can_be_written(on_disk, tmp_path):
    sizes = dict(obs=3, d=2, agents=2)
    buffer = allocate(Step, [6], tmp_path / "buffer" if on_disk else None, **sizes)
    assert buffer.is_memmap() == on_disk and buffer.source.tolist() == [""] * 6
    assert not any(leaf.any() for leaf in (buffer.obs, buffer.next.done, buffer.hidden))
    rows = example(Step, [2], phase="train", **sizes)
    buffer[2:4] = rows
    stored = Step.load_memmap(tmp_path / "buffer", allow_pickle=True) if on_disk else buffer
    assert torch.equal(stored.obs[2:4], rows.obs) and not stored.obs[4:].any()
    assert stored.source.tolist()[1:3] == ["", "source 0"]


def test_allocate_needs_no_memory_for_a_file(tmp_path):
    assert allocate(Outcome, [10**7], tmp_path, obs=1000).obs[-1].sum() == 0


def test_allocate_overwrites_nothing(tmp_path):
    allocate(Outcome, [2], tmp_path, obs=1).obs.fill_(1)
    with pytest.raises(FileExistsError, match=r"Outcome\.load_memmap"):
        allocate(Outcome, [2], tmp_path, obs=1)
    assert Outcome.load_memmap(tmp_path).obs.all()


def test_allocate_warns_of_a_size_that_it_made_up():
    with pytest.warns(UserWarning, match="made up obs=5"):
        allocate(Outcome, [2])


def test_only_example_calls_post_init():
    class Scale(TensorClass):
        spread: Tensor

        def __post_init__(self):
            assert (self.spread > 0).all()
            self.spread = self.spread + 1

    assert (example(Scale, [2]).spread > 1).all() and not allocate(Scale, [2]).spread.any()

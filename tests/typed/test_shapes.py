"""Batch sizes in annotations, broadcast dimensions, and dimensions that vary between rows."""

import pytest
import torch
from beartype import beartype
from jaxtyping import Float, Shaped, TypeCheckError, jaxtyped
from torch import Tensor

from tensordict import TensorClass, TensorDict, TypedTensorDict, lazy_stack, validate
from tensordict._typed.errors import FieldTypeError

z = torch.zeros


class Step(TensorClass):
    obs: Tensor
    done: Tensor


class Episode(TensorClass, strict=True):
    steps: Shaped[Step, "*batch t"]
    mask: Float[Tensor, "*batch t"]
    extra: Shaped[TensorDict | None, "*batch t"] = None


def steps(*sizes):
    return Step(z(*sizes, 3), z(*sizes, dtype=torch.bool), batch_size=sizes)


def jagged(*lengths, layout=torch.jagged):
    return torch.nested.nested_tensor([z(n) for n in lengths], layout=layout)


class Mapping(TypedTensorDict):
    obs: Tensor


@pytest.mark.parametrize(
    "value",
    [
        steps(2, 5),
        lazy_stack([steps(5), steps(5)]),
        Mapping(obs=z(2, 5), batch_size=[2, 5]),
        steps(2, 5).to_tensordict(),
    ],
    ids=["tensorclass", "lazy", "mapping", "plain"],
)
def test_a_batch_size_holds_under_jaxtyped(value):
    kind = type(value)

    @jaxtyped(typechecker=beartype)
    def first(batch: Shaped[kind, "b t"], weights: Float[Tensor, " t"]) -> Shaped[kind, " t"]:
        return batch[0]

    assert first(value, z(5)).batch_size == (5,)
    with pytest.raises(TypeCheckError):
        first(value, z(2))
    with pytest.raises(TypeCheckError):
        first(value[0], z(5))


def test_a_batch_size_holds_in_a_strict_field():
    episode = Episode(steps(2, 5), z(2, 5), batch_size=[2])
    assert episode.extra is None and validate(episode[0]).steps.batch_size == (5,)
    with pytest.raises(FieldTypeError, match=r"Step of batch size \[2\]. Expected shape \[2, t\]"):
        Episode(steps(2), z(2, 5), batch_size=[2])
    with pytest.raises(FieldTypeError, match="'t' is 5, bound by field 'steps'"):
        episode.mask = z(2, 4)
    with pytest.raises(FieldTypeError, match="'t' is 5, bound by field 'mask'"):
        episode.steps = steps(2, 4)
    with pytest.raises(FieldTypeError, match="extra"):
        episode.extra = TensorDict(batch_size=[2, 6])
    episode.steps = steps(2, 5)


def test_a_nested_dict_gains_the_annotated_dimensions():
    data = {"steps": {"obs": z(2, 5, 3), "done": z(2, 5, 3)}, "mask": z(2, 5)}
    assert Episode.from_dict(data, batch_size=[2]).steps.batch_size == (2, 5)


SHAPES = [(), (1,), (3,), (4,), (2, 1), (2, 3)]


@pytest.mark.parametrize("last", ["#*c", "*c"])
def test_broadcast_dimensions_agree_with_jaxtyping(last):
    class Fields(TensorClass, strict=True):
        a: Float[Tensor, "#*c"]
        b: Float[Tensor, "*#c"]
        c: Float[Tensor, last]

    @jaxtyped(typechecker=beartype)
    def model(a: Float[Tensor, "#*c"], b: Float[Tensor, "*#c"], c: Float[Tensor, last]): ...

    def accepts(call, shapes):
        try:
            call(*map(z, shapes))
        except TypeError:
            return False
        return True

    for shapes in [(a, b, c) for a in SHAPES for b in SHAPES[1:5] for c in SHAPES[2::3]]:
        assert accepts(Fields, shapes) == accepts(model, shapes), shapes


class Reply(TensorClass, strict=True):
    tokens: Float[Tensor, "*batch r"]
    logp: Float[Tensor, "*batch r"]
    prompt: Float[Tensor, "*batch p"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_ragged_fields_of_one_name_have_the_same_lengths(layout):
    reply = Reply(jagged(1, 2), jagged(1, 2, layout=layout), jagged(5, 7), batch_size=[2])
    with pytest.raises(FieldTypeError, match=r"logp.*'tokens', but row 1 has 3 against 2"):
        reply.logp = jagged(1, 3, layout=layout)
    with pytest.raises(FieldTypeError, match="logp"):
        Reply(jagged(1, 2), jagged(2, 1, layout=layout), jagged(1, 2), batch_size=[2])
    reply.update({"tokens": jagged(4, 3), "logp": jagged(4, 3, layout=layout)})
    assert [len(row) for row in reply.logp.unbind()] == [4, 3]

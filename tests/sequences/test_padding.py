import pytest
import torch

from tensordict import TensorDict, UnbatchedTensor, lazy_stack, lengths, pad_ragged
from tests.sequences.samples import PROMPTS, TOKENS, jagged, replies, rows_of


def with_gaps():
    starts, counts = torch.tensor([1, 0]), torch.tensor([2, 3])
    return torch.nested.narrow(torch.arange(8).view(2, 4), 1, starts, counts, layout=torch.jagged)


def test_lengths():
    assert lengths(jagged(TOKENS, torch.int64)).tolist() == [2, 0, 3, 1]
    assert lengths(replies()[2:]["tokens"]).tolist() == [3, 1]
    assert lengths(with_gaps()).tolist() == [2, 3]
    assert lengths(jagged([torch.ones(2, 5), torch.ones(3, 5)]).transpose(1, 2)).tolist() == [2, 3]
    with pytest.raises(TypeError, match="sum its mask"):
        lengths(torch.ones(2, 3))
    with pytest.raises(TypeError, match="got a list"):
        lengths([[1], [2, 3]])


def test_it_pads_each_jagged_entry_and_shares_the_rest(cls):
    batch = replies(cls)
    padded, masks = pad_ragged(batch)
    assert (type(padded), type(masks), masks.batch_size) == (cls, TensorDict, (4,))
    assert padded.get("tokens").tolist() == [[1, 2, 0], [0, 0, 0], [3, 4, 5], [6, 0, 0]]
    assert torch.equal(padded.get("logp"), padded.get("tokens") * -0.5)
    assert padded.get("reward") is batch.get("reward")
    assert padded.to_dict()["prompt"] == PROMPTS
    assert list(masks.keys()) == ["tokens", "logp"]
    assert torch.equal(masks["tokens"], padded.get("tokens") != 0)
    assert rows_of(batch.get("tokens")) == TOKENS


def test_values_and_sides_by_key(cls):
    padded, masks = pad_ragged(replies(cls)[2:], {"tokens": 2**60 + 1}, {"tokens": "left"})
    assert padded.get("tokens").tolist() == [[3, 4, 5], [2**60 + 1, 2**60 + 1, 6]]
    assert padded.get("logp")[1].tolist() == [-3, 0, 0]
    assert masks[1].to_dict(convert_tensors=True) == {
        "tokens": [False, False, True],
        "logp": [True, False, False],
    }


@pytest.mark.parametrize("side", ["left", "right"])
def test_features_nested_keys_and_gradients(side):
    rows = [torch.randn(n, 3, requires_grad=True) for n in (2, 4)]
    frames = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
    batch = TensorDict(
        {("a", "frames"): frames, "turned": frames.transpose(1, 2), "gaps": with_gaps()},
        table=UnbatchedTensor(torch.ones(7)),
        batch_size=[2],
    )
    padded, masks = pad_ragged(batch, -1, side)
    expected = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side)
    assert torch.equal(padded["a", "frames"], expected)
    assert torch.equal(padded["turned"], expected.transpose(1, 2))
    assert torch.equal(masks["a", "frames"], expected[..., 0] != -1)
    assert padded["gaps"][masks["gaps"]].tolist() == [1, 2, 4, 5, 6]
    padded["a", "frames"].sum().backward()
    assert torch.equal(rows[0].grad, torch.ones(2, 3))


@pytest.mark.parametrize("counts", [(1, 3), (2, 2)])
def test_a_lazy_stack_gets_masks_whatever_its_lengths_are(counts):
    stack = lazy_stack([TensorDict(ids=torch.ones(n), score=n, text=str(n)) for n in counts])
    padded, masks = pad_ragged(stack, {"ids": 0})
    assert list(masks.keys()) == ["ids"]
    assert padded["ids"].sum(1).tolist() == masks["ids"].sum(1).tolist() == list(counts)
    assert padded["text"] == [str(n) for n in counts]


def test_no_rows_and_no_jagged_entry():
    padded, masks = pad_ragged(replies()[:0])
    assert padded["tokens"].shape == masks["tokens"].shape == (0, 0)
    assert pad_ragged(TensorDict(x=torch.ones(2, 3), batch_size=[2]))[1].is_empty()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"value": {"token": 1}}, KeyError, "Did you mean 'tokens'"),
        ({"side": {"reward": "left"}}, KeyError, "'reward', which is not jagged"),
        ({"side": "top"}, ValueError, "'top'"),
        ({"value": 0.5}, ValueError, "'tokens' with 0.5"),
        ({"value": float("-inf")}, ValueError, "'tokens' with -inf"),
        ({"value": -100}, ValueError, "'keep' with -100"),
        ({"value": "left"}, TypeError, "must be a number"),
    ],
)
def test_bad_arguments(arguments, error, message):
    batch = replies()
    batch["keep"] = batch["tokens"] > 2
    with pytest.raises(error, match=message):
        pad_ragged(batch, **arguments)


def test_what_is_no_batch_of_sequences():
    with pytest.raises(TypeError, match="takes a container"):
        pad_ragged(jagged(TOKENS, torch.int64))
    with pytest.raises(ValueError, match="needs rows"):
        pad_ragged(TensorDict(tokens=jagged(TOKENS, torch.int64)))
    with pytest.raises(ValueError, match="itself is ragged"):
        pad_ragged(lazy_stack([TensorDict(batch_size=[n]) for n in (1, 2)]))

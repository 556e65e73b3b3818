import io
from collections import OrderedDict

import pytest
import torch

from tensordict import TensorDict
from tests.containers import Sample, TypedSample, check, ids, lazy, sample

X = torch.arange(3.0)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "make", [TensorDict.lock_, lazy, Sample.from_tensordict, TypedSample.from_tensordict]
)
@pytest.mark.parametrize("flatten", [True, False])
def test_round_trip_with_strings(make, flatten):
    saved, loaded = make(sample(ids(2, 3))), make(sample(ids(2, 3, start=9)))
    view = loaded[0]
    assert loaded.load_state_dict(through_a_file(saved.state_dict(flatten=flatten))) is loaded
    check(loaded, ids(2, 3))
    check(view, ids(3))


def test_names_and_metadata():
    weight = torch.ones(3, requires_grad=True)
    td = TensorDict(w=weight, n={"b": X}, s="text", batch_size=[3])
    state = td.state_dict(prefix="p.")
    assert list(state) == ["p.w", "p.n.b"]
    assert not state["p.w"].requires_grad
    assert state._metadata["p.n"] == {"batch_size": (3,), "device": None}
    assert td.exclude("s").state_dict({}, keep_vars=True)["w"] is weight
    assert td.load_state_dict(td.state_dict())["w"] is weight
    with pytest.raises(TypeError, match="OrderedDict"):
        td.state_dict({})


def test_fields_that_are_none():
    without, with_it = (
        Sample.from_tensordict(sample(ids(3))),
        Sample.from_tensordict(sample(ids(3))),
    )
    with_it.extra = X
    empty, full = without.state_dict(), with_it.state_dict()
    assert empty._metadata[""]["_non_tensor"] == {"extra": None}
    assert with_it.load_state_dict(empty).extra is None
    assert torch.equal(without.load_state_dict(full).extra, X)


def test_an_unset_field_passes_through_a_plain_container():
    def holder():
        return TensorDict(record=Sample.from_tensordict(sample(ids(3))), nothing=None)

    plain = TensorDict().load_state_dict(holder().state_dict(), strict=False)
    assert "extra" not in plain["record"] and plain["nothing"] is None
    plain["record", "extra"] = None
    assert (
        holder().lock_().load_state_dict(plain.state_dict(), strict=False)["record"].extra is None
    )


def test_assigning_and_adding():
    assert TensorDict(a=-X).load_state_dict({"a": X}, assign=True)["a"] is X
    check(TensorDict().load_state_dict(sample(ids(3)).state_dict(), strict=False), ids(3))


def test_dotted_keys():
    assert TensorDict({"a.b": {"c": -X}}).load_state_dict({"a.b.c": X})["a.b", "c"][1] == 1
    assert list(TensorDict().load_state_dict({"a.b": X}, False, from_flatten=False).keys()) == [
        "a.b"
    ]
    both = TensorDict({"a.b": X, ("a", "b"): -X})
    with pytest.raises(KeyError, match="flatten=False"):
        both.state_dict()
    assert (both.clone().zero_().load_state_dict(both.state_dict(flatten=False)) == both).all()


def test_the_formats_of_pypi_tensordict():
    legacy = {"a": X, "__batch_size": torch.Size([3]), "__device": None}
    assert TensorDict(a=-X).load_state_dict(legacy).batch_size == (3,)
    state = OrderedDict()
    state._metadata = {"s": {"_type": "NonTensorData", "_non_tensor": {"data": "new"}}}
    assert TensorDict(s="old").load_state_dict(state)["s"] == "new"


@pytest.mark.parametrize(
    ("state", "text"),
    [
        ({"a": X}, r"lacks the keys \['n.b'\]"),
        ({"a": X, "n.b": X, "m.c": X}, r"unexpected keys \['m.c'\]"),
        ({"a": X, "n.b": X[:1]}, r"\('n', 'b'\).*\[3\].*\[1\]"),
        ({"a": X, "n.b": X, "__batch_size": [4]}, r"\[4\]"),
    ],
)
def test_a_refused_load_changes_nothing(state, text):
    td = TensorDict(a=torch.zeros(3), n={"b": torch.zeros(3)})
    with pytest.raises(RuntimeError, match=text):
        td.load_state_dict(state)
    assert not td.any()

"""The private names that TorchRL uses. `make compat` runs TorchRL itself."""

import pytest
import torch

from tensordict import NonTensorData, TensorClass, TensorDict, base, lazy_stack, utils
from tensordict._tensorcollection import TensorCollection
from tests.containers import Inner, check, ids, sample

Z = torch.zeros


def test_reading_and_setting():
    td = TensorDict._new_unsafe({"a": Z(2)}, [2], names=["t"])
    assert td._has_names() and not td._lazy and td.clear_refs_for_compile_() is td
    assert td._get_str("a") is td["a"] and td._get_str("b", None) is None
    with pytest.raises(KeyError):
        td._get_str("b")
    td._set_str("b", torch.ones(2), inplace=False, validated=True).lock_()
    td._set_str("a", td["b"], inplace=True, validated=False)
    td._set_str("c", [1, 2], inplace=False, validated=False, ignore_lock=True)
    assert td["a"].all() and td["c"].tolist() == [1, 2]


def test_applying():
    td = TensorDict(n={"a": Z(1)})
    assert "n" in td._fast_apply(lambda key, leaf: None, named=True)
    assert td._apply_nest(lambda leaf: None) is None


def test_writing_rows():
    td = sample(ids(3, 2))
    td[1:]._stack_onto_(sample(ids(2, 2, start=10)).unbind(0), 0)
    td._get_sub_tensordict([0]).update_(sample(ids(1, 2, start=8)))
    check(td, ids(3, 2, start=8))


def test_tensorclasses():
    td = TensorDict()
    assert (
        Inner._from_tensordict(td, {"y": "text", "z": None})._tensordict is td and td["y"] == "text"
    )
    history = type(
        "History",
        (TensorClass,),
        {"__module__": "torchrl.data.llm.history", "__annotations__": {"x": str}},
    )("old")
    history.__dict__["_tensordict"] = TensorDict(x="new")
    assert history.clone().x == "new"


def test_lazy_stacks():
    stack = lazy_stack([TensorDict(a=Z(1)), TensorDict(a=Z(2), b=Z(1))])
    listed = stack.items(True, True, is_leaf=base._NESTED_TENSORS_AS_LISTS)
    assert stack._has_exclusive_keys and [key for key, _ in listed] == [
        ("0", "a"),
        ("1", "a"),
        ("1", "b"),
    ]


def test_functions():
    assert utils._getitem_batch_size([4, 3], (None, [0, 1])) == (1, 2, 3)
    assert utils._maybe_correct_neg_dim(-1, [4, 3]) == 1 and utils._shape(Z(2)) == (2,)
    assert utils._is_non_tensor(NonTensorData) and TensorCollection in base._ACCEPTED_CLASSES
    assert NonTensorData("a", [2]).maybe_to_stack().to_dict() == ["a", "a"]

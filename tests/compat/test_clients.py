"""What TorchRL 0.15 and tdhook 0.3 rely on beyond the API, as a search of their source shows."""

import importlib
import re

import pytest
import torch
from torch import nn

from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    lazy_stack,
    unravel_key_list,
)
from tensordict.base import _NESTED_TENSORS_AS_LISTS
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictModuleWrapper,
    TensorDictSequential,
)

X = torch.ones(2)

IMPORTS = {
    "tensordict._tensorcollection": "TensorCollection",
    "tensordict.base": "_ACCEPTED_CLASSES _NESTED_TENSORS_AS_LISTS NO_DEFAULT",
    "tensordict.nn.functional_modules": "_exclude_td_from_pytree",
    "tensordict.nn.probabilistic": "_use_generator",
    "tensordict.nn.utils": "_set_dispatch_td_nn_modules _set_skip_existing_None",
    "tensordict.utils": (
        "_getitem_batch_size _is_non_tensor _maybe_correct_neg_dim _shape _unravel_key_to_tuple"
    ),
}
MEMBERS = {
    TensorDict: (
        "_apply_nest _consolidated _fast_apply _get_str _get_sub_tensordict _has_names _lazy "
        "_new_unsafe _set_str _stack_onto_ clear_refs_for_compile_"
    ),
    LazyStackedTensorDict: "_has_exclusive_keys",
    TensorClass: "_from_tensordict _tensordict",
    TensorDictModule: "_write_to_tensordict",
    TensorDictSequential: "_compute_in_and_out_keys",
    ProbabilisticTensorDictModule: (
        "_CHANGE_IN_C_LP_A _composite_lp_aggreate_at_init _dist_sample _resolve_generator "
        "_update_td_lp"
    ),
    ProbabilisticTensorDictSequential: "_dist_sample",
}


def unlike():
    return [TensorDict(a=X), TensorDict(a=X[:1])]


def write_a_gradient_into_a_view():
    with torch.no_grad():
        row = TensorDict(a=torch.zeros(2, 2), batch_size=[2])[0]
    row.update_(TensorDict(a=X.clone().requires_grad_()))


MESSAGES = {
    "^Failed to stack tensors within a tensordict": lambda: lazy_stack(unlike()).get("a"),
    "^The shapes of the tensors to stack is incompatible": lambda: torch.stack(unlike()),
    "^The sets of keys in the tensordicts to stack are exclusive": lambda: torch.stack(
        [TensorDict(a=X), TensorDict(b=X)]
    ),
    "Sizes of tensors must match": lambda: torch.cat(
        [TensorDict(a=torch.ones(1, n), batch_size=[1, n]) for n in (1, 2)]
    ),
    "no_grad mode": write_a_gradient_into_a_view,
    "locked": lambda: TensorDict(batch_size=[2], lock=True).__setitem__(0, TensorDict(a=X)),
}


@pytest.mark.parametrize("path", IMPORTS)
def test_private_imports(path):
    module = importlib.import_module(path)
    assert [name for name in IMPORTS[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("cls", MEMBERS)
def test_private_members(cls):
    assert [name for name in MEMBERS[cls].split() if not hasattr(cls, name)] == []


@pytest.mark.parametrize("words", MESSAGES)
def test_messages_that_are_matched(words):
    with pytest.raises(RuntimeError) as caught:
        MESSAGES[words]()
    assert re.search(words, str(caught.value))


def test_a_locked_storage_lists_its_strings_among_the_keys_to_write():
    batch = TensorDict(a=X, note=NonTensorStack("x", "y"), batch_size=[2])
    storage = batch[0].expand(3).memmap_like()
    keys = storage.keys(True, True, is_leaf=_NESTED_TENSORS_AS_LISTS)
    storage[1:] = batch.select(*keys)
    assert storage["note"][1:] == ["x", "y"]


def test_stacking_onto_rows_keeps_a_key_that_one_step_has():
    storage = TensorDict(a=torch.zeros(3), b=torch.zeros(3), batch_size=[3])
    storage[1:]._stack_onto_([TensorDict(a=1.0, b=3.0), TensorDict(a=2.0)], dim=0)
    assert (storage["a"].tolist(), storage["b"].tolist()) == ([0, 1, 2], [0, 3, 0])


def test_a_leaf_is_found_in_the_consolidated_block():
    data = TensorDict(a=X.long(), n={"b": X * 3}).consolidate()
    block, metadata = data._consolidated["storage"], data._consolidated["metadata"]
    _, _, start, stop, _ = metadata["n"]["leaves"]["b"]
    block[start:stop].view(torch.float32).add_(1)
    assert data["n", "b"].tolist() == [4, 4] and TensorDict(a=X)._consolidated is None


def test_a_subclass_that_keeps_all_its_out_keys_during_a_selection():
    class Hooked(TensorDictModuleWrapper):
        @TensorDictModuleBase.out_keys.setter
        def out_keys(self, keys):
            self._out_keys = unravel_key_list(keys)

    module = Hooked(TensorDictModule(nn.AdaptiveMaxPool1d(1, return_indices=True), "a", ["b", "c"]))
    module.out_keys = ["b", "c"]
    module.select_out_keys("b")
    module._out_keys = ["b", "c"]
    assert module.out_keys == ["b"] and "c" not in module(TensorDict(a=X[None]))
    assert module.reset_out_keys().out_keys == ["b", "c"]


@pytest.mark.parametrize("base", [TensorClass, TypedTensorDict])
def test_a_field_may_have_the_name_of_a_deprecated_member(base):
    class Weights(base):
        qint8: torch.Tensor
        load_: torch.Tensor

    assert Weights(qint8=X, load_=X * 2, batch_size=[2])[0].load_ == 2
    with pytest.raises(TypeError, match="qint8"):
        Weights(load_=X)

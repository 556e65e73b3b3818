"""What `tensordict/_torch` takes for granted. A failure here names what a new torch has changed."""

import dataclasses
import inspect
import io
import json
import subprocess
import sys
import types

import pytest
import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor, FakeTensorMode

from tensordict._torch import dynamo, functorch, modules, patches, pytree, streams, tensors

ROWS = torch.arange(6.0).reshape(3, 2)


def test_views_know_their_base_and_share_its_version():
    base = torch.ones(4)
    view, version = base[1:][1:], tensors.version_of(base)
    assert tensors.base_of(view) is base and tensors.base_of(base) is None
    assert tensors.is_view(view) and not tensors.is_view(base)
    view.add_(1)
    assert tensors.version_of(base) > version
    assert tensors.shares_storage(base.detach(), view)
    assert not tensors.shares_storage(base, base.clone())


def test_any_requires_grad():
    plain, tracked = torch.ones(1), torch.nn.Parameter(torch.ones(1))
    assert tensors.any_requires_grad(plain, tracked) and tensors.any_requires_grad(tracked * 2)
    assert not (tensors.any_requires_grad(plain, plain) or tensors.any_requires_grad())


def test_a_write_in_inference_mode_counts_on_an_ordinary_tensor():
    tensor = torch.ones(1)
    with torch.inference_mode():
        tensor.add_(1)
    assert tensors.version_of(tensor) == 1


def test_autograd_restricts_the_views_of_unbind_only():
    base = torch.ones(2, requires_grad=True) * 1
    assert tensors.is_restricted_view(base.unbind()[0]) and not tensors.is_restricted_view(base[0])


def test_foreach_functions_are_named_after_methods():
    targets = [torch.zeros(2), torch.zeros(1, dtype=torch.int64)]
    tensors.copy_each(targets, [torch.ones(2), torch.ones(1)])
    tensors.foreach("add_")(targets, 1)
    assert [target.tolist() for target in targets] == [[2, 2], [2]]
    assert tensors.foreach("no_such_method") is None


def test_a_subclass_can_pass_for_a_plain_tensor():
    class Plain(Tensor):
        __torch_function__ = tensors.no_torch_function

    assert type(ROWS.as_subclass(Plain) + 1) is Tensor


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_tell_and_take_their_layout():
    jagged = torch.nested.nested_tensor([ROWS, ROWS[:1]], layout=torch.jagged)
    assert (tensors.ragged_dim(jagged), tensors.ragged_dim(jagged.transpose(1, 2))) == (1, 2)
    data, shapes = torch.arange(3.0), torch.tensor([[2], [1]])
    nested = tensors.nested_view(data, shapes)
    data.add_(1)
    assert [row.tolist() for row in nested.unbind()] == [[1, 2], [3]]
    assert tensors.row_shapes(nested).equal(shapes)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_storages(tmp_path):
    assert tensors.untyped(ROWS.storage()).data_ptr() == ROWS.data_ptr()
    assert tensors.shared_storage(8).is_shared()
    (tmp_path / "bytes").write_bytes(b"\x07" * 8)
    with open(tmp_path / "bytes", "r+b") as file:
        assert tensors.shared_storage(8, file.fileno())[0] == 7


def test_fake_mode_can_be_found_and_left():
    assert tensors.fake_mode() is None
    with FakeTensorMode() as mode:
        assert tensors.fake_mode() is mode and isinstance(torch.ones(1), FakeTensor)
        with tensors.real_tensors():
            assert type(torch.ones(1)) is Tensor


def test_vmap_shows_its_rows_and_their_number():
    def inside(row):
        constant = torch.ones(2)
        assert functorch.transforms_active() and functorch.vmap_size() == 3
        assert functorch.is_vmap_row(row) and not functorch.is_vmap_row(constant)
        assert functorch.varies_in_vmap(row) and not functorch.varies_in_vmap(constant)
        assert functorch.behind(row) is ROWS
        assert functorch.all_rows(functorch.each_row([ROWS], 0), 1)[0].equal(ROWS.T)
        with functorch.outside_transforms():
            assert not functorch.transforms_active()
            doubled = ROWS * 2
        return functorch.as_row_like(doubled, row)

    assert torch.vmap(inside)(ROWS).equal(ROWS * 2) and not functorch.transforms_active()


def test_integers_can_be_read_inside_grad():
    def inside(x):
        assert functorch.flat_integers(torch.arange(4).view(2, 2)) == [0, 1, 2, 3]
        return x.sum()

    torch.func.grad(inside)(ROWS)


def test_modules_keep_their_members_in_dicts():
    layer = nn.BatchNorm1d(1)
    twice = nn.Sequential(layer, layer)
    assert list(modules.children_of(twice).values()) == [layer, layer]
    modules.parameters_of(layer)["weight"] = modules.buffers_of(layer)["running_mean"] = ROWS
    assert layer.weight is ROWS and layer.running_mean is ROWS
    assert isinstance(modules.mark_as_buffer(torch.ones(1)), nn.Buffer)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_modules_show_their_hooks(kind):
    layer = nn.Identity()
    assert not modules.has_call_hooks(layer)
    getattr(layer, f"register_{kind}_hook")(print)
    assert modules.has_call_hooks(layer)
    assert list(modules.forward_hooks_of(layer).values()) == [print] * (kind == "forward")


def test_load_hooks_take_the_arguments_of_load_from_state_dict():
    layer, calls = nn.Identity(), []
    layer.register_load_state_dict_pre_hook(lambda module, state, *rest: calls.append(state))
    for hook in modules.load_pre_hooks_of(layer):
        hook({"a": 1}, "", {}, True, [], [], [])
    assert calls == [{"a": 1}]


def test_the_hooks_that_subclasses_override_keep_their_parameters():
    def parameters(function):
        return " ".join(inspect.signature(function).parameters)

    assert parameters(nn.Module._apply) == "self fn recurse"
    assert parameters(nn.Module._load_from_state_dict) == (
        "self state_dict prefix local_metadata strict missing_keys unexpected_keys error_msgs"
    )
    normal = torch.distributions.Normal(ROWS, 1.0, validate_args=True)
    assert normal._validate_args and normal._extended_shape((4,)) == (4, 3, 2)
    with pytest.raises(ValueError):
        normal._validate_sample(torch.ones(5))


def test_a_pytree_node_can_have_several_names():
    @dataclasses.dataclass
    class Box:
        item: int

    pytree.register_pytree_node(
        Box,
        lambda box: ([box.item], None),
        lambda items, _: Box(*items),
        serialized_type_name="new",
    )
    pytree.add_serialized_names(Box, ["old"])
    dumped = torch.utils._pytree.treespec_dumps(pytree.tree_flatten(Box(1))[1])
    spec = torch.utils._pytree.treespec_loads(dumped.replace(json.dumps("new"), json.dumps("old")))
    assert spec.unflatten([2]) == Box(2)
    assert pytree.spread_over_leaves((0, 1), pytree.tree_flatten(([1, 2], 3))[1]) == [0, 0, 1]
    del pytree.SUPPORTED_NODES[Box]
    assert pytree.tree_leaves(Box(1)) == [Box(1)]


def test_a_function_may_map_its_own_arguments():
    def double(rows):
        assert functorch.vmap_size() == 3
        return functorch.each_row([rows], 0)[0] * 2

    assert patches.in_vmap(double, (ROWS,), {}, 3, "error", 1).equal(ROWS.T * 2)
    assert not functorch.transforms_active()


def test_every_name_of_vmap_runs_the_patched_function(monkeypatch):
    assert list(inspect.signature(patches.plain_vmap).parameters) == [
        *("func", "in_dims", "out_dims", "randomness", "chunk_size", "args", "kwargs")
    ]
    assert patches.vmap_name_of(len) == "len"
    mapped = []

    def spy(func, *args):
        mapped.append(patches.is_jacfwd_step(func))
        return patches.plain_vmap(func, *args)

    monkeypatch.setattr(torch._functorch.apis, "vmap_impl", spy)
    for transform in (torch.vmap, torch.func.vmap, torch.func.jacrev, torch.func.jacfwd):
        transform(torch.sin)(ROWS)
    assert mapped == [False, False, False, True]


def test_data_parallel_finds_tensors_through_the_patched_function():
    from torch.nn.parallel import distributed

    assert "_find_tensors(output)" in inspect.getsource(distributed.DistributedDataParallel)
    assert list(distributed._find_tensors({"a": [ROWS]})) == [ROWS]


def test_the_default_collate_function_reads_the_patched_table(monkeypatch):
    table = patches.default_collate_fn_map
    monkeypatch.setitem(table, types.SimpleNamespace, lambda batch, collate_fn_map: "ours")
    assert torch.utils.data.default_collate([types.SimpleNamespace()]) == "ours"


def test_a_process_group_lists_its_devices():
    assert hasattr(torch.distributed.ProcessGroup, "_device_types")
    assert streams.devices_of_group(object()) == ()


def test_dynamo_runs_a_marked_function_once():
    calls = []

    @dynamo.run_while_tracing
    def untraceable():
        calls.append(io.StringIO())
        return 2

    compiled = torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)
    assert compiled(ROWS).equal(compiled(ROWS)) and len(calls) == 1


def test_dynamo_tells_an_augmented_assignment():
    class Operand:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return dynamo.traces_augmented_assignment()

    def both(x, operand):
        plain = operand + x
        operand += x
        return plain, operand

    assert torch.compile(both, backend="eager", fullgraph=True)(ROWS, Operand()) == (False, True)


@pytest.mark.parametrize("imports", ["tensordict, {0} as dcp", "{0} as dcp, tensordict"])
def test_the_import_has_the_effects_that_the_docs_list(imports):
    program = (
        "import gc, sys, torch\n"
        "collecting = gc.isenabled(), gc.get_threshold()\n"
        f"import {imports.format('torch.distributed.checkpoint')}\n"
        "assert (gc.isenabled(), gc.get_threshold()) == collecting\n"
        "import torch._dynamo  # It has a finder too, until it is imported.\n"
        "print(*[type(f).__name__ for f in sys.meta_path if 'tensordict' in type(f).__module__])\n"
        "print(dcp.state_dict_saver._stateful_to_state_dict.__module__)\n"
        "print(dcp.state_dict_loader._load_state_dict.__module__)\n"
    )
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert lines == ["_FormerModules", *["tensordict._torch.checkpoints"] * 2]

import pytest
import torch

from tensordict import (
    MetaData,
    NonTensorData,
    NonTensorStack,
    TensorDict,
    UnbatchedTensor,
    get_printoptions,
    lazy_stack,
    set_printoptions,
)

Z = torch.zeros


@pytest.mark.parametrize(
    ("value", "token"),
    [
        (Z(2, 5, 6), "f32[5,6]"),
        (Z(2, dtype=torch.bfloat16), "bf16[]"),
        (Z(2, dtype=torch.uint8), "u8[]"),
        (Z(2, dtype=torch.complex64), "c64[]"),
        (Z(2, dtype=torch.bool), "bool[]"),
        (Z(2, dtype=torch.float8_e4m3fn), "f8_e4m3fn[]"),
        (Z(2, device="meta"), "f32[]@meta"),
        (UnbatchedTensor(Z(7)), "f32[7]"),
        (None, "NoneType"),
        (MetaData(1), "MetaData"),
        (["a", "b"], "NonTensorStack"),
        ({}, "{}"),
        (TensorDict(b=Z(2, 4, 1), batch_size=[2, 4]), "[4]{b: f32[1]}"),
    ],
)
def test_tokens(value, token):
    assert (
        repr(TensorDict(a=value, batch_size=[2]))
        == f"TensorDict(batch_size=[2], fields={{a: {token}}})"
    )


def test_lines_break_after_80_characters():
    def width(key):
        return [len(line) for line in repr(TensorDict({key: Z(1)})).splitlines()]

    assert width("k" * 36) == [80] and len(width("k" * 37)) == 2
    td = TensorDict({"b": {"x" * 40: Z(1), "y" * 40: {}}, "B": {"a": Z(1)}}, device="cpu")
    assert repr(td).splitlines() == [
        "TensorDict(batch_size=[], device=cpu, fields={",
        "    B: {a: f32[1]},",
        "    b: {",
        f"        {'x' * 40}: f32[1],",
        f"        {'y' * 40}: {{}}}}}})",
    ]


def test_lazy_stack():
    members = [
        TensorDict(a=Z(1), r=Z(1), m=Z(1).int(), c=Z(1)),
        TensorDict(a=Z(2), r=Z(1, 1), m=Z(1)),
    ]
    assert repr(lazy_stack(members)).splitlines() == [
        "LazyStackedTensorDict(batch_size=[2], stack_dim=0, fields={",
        "    a: f32[-1],",
        "    m: f32[1],",
        "    r: f32[-1]}, exclusive_fields={0: {c: f32[1]}})",
    ]
    assert "exclusive_fields" in lazy_stack(members)._repr_html_()
    with set_printoptions(compact=False):
        assert "0 ->\n            c: Tensor(" in repr(lazy_stack(members))


def test_non_tensor_wrappers():
    assert (
        repr(NonTensorData("abc", [2]))
        == "NonTensorData(data=abc, batch_size=torch.Size([2]), device=None)"
    )
    assert (
        repr(NonTensorStack("a  b"))
        == "NonTensorStack(\n    ['a  b'],\n    batch_size=torch.Size([1]),\n    device=None)"
    )


def test_options():
    td = TensorDict(b=Z(3, 2), a="x", batch_size=[3], device="cpu")
    with set_printoptions(verbose=False, show_batch_size=False, sort_keys="insertion"):
        assert repr(td) == "TensorDict(fields={b: [2], a: str})"
    long = set_printoptions(compact=False)(repr)(td)
    assert (
        "b: Tensor(shape=torch.Size([3, 2]), device=cpu, dtype=torch.float32, is_shared=False)"
        in long
    )
    with set_printoptions(
        show_grad=True,
        show_is_view=True,
        show_is_contiguous=True,
        show_storage_size=True,
        plain=True,
    ):
        assert (
            "requires_grad=False, is_contiguous=True, is_view=False, storage_size=24, mean=0"
            in repr(td)
        )
    switch = set_printoptions(html=False).set()
    assert td._repr_html_() is None and get_printoptions()["compact"]
    switch.unset()
    for options, error in [({"colour": True}, TypeError), ({"sort_keys": "size"}, ValueError)]:
        with pytest.raises(error):
            set_printoptions(**options)


def test_notebook_escapes_and_is_cut():
    page = TensorDict(
        {"<script>": {"a&b": Z(1)}} | {f"k{i:03}": Z(1) for i in range(250)}
    )._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and "a&amp;b" in page
    assert page.count("<details open>") == 2 and "1 entry" in page and "... and 52 more" in page


def test_a_parameter_that_has_no_shape_yet():
    td = TensorDict.from_module(torch.nn.LazyLinear(2, bias=False))
    assert "weight: f32[uninitialized]" in repr(td)
    with set_printoptions(compact=False).clone():
        assert "UninitializedParameter(shape=uninitialized" in repr(td)

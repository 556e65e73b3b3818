import pytest
import torch

from tensordict import TensorDict, UnbatchedTensor, lazy_stack

Z = torch.zeros


@pytest.fixture
def td():
    child = TensorDict(b=Z(3, 4, 2), batch_size=[3, 4, 2], names=[None, None, "k"])
    return TensorDict(a=Z(3, 4), n=child, s="x", batch_size=[3, 4], names=["p", "q"])


def test_batch_size_shrinks_and_grows(td):
    td.batch_size = [3]
    assert (td["n"].batch_size, td.get("s").batch_size, td.names) == ((3, 4, 2), (3,), ["p"])
    td.shape = (3, 4)
    assert (td.batch_dims, td.dim(), td.ndimension(), td.size(), td.names) == (
        2,
        2,
        2,
        (3, 4),
        ["p", None],
    )


def test_batch_size_of_a_lazy_stack():
    stack = lazy_stack([TensorDict(a=Z(2)), TensorDict(a=Z(2))])
    stack.batch_size = [2, 2]
    assert stack[0].batch_size == (2,) and stack.auto_batch_size_().batch_size == (2, 2)
    with pytest.raises(RuntimeError, match="contiguous"):
        stack.batch_size = []


def test_auto_batch_size():
    def fresh():
        return TensorDict(a=Z(3, 4), n={"b": Z(3, 4, 5)}, e={}, s="x", u=UnbatchedTensor(Z(9)))

    td = fresh().auto_batch_size_()
    assert [part.batch_size for part in (td, td["n"], td["e"], td["u"])] == [
        (3, 4),
        (3, 4, 5),
        (3, 4),
        (3, 4),
    ]
    assert td.auto_batch_size_(1, keep_compliant_size=True)["n"].batch_size == (3, 4, 5)
    assert fresh().auto_batch_size_(1)["n"].batch_size == (3,)
    assert TensorDict(a=Z(2, 3), s=["x", "y"]).auto_batch_size_().batch_size == (2,)


@pytest.mark.parametrize(
    ("operation", "names"),
    [
        (lambda t: t[0], ["q"]),
        (lambda t: t[None, [0, 1]], [None, "p", "q"]),
        (lambda t: t[Z(3, 4) == 0], [None]),
        (lambda t: t.permute(1, 0), ["q", "p"]),
        (lambda t: t.expand(2, 3, 4), [None, "p", "q"]),
        (lambda t: t.unflatten(1, (2, 2)), ["p", None, "q"]),
        (lambda t: t.unbind(1)[0], ["p"]),
        (lambda t: torch.stack([t, t], 1), ["p", None, "q"]),
        (lambda t: torch.cat([t, t]), ["p", "q"]),
        (lambda t: t.to_lazystack(1).clone(), ["p", "q"]),
        (lambda t: t.rename(p="r"), ["r", "q"]),
        (lambda t: t.rename(..., "r"), ["p", "r"]),
        (lambda t: t.rename(None), [None, None]),
    ],
)
def test_names_follow(td, operation, names):
    result = operation(td)
    assert result.names == names and result["n"].names == [*names, "k"]
    assert td.names == ["p", "q"]


def test_reshape_drops_names(td):
    assert td.reshape(3, 2, 2).names == [None] * 3


def test_refine_and_rename_check_their_arguments(td):
    assert td.rename(None).refine_names(..., "z").refine_names("y", "z").names == ["y", "z"]
    with pytest.raises(RuntimeError, match="rename_"):
        td.refine_names("other", "q")
    with pytest.raises(ValueError, match="No dimension"):
        td.rename_(pp="r")
    with pytest.raises(ValueError, match="either"):
        td.rename_()


def test_names_pass_between_parent_and_child(td):
    assert TensorDict(batch_size=[3]).set("child", td).names == ["p"]
    assert TensorDict(child=td, batch_size=[3]).names == ["p"]
    with pytest.raises(RuntimeError, match="named"):
        td["other"] = TensorDict(batch_size=[3, 4], names=["x", "y"])


def test_facts_about_leaves(td):
    td["twin"] = td["a"]
    assert td.dtype is torch.float32 and td.is_floating_point() and td.is_contiguous()
    assert not td.transpose(0, 1).is_contiguous() and not td.to_lazystack().is_contiguous()
    assert td.bytes() - td.bytes(count_duplicates=False) == 48
    assert td[1].data_ptr()["a"] == td["a"][1].data_ptr()
    assert td[1].data_ptr(storage=True)["a"] == td["a"].data_ptr()
    assert (TensorDict().numel(), TensorDict(batch_size=[0]).numel(), len(TensorDict())) == (
        1,
        0,
        0,
    )

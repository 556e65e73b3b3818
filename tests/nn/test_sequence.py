import pytest
import torch

from tensordict import TensorDict, lazy_stack
from tensordict.nn import CudaGraphModule, TensorDictModule, TensorDictSequential, WrapModule

X = torch.zeros(3)


def step(source, target, **options):
    return TensorDictModule(lambda x: x + 1, source, target, **options)


def chain(**options):
    return TensorDictSequential(step("a", "b"), step("b", ("n", "c")), step("z", "y"), **options)


def data():
    return TensorDict(a=X, z=X, batch_size=[3])


def keys(td):
    return set(td.keys(True, True))


def test_keys_and_order():
    sequence = chain()
    assert (sequence.in_keys, sequence.out_keys) == (["a", "z"], ["b", ("n", "c"), "y"])
    assert [t[0].item() for t in sequence(X, z=X)] == [1, 2, 1]
    again = step("a", "a")
    assert TensorDictSequential([again, again])(X).tolist() == [2, 2, 2]


@pytest.mark.parametrize(("inplace", "batch"), [(False, ()), ("empty", (3,))])
def test_a_new_result_leaves_the_input(inplace, batch):
    given = data()
    result = chain(inplace=inplace)(given)
    assert (keys(result), result.batch_size) == ({"b", ("n", "c"), "y"}, batch)
    assert keys(given) == {"a", "z"}


def test_other_destinations():
    given, target = data(), TensorDict()
    assert chain(selected_out_keys=["y"])(given, target) is target
    assert (keys(given), keys(target)) == ({"a", "z"}, {"y"})
    assert TensorDictSequential(step("a", "b", inplace=False), inplace=True)(given) is given
    assert TensorDictSequential(step("b", "c"), inplace=True)(given) is given
    assert given["c"].tolist() == [2, 2, 2]


def test_selection():
    sequence = chain().select_out_keys(("n", "c"))
    assert keys(sequence(data())) == {"a", "z", ("n", "c")}
    assert sequence(data().set("y", X))["y"].tolist() == [1, 1, 1]
    del sequence[-1]
    assert sequence.out_keys == [("n", "c")]
    assert sequence.reset_out_keys().out_keys == ["b", ("n", "c")]


@pytest.mark.parametrize("inplace", [True, False])
def test_tolerance(inplace):
    steps = step("a", "b", inplace=inplace), step("z", "y", inplace=inplace)
    sequence = TensorDictSequential(*steps, partial_tolerant=True)
    assert "y" not in keys(sequence(TensorDict(a=X)))
    stack = sequence(lazy_stack([TensorDict(a=X), TensorDict(z=X)]))
    assert [keys(row) for row in stack] == [{"a", "b"}, {"z", "y"}]


def test_it_edits_like_a_list():
    sequence = chain(inplace="empty")
    assert len(sequence) == 3
    assert (sequence[1:].in_keys, sequence[1:].inplace) == (["b", "z"], "empty")
    sequence[0] = step("q", "b")
    del sequence[1:]
    sequence.extend([step("b", "e"), lambda td: td]).insert(0, step("p", "q"))
    assert (sequence.in_keys, sequence.out_keys) == (["p"], ["q", "b", "e"])
    assert isinstance(list(sequence)[-1], WrapModule)
    with pytest.raises(IndexError, match="4 modules"):
        sequence[4]


def test_it_edits_like_a_dict():
    sequence = TensorDictSequential({"first": step("a", "b"), "second": step("b", "c")})
    sequence["first"], sequence["third"] = step("x", "b"), step("c", "d")
    assert list(sequence[::2].module) == ["first", "third"]
    assert sequence["second"] is sequence[1] is sequence.second
    assert sequence.in_keys == ["x"]
    with pytest.raises(KeyError, match="'first'"):
        sequence["fourth"]
    with pytest.raises(TypeError, match="names"):
        sequence.append(step("a", "b"))


def test_a_slice_of_a_subclass_with_its_own_constructor():
    class Fixed(TensorDictSequential):
        def __init__(self, first):
            super().__init__(step(first, "b"), step("b", "c"))

    assert Fixed("a")[:1].out_keys == ["b"]


def test_subsequences():
    nested = TensorDictSequential(chain(), step("y", "w"))
    assert nested.select_subsequence(in_keys=["z"]).out_keys == ["y", "w"]
    assert nested.select_subsequence(out_keys=[("n", "c")]).out_keys == ["b", ("n", "c")]
    assert nested.select_subsequence(["b"], [("n", "c")]).in_keys == ["b"]
    with pytest.raises(ValueError, match="No module"):
        nested.select_subsequence(["unknown"])


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_callable_keeps_its_keys():
    assert TensorDictSequential(CudaGraphModule(step("a", "b"))).out_keys == ["b"]


def test_mistakes():
    with pytest.raises(RuntimeError, match="'typo'"):
        chain()(a=X, z=X, typo=X)
    with pytest.raises(TypeError, match="returned None"):
        TensorDictSequential(lambda td: None)(data())

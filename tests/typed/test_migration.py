"""`__schema_version__` and `__migrate__`, through every way of saving and loading."""

import io
import pickle

import pytest
import torch
from jaxtyping import Bool, Int
from torch import Tensor

import tensordict
from tensordict import (
    FieldTypeError,
    SchemaError,
    TensorClass,
    TensorDict,
    TypedTensorDict,
    lazy_stack,
)

ROOTS = [TensorClass, TensorClass["strict"], TypedTensorDict, TypedTensorDict["strict"]]
X = torch.arange(3.0)


@pytest.fixture
def define(monkeypatch):
    """Define a class of this module, in place of any earlier one of that name."""

    def define(name, fields, version=1, migrate=None, root=TensorClass):
        body = {"__annotations__": fields, "__module__": __name__, "__schema_version__": version}
        if migrate is not None:
            body["__migrate__"] = classmethod(lambda cls, old, version: migrate(old, version))
        monkeypatch.setitem(globals(), name, type(name, (root,), body))
        return globals()[name]

    return define


@pytest.fixture(params=["pickle", "torch", "directory", "h5"])
def saved(request, tmp_path):
    """Save data now, and return the function that loads it later."""

    def save(data):
        path = tmp_path / "saved"
        if request.param == "pickle":
            sent = pickle.dumps(data)
            return lambda cls: pickle.loads(sent)
        if request.param == "torch":
            torch.save(data, path)
            return lambda cls: torch.load(path, weights_only=True)
        if request.param == "h5":
            data.to_h5(path).close()
            return lambda cls: cls.from_h5(path)
        data.save(path)
        return lambda cls: cls.load(path, mode="r")

    return save


def renaming(before, after):
    return lambda old, version: old.rename_key_(before, after)


@pytest.mark.parametrize("root", ROOTS)
def test_old_data_is_migrated_and_new_data_is_not(define, saved, root):
    load = saved(define("Step", {"rew": Tensor}, root=root)(rew=X, batch_size=[3]))
    seen = []

    def migrate(old, version):
        seen.append((type(old), version))
        old["rew"].mul_(2)
        return old.rename_key_("rew", "reward")

    new = define("Step", {"reward": Tensor}, 3, migrate, root)
    first, second = load(new), load(new)
    assert type(first) is new and first.reward.tolist() == second.reward.tolist() == [0, 2, 4]
    assert seen == [(TensorDict, 1)] * 2
    assert saved(first.clone())(new).reward.tolist() == [0, 2, 4] and len(seen) == 2


@pytest.mark.parametrize("plain_child", [False, True])
@pytest.mark.parametrize("outer_changes", [False, True])
def test_nested_classes_have_versions_of_their_own(define, saved, plain_child, outer_changes):
    def instance(outer, key, inner, **fields):
        child = TensorDict(fields, [3]) if plain_child else inner(**fields, batch_size=[3])
        return outer.from_tensordict(TensorDict({key: child}, [3]))

    inner = define("Obs", {"a": Tensor})
    load = saved(instance(define("Step", {"obs": inner}), "obs", inner, a=X))
    inner, key = define("Obs", {"b": Tensor}, 2, renaming("a", "b")), "obs"
    if outer_changes:
        outer, key = define("Step", {"seen": inner}, 2, renaming("obs", "seen")), "seen"
    else:
        outer = define("Step", {"obs": inner})
    assert type(load(outer).get(key)) is inner and load(outer).get(key).b.tolist() == [0, 1, 2]
    assert saved(instance(outer, key, inner, b=X))(outer).get(key).b.tolist() == [0, 1, 2]


def test_renamed_classes_take_the_data_of_their_forerunners(define, tmp_path):
    inner = define("OldObs", {"a": Tensor})
    define("OldStep", {"obs": inner})(inner(X), batch_size=[3]).save(tmp_path)
    inner = define("Obs", {"b": Tensor}, 2, renaming("a", "b"))
    outer = define("Step", {"obs": inner})
    loaded = outer.load(tmp_path, mode="r")
    assert (type(loaded), type(loaded.obs), loaded.obs.b[2]) == (outer, inner, 2)


def test_each_member_of_a_lazy_stack_is_migrated(define):
    old = define("Step", {"rew": Tensor})
    sent = pickle.dumps(lazy_stack([old(torch.ones(n)) for n in (1, 2)]))
    new = define("Step", {"reward": Tensor}, 2, renaming("rew", "reward"))
    assert type(pickle.loads(sent)) is new and pickle.loads(sent)[1].reward.shape == (2,)


def test_a_new_field_takes_its_default_in_a_migration(define, tmp_path):
    old = define("Step", {"x": Tensor})
    lazy_stack([old(X), old(X)]).save(tmp_path)
    body = {"__annotations__": {"x": Tensor, "unit": str}, "__module__": __name__, "unit": "m"}
    body.update(__schema_version__=2, __migrate__=classmethod(lambda cls, old, version: old))
    assert type("Step", (TensorClass,), body, strict=True).load(tmp_path).unit == "m"


def test_migrating_the_pickle_of_mapped_data_leaves_its_files_alone(define, tmp_path):
    sent = pickle.dumps(define("Step", {"x": Tensor})(X, batch_size=[3]).memmap(tmp_path))
    define("Step", {"x": Tensor}, 2, lambda old, version: old.mul_(2))
    assert pickle.loads(sent).x[2] == 4 and tensordict.load(tmp_path, raw=True)["x"][2] == 2


def test_newer_data_is_refused(define, saved):
    load = saved(define("Step", {"x": Tensor}, 5)(X, batch_size=[3]))
    with pytest.raises(SchemaError, match="version 5, which is newer than version 2 of Step"):
        load(define("Step", {"x": Tensor}, 2))


def test_without_a_migration_the_error_sketches_one_that_works(define, saved):
    old = define("Step", {"rew": Tensor, "done": Tensor, "junk": Tensor})
    load = saved(old(X, X.long(), X, batch_size=[3]))
    fields, root = {"reward": Tensor, "done": Bool[Tensor, "*batch"]}, TensorClass["strict"]
    with pytest.raises(TypeError, match=r"(?s)has 'rew'.*lacks 'reward'.*Step\.done") as caught:
        load(define("Step", fields, root=root))
    sketch = [line[4:] for line in str(caught.value).splitlines() if line.startswith("    ")]
    body = {"__annotations__": fields, "__module__": __name__}
    exec("\n".join(sketch), globals(), body)
    globals()["Step"] = type("Step", (root,), body)
    assert load(globals()["Step"]).done.tolist() == [False, True, True]


def test_a_renamed_field_is_noticed_outside_strict_classes(define, saved):
    load = saved(define("Step", {"rew": Tensor})(X, batch_size=[3]))
    with pytest.raises(TypeError, match=r"rename_key_\('rew', 'reward'\)"):
        load(define("Step", {"reward": Tensor}))
    load = saved(define("State", {"rew": Tensor}, root=TypedTensorDict)(rew=X, batch_size=[3]))
    with pytest.warns(UserWarning, match=r"rename_key_\('rew', 'reward'\)"):
        assert load(define("State", {"reward": Tensor}, root=TypedTensorDict))["rew"][1] == 1


@pytest.mark.parametrize(
    ("migrate", "message"),
    [
        (None, "has no __migrate__"),
        (lambda old, version: None, "returned a NoneType"),
        (lambda old, version: old, "lacks 'reward'"),
    ],
)
def test_a_migration_that_does_not_do_its_job(define, migrate, message):
    sent = pickle.dumps(define("Step", {"rew": Tensor})(X))
    define("Step", {"reward": Tensor}, 2, migrate)
    with pytest.raises(SchemaError, match=message):
        pickle.loads(sent)


def test_a_strict_class_checks_what_was_migrated_or_unpickled(define):
    file, root = io.BytesIO(), TensorClass["strict"]
    torch.save(define("Step", {"done": Int[Tensor, "*batch"]}, root=root)(X.long()[0]), file)
    for version, migrate in [(1, None), (2, lambda old, version: old)]:
        define("Step", {"done": Bool[Tensor, "*batch"]}, version, migrate, root)
        with pytest.raises(FieldTypeError, match=r"Step\.done"):
            torch.load(io.BytesIO(file.getvalue()))


def test_a_writable_open_names_upgrade(define, tmp_path):
    define("Step", {"rew": Tensor})(X, batch_size=[3]).save(tmp_path)
    new = define("Step", {"reward": Tensor}, 2, renaming("rew", "reward"))
    with pytest.raises(SchemaError, match=r"upgrade\(path, Step\)"):
        new.load(tmp_path, mode="r+")
    assert list(tensordict.load(tmp_path, raw=True).keys()) == ["rew"]


@pytest.mark.parametrize(
    "body", [{"__schema_version__": 0}, {"__schema_version__": "2"}, {"__migrate__": renaming}]
)
def test_wrong_declarations(body):
    with pytest.raises(TypeError, match=next(iter(body))):
        type("Step", (TensorClass,), body)


def test_an_annotated_version_is_no_field():
    class Step(TensorClass):
        __schema_version__: int = 2
        x: Tensor

    assert Step(X).__schema_version__ == 2 and [field.name for field in Step.fields()] == ["x"]

"""Every backend records the schema version of each class, and opening migrates or refuses."""

import pytest
import torch
from torch import Tensor

from tensordict import PersistentTensorDict, SchemaError, TensorClass, TensorDict, lazy_stack
from tensordict.backend import storage_of
from tests.containers import ids


class Before(TensorClass):
    rew: Tensor


class After(TensorClass):
    __schema_version__ = 2
    reward: Tensor

    @classmethod
    def __migrate__(cls, old, version):
        assert version == 1
        return old.rename_key_("rew", "reward")


class Future(TensorClass):
    __schema_version__ = 3
    reward: Tensor


class Outer(TensorClass):
    step: After


def test_old_data_is_migrated_into_memory_and_stays_as_it_is(place):
    storage_of(place.save(Before(rew=ids(3), batch_size=[3]))).close()
    with pytest.raises(SchemaError, match=r"version 1.*upgrade\(path, After\)"):
        place.open(After, mode="r+")
    opened = place.open(After, mode="r")
    assert type(opened) is After and opened.add_(1).reward.tolist() == [1, 2, 3]
    assert place.open(mode="r+").rew.tolist() == [0, 1, 2]
    place.save(opened)
    assert place.open(After, mode="r+").reward.tolist() == [1, 2, 3]


def test_nested_classes_are_migrated(place):
    place.save(TensorDict(step={"rew": ids(3)}, batch_size=[3])).close()
    opened = place.open(Outer, mode="r")
    assert type(opened.step) is After and opened.step.reward.tolist() == [0, 1, 2]
    saved = place.save(opened)
    saved.step = opened.step + 1
    assert place.open(mode="r+").step.reward.tolist() == [1, 2, 3]


def test_newer_data_is_refused_with_both_versions(place):
    place.save(Future(reward=ids(3), batch_size=[3]))
    with pytest.raises(SchemaError, match=r"version 3.*version 2 of After"):
        place.open(After, mode="r")


def test_from_schema_records_the_version(place):
    options = place.address if place.kind == "redis" else {"filename": place.path}
    made = After.from_schema(
        {"reward": ([], torch.int64)}, batch_size=[3], storage=place.kind, **options
    )
    made[1] = After(reward=torch.tensor(7))
    assert place.open(After, mode="r+").reward.tolist() == [0, 7, 0]


def test_a_child_of_another_version_never_gets_its_class_unmigrated(file, monkeypatch):
    file.save(TensorDict(step=After(reward=ids(3)))).close()
    monkeypatch.setattr(After, "__schema_version__", 5)
    with pytest.warns(UserWarning, match="schema version 2 and not 5"):
        assert type(file.open(PersistentTensorDict)["step"]) is PersistentTensorDict


def test_a_lazy_stack_on_redis(store):
    store.save(lazy_stack([Before(rew=ids(n)) for n in (1, 2)]))
    opened = store.open(After, mode="r")
    assert [row.reward.tolist() for row in opened] == [[0], [0, 1]]
    store.save(opened)
    assert store.open()[1].reward.tolist() == [0, 1]


def test_a_handle_stops_when_the_store_gets_another_version(store):
    old = store.save(Before(rew=ids(3), batch_size=[3]))
    store.save(After(reward=ids(3), batch_size=[3]))
    with pytest.raises(RuntimeError, match=r"now has schema version 2.*Open it again"):
        old[0]

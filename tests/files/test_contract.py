import pytest

from tensordict import TensorDict
from tests.containers import Sample, TypedSample, as_tensorclass, lazy
from tests.contract import Contract

LOCKED = {
    "directory": lambda td, path: td.memmap(path),
    "tensorclass": lambda td, path: as_tensorclass(td).memmap_(path),
    "typed": lambda td, path: TypedSample.from_tensordict(td.memmap(path)),
    "lazy_in_memory": lambda td, path: lazy(td).memmap(),
    "shared": lambda td, path: td.share_memory_(),
    "consolidated": lambda td, path: td.consolidate(),
}


def loaded(td, path):
    td.memmap(path)
    return Sample.load_memmap(path)


UNLOCKED = {
    "loaded": loaded,
    "archive": lambda td, path: TensorDict.save(td, path, archive=True),
}


class TestLocked(Contract):
    takes_new_keys = False
    chains = 5

    @pytest.fixture(params=LOCKED)
    def make(self, request, folder):
        return lambda td: LOCKED[request.param](td, folder)


class TestUnlocked(Contract):
    chains = 5

    @pytest.fixture(params=UNLOCKED)
    def make(self, request, folder):
        return lambda td: UNLOCKED[request.param](td, folder)

import pytest

from tests.containers import KINDS
from tests.contract import Contract


class TestInMemory(Contract):
    chains = 60

    @pytest.fixture(params=KINDS)
    def make(self, request):
        return KINDS[request.param]

import pytest

from tests.containers import KINDS
from tests.math.samples import Copying, batch

MAKERS = {**KINDS, "copying": Copying}


@pytest.fixture(params=MAKERS)
def make(request):
    """Makes a container of one kind, by default with batch size [2, 3]."""
    return lambda td=None: MAKERS[request.param](batch() if td is None else td)


@pytest.fixture(params=KINDS)
def make_in_memory(request):
    return lambda td=None: KINDS[request.param](batch() if td is None else td)

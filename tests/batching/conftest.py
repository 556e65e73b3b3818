import pytest

from tests.containers import KINDS, sample


@pytest.fixture(params=KINDS)
def make(request):
    """Builds the sample for a tensor of ids, in each kind of container in turn."""
    return lambda rows: KINDS[request.param](sample(rows))

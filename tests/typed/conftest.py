import warnings

import pytest


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """Each warning of a typed class is specified, so any other one is a fault."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module=r"tests\.typed")
        yield

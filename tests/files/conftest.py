import pytest

from tests.files.data import FORMATS, Saved


@pytest.fixture(params=FORMATS)
def saved(request, tmp_path):
    return Saved(tmp_path, request.param)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"

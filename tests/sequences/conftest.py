import pytest

from tensordict import TensorDict
from tests.sequences.samples import Replies, TypedReplies

CLASSES = {"tensordict": TensorDict, "tensorclass": Replies, "typed": TypedReplies}


@pytest.fixture(params=CLASSES)
def cls(request):
    return CLASSES[request.param]

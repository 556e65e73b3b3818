import pytest
import torch

pytest.register_assert_rewrite("tests.containers", "tests.contract")

# The tensors are tiny, and several test processes share the cores.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)

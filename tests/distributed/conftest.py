import pytest
import torch.distributed as dist

from tests.distributed.cluster import Cluster


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    if not (dist.is_available() and dist.is_gloo_available()):
        pytest.skip("This build of torch has no gloo.")
    running = Cluster(tmp_path_factory.mktemp("cluster"))
    yield running
    running.stop()

"""The second process that some rows need. It starts once, and ends with this one."""

import atexit
import multiprocessing
import os
import tempfile
from datetime import timedelta
from functools import cache

from torch import distributed


@cache
def second_process():
    # A fork, because it must hold the same `tensordict`, and an import takes seconds.
    pool = multiprocessing.get_context("fork").Pool(1)
    atexit.register(pool.terminate)
    return pool


def join(file, rank):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if os.uname().sysname == "Linux" else "lo0")
    store = distributed.FileStore(file, 2)
    timeout = timedelta(seconds=30)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)


@cache
def second_rank():
    """The second process, as rank 1 of a group in which this one is rank 0."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    file = os.path.join(folder.name, "store")
    joined = second_process().apply_async(join, (file, 1))
    join(file, 0)
    joined.get()
    return second_process()

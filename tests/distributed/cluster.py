"""Three gloo processes on loopback that run the cases of a whole session."""

import datetime
import multiprocessing.connection
import os
import sys
import traceback

import torch
import torch.distributed as dist

WORLD = 3
PATIENCE = 90  # Seconds. Only a hang takes this long.


def serve(rank, store, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, WORLD, rank)
    while (job := connection.recv()) is not None:
        case, arguments = job
        try:
            torch.manual_seed(0)
            case(rank, *arguments)
            dist.barrier()
            connection.send(None)
        except BaseException:
            connection.send(f"Rank {rank}:\n{traceback.format_exc()}")
    dist.destroy_process_group()


class Cluster:
    """Starts its processes on first use, and anew after a case has failed."""

    def __init__(self, folder):
        self.folder, self.starts, self.workers = folder, 0, {}

    def __call__(self, case, *arguments):
        """Run `case(rank, *arguments)` on every rank."""
        if not self.workers:
            self.start()
        for connection in self.workers:
            connection.send((case, arguments))
        waiting = list(self.workers)
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE)
                assert ready, "The ranks hang."
                for connection in ready:
                    failure = connection.recv()
                    assert failure is None, failure
                    waiting.remove(connection)
        except BaseException:
            self.stop(patience=0)
            raise

    def start(self):
        self.starts += 1
        context = multiprocessing.get_context("spawn")
        for rank in range(WORLD):
            ours, theirs = context.Pipe()
            arguments = rank, self.folder / f"store{self.starts}", theirs
            self.workers[ours] = context.Process(target=serve, args=arguments, daemon=True)
            self.workers[ours].start()
            theirs.close()

    def stop(self, patience=PATIENCE):
        for connection in self.workers if patience else ():
            connection.send(None)
        processes, self.workers = list(self.workers.values()), {}
        for process in processes:
            process.join(patience)
            process.kill()
        return [process.exitcode for process in processes]

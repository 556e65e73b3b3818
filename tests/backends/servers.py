"""Redis servers that a test starts for itself, on a socket or a free loopback port."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import redis

HINT = "needs redis-server: apt-get install redis-server, or brew install redis"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for one in sockets:
            one.bind(("127.0.0.1", 0))
        return [one.getsockname()[1] for one in sockets]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the server did not get ready"
        time.sleep(0.02)


class Server:
    """`address` holds the arguments that reach it, and `client` is a plain client of it."""

    def __init__(self, *options, port=None, configuration=None, **access):
        if shutil.which("redis-server") is None:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(HINT)
        self.folder = tempfile.mkdtemp()  # The path of a socket must be short.
        path = os.path.join(self.folder, "socket")
        self.command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port or 0)]
        self.command += ["--unixsocket", path, *map(str, options)]
        if configuration is None:
            self.command += ["--save", ""]
        else:
            Path(self.folder, "redis.conf").write_text(configuration)
            self.command.insert(1, "redis.conf")
        self.address = {"host": "127.0.0.1", "port": port} if port else {"unix_socket_path": path}
        self.client = redis.Redis(unix_socket_path=path, retry=None, **access)
        self.start()

    def start(self):
        """Also after `kill`, with whatever the server has kept on disk."""
        self.process = subprocess.Popen(self.command, cwd=self.folder, stdout=subprocess.DEVNULL)
        try:
            wait_for(self.answers)
        except BaseException:
            self.stop()
            raise

    def answers(self):
        assert self.process.poll() is None, "redis-server exited"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.client.close()
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


@contextlib.contextmanager
def cluster(persists=True):
    """Three nodes that share the slots. If one `persists`, its data outlives a kill."""
    ports = free_ports(6)
    with contextlib.ExitStack() as stack:
        nodes = []
        for n in range(3):
            options = ["--cluster-enabled", "yes", "--cluster-port", ports[3 + n]]
            options += ["--appendonly", "yes" if persists else "no", "--appendfsync", "no"]
            nodes.append(node := stack.enter_context(Server(*options, port=ports[n])))
            slots = 16384 * n // 3, 16384 * (n + 1) // 3 - 1
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", n + 1)
        for n, node in enumerate(nodes):
            node.client.execute_command(
                "CLUSTER", "MEET", "127.0.0.1", ports[n - 1], ports[3 + (n - 1) % 3]
            )

        def is_up(node):
            return b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO")

        wait_for(lambda: all(map(is_up, nodes)))
        yield nodes


def move_slot(nodes, slot, old, new, meanwhile=lambda: None):
    """Move a slot as `redis-cli --cluster reshard` does, one key at a time."""
    old_id, new_id = (node.client.execute_command("CLUSTER", "MYID") for node in (old, new))
    new.client.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", old_id)
    old.client.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", new_id)
    meanwhile()
    while keys := old.client.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1):
        old.client.migrate("127.0.0.1", new.address["port"], keys, 0, 5000)
    for node in (new, *nodes):
        node.client.execute_command("CLUSTER", "SETSLOT", slot, "NODE", new_id)

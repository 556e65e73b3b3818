"""HDF5, Zarr and Redis against the same work written with the raw library.

    python benchmarks/backends.py [--peer FOLDER] [--rows N] [--only h5,zarr,redis,streaming]

Each figure is the best of several runs that take turns. `--peer` names a folder with PyPI's
tensordict installed in it. The Redis server is started here, on a socket of its own.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import redis
import torch
import zarr

from tensordict import TensorDict

LEAVES, FEATURES, BATCH = 8, 16, 256


def make(rows):
    return TensorDict({f"k{n}": torch.randn(rows, FEATURES) for n in range(LEAVES)}, [rows])


def best(*functions, repeats):
    times = [[] for _ in functions]
    for _ in range(repeats):
        for function, own in zip(functions, times, strict=True):
            start = time.perf_counter()
            function()
            own.append(time.perf_counter() - start)
    return [min(own) for own in times]


def report(name, ours, other, target, against="raw"):
    verdict = (
        f"{ours / other:5.2f}x (at most {target}) {'ok' if ours / other <= target else 'MISSED'}"
    )
    print(f"{name:24} {ours * 1e3:8.2f} ms  {against:4} {other * 1e3:8.2f} ms  {verdict}")


def compare(name, ours, raw, target, repeats=9):
    report(name, *best(ours, raw, repeats=repeats), target)


def fsync(path):
    for item in [*(path.rglob("*") if path.is_dir() else ()), path, path.parent]:
        descriptor = os.open(item, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def gathered(arrays, index, read):
    unique, inverse = np.unique(index.numpy(), return_inverse=True)
    return {key: torch.from_numpy(read(array, unique)[inverse]) for key, array in arrays.items()}


def hdf5(data, index, folder):
    ours, raw = folder / "ours.h5", folder / "raw.h5"

    def raw_save():
        with h5py.File(raw, "w") as file:
            for key, tensor in data.items():
                file.create_dataset(key, data=tensor.numpy())
        fsync(raw)

    def raw_load():
        with h5py.File(raw) as file:
            return {key: torch.from_numpy(dataset[()]) for key, dataset in file.items()}

    compare("h5 save", lambda: data.to_h5(ours).close(), raw_save, 1.3)
    compare("h5 load", lambda: TensorDict.from_h5(ours).to_tensordict(), raw_load, 1.3, 25)
    opened, datasets = TensorDict.from_h5(ours), dict(h5py.File(raw))
    compare(
        "h5 rows",
        lambda: opened[index].to_tensordict(),
        lambda: gathered(datasets, index, lambda dataset, rows: dataset[rows]),
        1.2,
        100,
    )


def zarr_folder(data, index, folder):
    ours, raw = folder / "ours.zarr", folder / "raw.zarr"

    def raw_save():
        group = zarr.open_group(raw, mode="w")
        for key, tensor in data.items():
            group.create_array(
                key, data=tensor.numpy(), chunks=tuple(tensor.shape), compressors=None
            )
        fsync(raw)

    def raw_load():
        return {key: torch.from_numpy(a[...]) for key, a in zarr.open_group(raw, mode="r").arrays()}

    compare("zarr save", lambda: data.to_zarr(ours).close(), raw_save, 1.3)
    compare("zarr load", lambda: TensorDict.from_zarr(ours).to_tensordict(), raw_load, 1.3, 25)
    for name, options in [("zarr rows", {}), ("zarr rows, compressed", {"compressors": "auto"})]:
        opened = data.to_zarr(ours, **options)
        arrays = dict(zarr.open_group(ours, mode="r").arrays())
        compare(
            name,
            lambda opened=opened: opened[index].to_tensordict(),
            lambda arrays=arrays: gathered(arrays, index, lambda a, rows: a.oindex[rows]),
            1.2,
        )


@contextlib.contextmanager
def redis_server(folder):
    socket = str(folder / "socket")
    command = ["redis-server", "--port", "0", "--unixsocket", socket, "--save", ""]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    try:
        while not os.path.exists(socket) and process.poll() is None:
            time.sleep(0.02)
        yield socket
    finally:
        process.kill()
        process.wait()


def as_tensor(data):
    return torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, FEATURES)


def redis_store(data, index, socket, peer):
    client, keys, width = redis.Redis(unix_socket_path=socket), list(data.keys()), 4 * FEATURES

    def raw_save():
        pipeline = client.pipeline()
        for key, tensor in data.items():
            pipeline.set(key, tensor.numpy().data.cast("B"))
        pipeline.execute()

    def raw_rows():
        pipeline = client.pipeline()
        for key in keys:
            for row in index.tolist():
                pipeline.getrange(key, row * width, (row + 1) * width - 1)
        found = pipeline.execute()
        return [as_tensor(b"".join(found[n : n + BATCH])) for n in range(0, len(found), BATCH)]

    def save():
        return data.to_store(unix_socket_path=socket, td_id="bench")

    compare("redis save", save, raw_save, 1.3)
    store = save()
    compare("redis load", store.to_tensordict, lambda: list(map(as_tensor, client.mget(keys))), 1.3)
    compare("redis rows", lambda: store[index], raw_rows, 1.2, 30)
    if peer:
        command = [sys.executable, "-P", __file__, "--rows", str(len(data)), "--time-rows", socket]
        printed = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": peer})
        report("redis rows", *best(lambda: store[index], repeats=100), float(printed), 0.5, "PyPI")


def peak_memory():
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def streaming(folder, socket):
    """Copy 1 GiB from one backend to the next, and watch this process's memory. Linux only."""
    schema = {"x": ([2**12], torch.float32)}
    source = TensorDict.from_schema(schema, batch_size=[2**16], storage="h5", filename=folder / "a")
    for name, copy in [
        ("h5 to zarr", lambda source: source.to_zarr(folder / "b", compressors="auto")),
        ("zarr to redis", lambda source: source.to_store(unix_socket_path=socket)),
        ("redis to h5", lambda source: source.to_h5(folder / "c")),
    ]:
        Path("/proc/self/clear_refs").write_text("5")
        before = peak_memory()
        source = copy(source)
        print(f"{name:24} 1024 MiB copied in {(peak_memory() - before) / 2**20:.0f} MiB of memory")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--peer")
    parser.add_argument("--only", default="h5,zarr,redis,streaming")
    parser.add_argument("--time-rows", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    data, index = make(arguments.rows), torch.randint(arguments.rows, (BATCH,))
    if arguments.time_rows:
        store = data.to_store(unix_socket_path=arguments.time_rows)
        print(*best(lambda: store[index], repeats=100))
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "h5" in arguments.only:
            hdf5(data, index, folder)
        if "zarr" in arguments.only:
            zarr_folder(data, index, folder)
        if shutil.which("redis-server") is None:
            sys.exit("The other figures need redis-server: apt-get install redis-server")
        with redis_server(folder) as socket:
            if "redis" in arguments.only:
                redis_store(data, index, socket, arguments.peer)
            if "streaming" in arguments.only:
                streaming(folder, socket)


if __name__ == "__main__":
    main()

"""Time each file format against the library below it, and print the ratios.

    python benchmarks/files.py [--folder PATH] [--rounds N]

The raw code writes aside, syncs and renames too. A load reads every byte. Both sides take turns,
and the best time of each counts.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

import safetensors.torch
import torch

import tensordict
from tensordict import TensorDict

ROWS, BATCH = 100_000, 256
WIDTHS = {"obs": 64, "next": 64, "action": 8, "logits": 16, "a": 1, "b": 1, "c": 4, "d": 4}


def sync(*paths):
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def replace(new, path):
    sync(new)
    os.replace(new, path)
    sync(path.parent)


def mapped(path, start, width):
    data = torch.from_file(str(path), False, start + ROWS * width * 4, dtype=torch.uint8)
    return data[start:].view(torch.float32).view(ROWS, width)


def save_directory(tensors, path):
    new = path.with_suffix(".new")
    new.mkdir()
    for key, tensor in tensors.items():
        (new / key).write_bytes(tensor.numpy().data)
    (new / "meta.json").write_text(json.dumps(WIDTHS))
    sync(*new.iterdir())
    shutil.rmtree(path, ignore_errors=True)
    replace(new, path)


def load_directory(path):
    widths = json.loads((path / "meta.json").read_text())
    return {key: mapped(path / key, 0, width) for key, width in widths.items()}


def save_archive(tensors, path):
    with zipfile.ZipFile(path.with_suffix(".new"), "w") as archive:
        for number, tensor in enumerate(tensors.values()):
            # A name of 34 bytes keeps every member at a multiple of 64.
            archive.writestr(f"{number:034}", tensor.numpy().data.cast("B"))
    replace(path.with_suffix(".new"), path)


def load_archive(path):
    with zipfile.ZipFile(path) as archive:
        starts = [info.header_offset + 64 for info in archive.infolist()]
    return {k: mapped(path, at, w) for at, (k, w) in zip(starts, WIDTHS.items(), strict=True)}


def save_block(tensors, path):
    with open(path.with_suffix(".new"), "wb") as file:
        for tensor in tensors.values():
            file.write(tensor.numpy().data)
    replace(path.with_suffix(".new"), path)


def load_block(path):
    data = torch.from_file(str(path), False, ROWS * sum(WIDTHS.values()))
    parts = data.split([ROWS * width for width in WIDTHS.values()])
    return {key: part.view(ROWS, -1) for key, part in zip(WIDTHS, parts, strict=True)}


def save_safetensors(tensors, path):
    safetensors.torch.save_file(tensors, path.with_suffix(".new"))
    replace(path.with_suffix(".new"), path)


# Our save and load, then the raw ones.
FORMATS = {
    "dir": (TensorDict.memmap, tensordict.load_memmap, save_directory, load_directory),
    "tdz": (TensorDict.memmap, tensordict.load_memmap, save_archive, load_archive),
    "bin": (TensorDict.consolidate, tensordict.from_consolidated, save_block, load_block),
    "safetensors": (
        tensordict.to_safetensors,
        tensordict.from_safetensors,
        save_safetensors,
        safetensors.torch.load_file,
    ),
}


def compare(name, ours, raw, rounds, calls=1):
    best = [float("inf")] * 2
    for _ in range(rounds):
        for side, job in enumerate((ours, raw)):
            start = time.perf_counter()
            for _ in range(calls):
                job()
            best[side] = min(best[side], (time.perf_counter() - start) / calls)
    print(f"{name:24}{best[0] * 1e3:10.3f}{best[1] * 1e3:10.3f}{best[0] / best[1]:8.2f}")


def measure(suffix, tensors, folder, rounds):
    save, load, raw_save, raw_load = FORMATS[suffix]
    path, raw_path = folder / f"ours.{suffix}", folder / f"raw.{suffix}"
    td, rows = TensorDict(tensors, [ROWS]), torch.randint(ROWS, (BATCH,))
    compare(f"{suffix} save", lambda: save(td, path), lambda: raw_save(tensors, raw_path), rounds)
    compare(
        f"{suffix} load",
        lambda: load(path).clone(),
        lambda: {key: tensor.clone() for key, tensor in raw_load(raw_path).items()},
        rounds,
    )
    ours, raw = load(path), raw_load(raw_path)
    assert all(torch.equal(ours[key], raw[key]) for key in WIDTHS)
    compare(
        f"{suffix} {BATCH} rows",
        lambda: ours[rows],
        lambda: {key: tensor[rows] for key, tensor in raw.items()},
        rounds * 10,
        calls=10,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    tensors = {key: torch.rand(ROWS, width) for key, width in WIDTHS.items()}
    print(f"{'':24}{'ours, ms':>10}{'raw, ms':>10}{'ratio':>8}")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for suffix in FORMATS:
            measure(suffix, tensors, Path(folder), options.rounds)


if __name__ == "__main__":
    main()

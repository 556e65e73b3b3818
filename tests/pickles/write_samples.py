"""Have a release write `samples/NAME.zip`: python tests/pickles/write_samples.py CHECKOUT NAME

CHECKOUT is a folder with the source of that release. `redis-server` must be on the PATH.
"""

import io
import json
import os
import pickle
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

HERE = Path(__file__).parent
FOLDER = "/tmp/tensordict-samples"  # The tests put their own in its place.


def written(folder, address):
    """The content of each sample, by its name."""
    import torch
    from torch.utils import _pytree

    from tests.pickles import things

    def saved(thing):
        torch.save(thing, file := io.BytesIO())
        return file.getvalue()

    samples = {}
    for name, make in {**things.CONTAINERS, **things.MODULES, **things.OTHERS}.items():
        samples[f"{name}.pickle"] = pickle.dumps(make())
        samples[f"{name}.pt"] = saved(make())
    for name, make in things.handles(folder, address).items():
        samples[f"{name}.handle"] = pickle.dumps(make())
    for name, make in things.TREES.items():
        samples[f"{name}.spec"] = _pytree.treespec_dumps(_pytree.tree_structure(make())).encode()
    return samples


def main(checkout, name):
    warnings.simplefilter("ignore")
    sys.path.insert(0, checkout)
    import tensordict

    assert Path(tensordict.__file__).is_relative_to(checkout)
    sys.path.insert(0, str(HERE.parent.parent))
    from tests.backends.servers import Server

    os.mkdir(FOLDER)
    try:
        with Server() as server:
            samples = written(FOLDER, server.address)
        inodes = {path.stat().st_ino: str(path) for path in Path(FOLDER).rglob("*")}
    finally:
        shutil.rmtree(FOLDER)
    places = {"folder": FOLDER, "inodes": inodes, "socket": server.address["unix_socket_path"]}
    with zipfile.ZipFile(HERE / "samples" / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for file, content in {**samples, "places.json": json.dumps(places)}.items():
            archive.writestr(file, content)


if __name__ == "__main__":
    main(*sys.argv[1:])

import pytest
import torch

import tensordict
from tensordict import PersistentTensorDict, TensorDict
from tensordict._inspect import pieces


@pytest.fixture
def data():
    values = torch.arange(48.0).reshape(6, 4, 2)
    td = TensorDict(
        obs=values,
        next={"id": values[..., 0].long(), "done": values[..., 0] > 9},
        batch_size=[6, 4],
    )
    td["text"] = tensordict.NonTensorStack.from_list(
        [[f"row {row} {column}" for column in range(4)] for row in range(6)]
    )
    return td


@pytest.fixture(params=["dense", "lazy", "lazy along 1", "memmap", "hdf5"])
def stored(request, tmp_path, monkeypatch):
    """Put data into each kind of container. Blocks are small, so that every leaf has several."""
    monkeypatch.setattr(pieces, "BLOCK_ELEMENTS", 16)
    monkeypatch.setattr(pieces, "BLOCK_OBJECTS", 16)
    opened = []

    def stored(td):
        path = tmp_path / str(len(list(tmp_path.iterdir())))
        if request.param.startswith("lazy"):
            dim = int(request.param != "lazy")
            return tensordict.lazy_stack([member.clone() for member in td.unbind(dim)], dim)
        if request.param == "hdf5":
            opened.append(PersistentTensorDict.from_dict(td, filename=path))
            return opened[-1]
        return td.memmap(path) if request.param == "memmap" else td

    yield stored
    for store in opened:
        store.close()

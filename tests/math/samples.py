"""Data for the arithmetic tests, and the comparison with plain torch."""

import torch
from torch import Tensor

from tensordict import NonTensorStack, TensorDict, TensorDictBase, UnbatchedTensor, lazy_stack
from tensordict._core.node import EntryInfo
from tests.containers import ids, labels

KEYS = ["id", "x", ("inner", "y")]
LABELS = labels(ids(2, 3))


def batch(start=0):
    """Random numbers between 0.1 and 0.9, where every pointwise function is defined."""
    td = TensorDict(batch_size=[2, 3])
    td["id"] = torch.rand(2, 3) * 0.8 + 0.1
    td["x"] = torch.rand(2, 3, 2) * 0.8 + 0.1
    td["label"] = labels(ids(2, 3, start=start))
    td["inner"] = {"y": torch.rand(2, 3) * 0.8 + 0.1}
    return td


def pair():
    return TensorDict(
        a=torch.tensor([1.0, 2.0]), b=torch.tensor([[1.0, 2.0], [3.0, 4.0]]), batch_size=[2]
    )


def worded(*words):
    return TensorDict(a=torch.ones(len(words)), s=NonTensorStack(*words), batch_size=[len(words)])


def ragged():
    """`a` has one element and then two, and only the second member has `e`."""
    first = TensorDict(a=torch.tensor([1.0]), n={"c": torch.ones(2)}, s="u")
    second = TensorDict(a=torch.tensor([2.0, 3.0]), n={"c": torch.ones(2)}, s="w", e=torch.ones(1))
    return lazy_stack([first, second])


def jagged(layout=torch.jagged):
    rows = [torch.tensor([1.0]), torch.tensor([2.0, 3.0])]
    return TensorDict(j=torch.nested.nested_tensor(rows, layout=layout), batch_size=[2])


def unbatched():
    return TensorDict(a=torch.ones(2), u=UnbatchedTensor(torch.tensor([3.0, 0, 4])), batch_size=[2])


def rows(container, key):
    """The entry of each row as a list, whatever their lengths."""
    return [row.get(key).tolist() for row in container.unbind(0)]


def leaves(container):
    return {key: container.get(key).clone() for key in KEYS}


def words(container, key="label"):
    return dict(container.non_tensor_items())[key].tolist()


def over_features(tensor, leaf):
    return tensor.reshape(*tensor.shape, *[1] * (leaf.ndim - 2))


def agree(result, model, *sources):
    """Assert that each leaf of `result` is what `model` makes of those of the sources."""
    for key in KEYS:
        torch.testing.assert_close(result.get(key), model(*[s.get(key) for s in sources]))


class Copying(TensorDictBase):
    """A backend that, like a file, hands out copies."""

    def __init__(self, source):
        self._shape_, self._device_, self._names_ = tuple(source.batch_size), None, None
        self.stored = {
            key: Copying(entry) if isinstance(entry, TensorDict) else entry
            for key, entry in source.items()
        }
        self.commits = 0

    def _keys_(self):
        return self.stored.keys()

    def _describe_(self, key):
        entry = self.stored[key]
        return EntryInfo(tuple(entry.shape), entry.dtype) if isinstance(entry, Tensor) else entry

    def _read_(self, key, index=None):
        entry = self.stored[key]
        if isinstance(entry, Tensor):
            return entry.clone() if index is None else entry[index.at].clone()
        return entry if index is None else entry._index_(index)

    def _write_(self, key, index, value):
        self.stored[key][... if index is None else index.at] = value

    def _commit_(self, plan):
        self.commits += 1
        super()._commit_(plan)

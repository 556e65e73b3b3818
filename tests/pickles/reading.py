"""Looking into pickles, and saying what an object holds."""

import enum
import functools
import io
import pickletools
import zipfile

from torch import Tensor, nn

import tensordict as t
from tensordict import nn as tnn
from tests.pickles import things


def names_in(data):
    """Each `module.name` that a pickle or a file of `torch.save` refers to."""
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            data = archive.read(next(n for n in archive.namelist() if n.endswith("data.pkl")))
    texts = [arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)]
    return {text.replace(" ", ".") for text in texts if text.startswith("tensordict")}


def facts(value):
    """What a user can see of an object, in values that compare with `==`."""
    kind = type(value).__name__
    if isinstance(value, t.LazyStackedTensorDict):
        return tuple(value.batch_size), [facts(member) for member in value.tensordicts]
    if t.is_non_tensor(value):
        return kind, tuple(value.batch_size), value.tolist()
    if t.is_tensor_collection(value):
        entries = {key: facts(entry) for key, entry in value.items()}
        layout = tuple(value.batch_size), list(value.names), value.device, value.is_locked
        return kind, layout, entries, vars(value).get("tag")
    if isinstance(value, Tensor):
        if value.is_nested:
            return [facts(row) for row in value.unbind()]
        is_special = isinstance(value, (nn.Parameter, t.UnbatchedTensor))
        return is_special and kind, value.dtype, value.tolist()
    if isinstance(value, (nn.Module, tnn.CudaGraphModule)):
        result = value(t.TensorDict(x=things.rows(), batch_size=[3]))
        return kind, value.in_keys, value.out_keys, facts(result)
    if isinstance(value, dict):
        return {key: facts(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return kind, [facts(item) for item in value]
    if isinstance(value, functools.partial):
        return value.func, value.keywords
    if isinstance(value, Exception):
        return type(value), len(value.args)  # The wording may improve.
    return (type(value), value.mode) if hasattr(value, "unset") else _itself(value)


def _itself(value):
    return value if isinstance(value, (enum.Enum, t.PackLayout)) else repr(value)

"""The operations. Each is one row of `OPERATIONS`.

A function here takes one sample, or two whose ids are a block apart.
"""

import copy
import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

import tensordict
from tensordict import TensorDict
from tests.kinds.model import Batch, batch_of, each_tensor

LINE, GRID = (4,), (2, 3)
MASK = torch.tensor([True, False, False, True])
ORDER = torch.tensor([3, 0, 0])


@dataclass(frozen=True)
class Operation:
    """`model` takes the kind and the ids of each operand, and gives one `Batch` or several."""

    run: Callable
    model: Callable
    shape: tuple[int, ...] = LINE
    in_place: bool = False
    keeps_class: bool = True

    @property
    def operands(self):
        return self.run.__code__.co_argcount


def moves(run, like=None, shape=LINE, **facts):
    """It does to the rows what `like`, or else the same code, does to a tensor of ids."""

    def model(kind, *ids):
        result = (like or run)(*[tensor.clone() for tensor in ids])
        several = isinstance(result, (tuple, list))
        return [batch_of(kind, part) for part in result] if several else batch_of(kind, result)

    return Operation(run, model, shape, **facts)


def writes(run, like=None, shape=LINE):
    """As `moves`, for a statement that changes its first operand."""

    def changed(x, *others):
        (like or run)(x, *others)
        return x

    return moves(run, changed, shape, in_place=True)


def computes(run, like=None, **facts):
    """It does to each tensor what `like`, or else the same code, does to a plain one."""

    def model(kind, *ids):
        return each_tensor(like or run, *[batch_of(kind, tensor) for tensor in ids])

    return Operation(run, model, **facts)


def keeps(run, shape=LINE, **facts):
    """Its result holds what its first operand holds."""
    return moves(run, lambda x, *others: x, shape, **facts)


def edits(run, edit, **facts):
    """It does to each row what `edit` does to that row's dict."""

    def model(kind, ids):
        batch = batch_of(kind, ids)
        return Batch(batch.shape, [edit(row) for row in batch.rows])

    return Operation(run, model, **facts)


def has_rows(kind):
    """Whether the kind's value depends on the row."""
    return repr(kind.value(0)) != repr(kind.value(1))


def reduces_rows(run, fn):
    """It reduces the first dimension. Text for each row is left out, and the rest is kept."""

    def model(kind, ids):
        rows = batch_of(kind, ids).rows
        result = each_tensor(lambda *column: fn(torch.stack(column)), *rows)
        if not has_rows(kind):
            result["entry"] = kind.value(0)
        elif isinstance(result["entry"], str):
            del result["entry"]
        return Batch((), [result])

    return Operation(run, model)


def computes_rows(run, fn):
    """It gives `fn(tensor, position)` for each row, and leaves alone what has no rows."""

    def model(kind, ids):
        rows = batch_of(kind, ids).rows
        done = [each_tensor(lambda t, at=at: fn(t, at), row) for at, row in enumerate(rows)]
        fixed = {} if has_rows(kind) else {"entry": kind.value(0)}
        return Batch(tuple(ids.shape), [row | fixed for row in done])

    return Operation(run, model)


def _padded(kind, ids):
    """One row of zeros is added. It has no text, and the shapes of the last row."""
    rows = batch_of(kind, ids).rows
    added = each_tensor(torch.zeros_like, rows[-1])
    if isinstance(added["entry"], str):
        added["entry"] = None
    elif not has_rows(kind):
        added["entry"] = kind.value(0)
    return Batch((len(rows) + 1,), [*rows, added])


def _equal(kind, ids):
    """Every element equals itself, and text gives one flag for each row."""
    batch = each_tensor(lambda t: torch.ones_like(t, dtype=torch.bool), batch_of(kind, ids))
    for row in batch.rows:
        if isinstance(row["entry"], str):
            row["entry"] = torch.tensor(True)
    return batch


def _saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _set(x, index, value):
    x[index] = value


def _renamed(row):
    return {"id": row["id"], "other": row["entry"]}


def _flattened(row):
    entry = row["entry"]
    return {"id": row["id"], "entry.v": entry["v"]} if isinstance(entry, dict) else row


OPERATIONS = {
    # Indexing.
    "index_int": moves(lambda x: x[-2]),
    "index_slice": moves(lambda x: x[1:3]),
    "index_step": moves(lambda x: x[::2]),
    "index_nothing": moves(lambda x: x[2:2]),
    "index_list": moves(lambda x: x[[2, -1]]),
    "index_tensor": moves(lambda x: x[ORDER]),
    "index_mask": moves(lambda x: x[MASK]),
    "index_none": moves(lambda x: x[None]),
    "index_column": moves(lambda x: x[..., 1], shape=GRID),
    "index_points": moves(lambda x: x[[1, 0], [0, 2]], shape=GRID),
    "index_grid_mask": moves(lambda x: x[torch.eye(2, 3, dtype=torch.bool)], shape=GRID),
    "gather": moves(lambda x: x.gather(0, ORDER)),
    "masked_select": moves(lambda x: x.masked_select(MASK)),
    "iterate": moves(lambda x: list(x)),
    # Shapes.
    "reshape": moves(lambda x: x.reshape(3, 2), shape=GRID),
    "reshape_to_itself": moves(lambda x: x.reshape(-1)),
    "view": moves(lambda x: x.view(2, 2)),
    "flatten": moves(lambda x: x.flatten(), shape=GRID),
    "unflatten": moves(lambda x: x.unflatten(0, (2, 2))),
    "unsqueeze": moves(lambda x: x.unsqueeze(1)),
    "squeeze": moves(lambda x: x[:1].squeeze(0)),
    "permute": moves(lambda x: x.permute(1, 0), shape=GRID),
    "transpose": moves(lambda x: x.transpose(0, 1), shape=GRID),
    "expand": moves(lambda x: x.expand(2, 4)),
    "expand_one_row": moves(lambda x: x[1:2].expand(3)),
    "narrow": moves(lambda x: x.narrow(0, 1, 2)),
    "flip": moves(lambda x: x.flip(0)),
    "roll": moves(lambda x: x.roll(1, 0)),
    "repeat": moves(lambda x: x.repeat(2)),
    "repeat_interleave": moves(lambda x: x.repeat_interleave(2, dim=0)),
    # Joins and splits.
    "cat": moves(lambda x, y: torch.cat([x, y])),
    "cat_columns": moves(lambda x, y: torch.cat([x, y], 1), shape=GRID),
    "cat_with_empty": moves(lambda x: torch.cat(x.split([1, 0, 3]))),
    "stack": moves(lambda x, y: torch.stack([x, y], 1)),
    "lazy_stack": moves(
        lambda x, y: tensordict.lazy_stack([x, y]), lambda x, y: torch.stack([x, y])
    ),
    "maybe_dense_stack": keeps(lambda x: tensordict.maybe_dense_stack(x.unbind(0))),
    "where": moves(lambda x, y: x.where(MASK, y)),
    "unbind": moves(lambda x: x.unbind(1), shape=GRID),
    "split": moves(lambda x: x.split([1, 3])),
    "chunk": moves(lambda x: x.chunk(2)),
    "tensor_split": moves(lambda x: x.tensor_split(3)),
    "group_by": moves(lambda x: tensordict.group_by(x, "id")[1], lambda x: x.split(1)),
    # Writes.
    "write_row": writes(lambda x, y: _set(x, 1, y[1])),
    "write_slice": writes(lambda x, y: _set(x, slice(1, 3), y[1:3])),
    "write_tensor": writes(lambda x, y: _set(x, ORDER[:2], y[ORDER[:2]])),
    "write_mask": writes(lambda x, y: _set(x, MASK, y[MASK])),
    "write_column": writes(lambda x, y: _set(x, (..., 1), y[:, 1]), shape=GRID),
    "write_through_view": writes(lambda x, y: x[1:3].copy_(y[1:3])),
    "copy_": writes(lambda x, y: x.copy_(y)),
    "update": writes(lambda x, y: x.update(y), lambda x, y: x.copy_(y)),
    "update_": writes(lambda x, y: x.update_(y), lambda x, y: x.copy_(y)),
    "update_at_": writes(lambda x, y: x.update_at_(y[3], 0), lambda x, y: _set(x, 0, y[3])),
    "write_to_clone": keeps(lambda x, y: (x.clone().copy_(y), x)[1]),
    "write_to_gathered": keeps(lambda x, y: (x.gather(0, ORDER).copy_(y[ORDER]), x)[1]),
    # Copies and casts.
    "clone": keeps(lambda x: x.clone()),
    "copy": keeps(lambda x: x.copy()),
    "deepcopy": keeps(lambda x: copy.deepcopy(x)),
    "detach": keeps(lambda x: x.detach()),
    "contiguous": keeps(lambda x: x.contiguous()),
    "to_lazystack": keeps(lambda x: x.to_lazystack(0)),
    "to_cpu": keeps(lambda x: x.to("cpu")),
    "to_dtype": computes(lambda x: x.to(torch.float64)),
    "half": computes(lambda x: x.half()),
    "zeros_like": computes(lambda x: torch.zeros_like(x)),
    "lock": keeps(lambda x: x.clone().lock_()),
    "name_dimensions": keeps(lambda x: x.clone().refine_names("row")),
    # Keys.
    "select": keeps(lambda x: x.select("id", "entry")),
    "exclude": keeps(lambda x: x.exclude("absent")),
    "rename_keys": edits(lambda x: x.rename_keys({"entry": "other"}), _renamed, keeps_class=False),
    "flatten_keys": edits(lambda x: x.flatten_keys(), _flattened, keeps_class=False),
    "unflatten_keys": keeps(lambda x: x.flatten_keys().unflatten_keys(), keeps_class=False),
    "merge": keeps(lambda x, y: tensordict.merge_tensordicts(x, y)),
    "nest": keeps(lambda x: TensorDict(a=x, batch_size=[4])[:]["a"]),
    # Arithmetic.
    "neg": computes(lambda x: -x),
    "with_number": computes(lambda x: 2 * x - 1),
    "with_container": computes(lambda x, y: x * y),
    "with_rows": computes_rows(lambda x: x * torch.arange(4.0), lambda t, at: t * at),
    "three_operands": computes(lambda x, y: x.lerp(y, 0.5)),
    "clamp": computes(lambda x: x.clamp(1, 2)),
    "less": computes(lambda x, y: x < y),
    "equal": Operation(lambda x: x == x.clone(), _equal),
    "apply": computes(lambda x: x.apply(torch.abs), torch.abs),
    "apply_two": computes(lambda x, y: x.apply(torch.sub, y), torch.sub),
    "masked_fill": computes_rows(
        lambda x: x.masked_fill(MASK, 9), lambda t, at: t.masked_fill(MASK[at], 9)
    ),
    "neg_": computes(lambda x: x.neg_(), in_place=True),
    "add_number_": computes(lambda x: x.add_(1), in_place=True),
    "add_container_": computes(lambda x, y: x.add_(y), in_place=True),
    "zero_": computes(lambda x: x.zero_(), in_place=True),
    "apply_": computes(lambda x: x.apply_(torch.neg), torch.neg, in_place=True),
    # Reductions.
    "sum_rows": reduces_rows(lambda x: x.sum(0), lambda t: t.sum(0)),
    "max_rows": reduces_rows(lambda x: x.max(0).values, lambda t: t.amax(0)),
    "sum_features": computes_rows(lambda x: x.sum("feature"), lambda t, at: t.sum()),
    # Padding.
    "pad": Operation(lambda x: x.pad([0, 1]), _padded),
    "pad_nothing": keeps(lambda x: x.pad([0, 0])),
    "pad_sequence": moves(
        lambda x, y: tensordict.pad_sequence([x, y]), lambda x, y: torch.stack([x, y])
    ),
    "densify": keeps(lambda x: x.densify(torch.jagged)),
    "collate": keeps(lambda x: tensordict.collate(list(x))),
    # Conversions, pickling and pytrees.
    "to_tensordict": keeps(lambda x: x.to_tensordict(), keeps_class=False),
    "to_dict": keeps(
        lambda x: TensorDict.from_dict(x.to_dict(), batch_size=[4]), keeps_class=False
    ),
    "tolist": keeps(lambda x: TensorDict.from_list(x.tolist()), keeps_class=False),
    "pickle": keeps(lambda x: pickle.loads(pickle.dumps(x))),
    "pickle_rows": moves(lambda x: pickle.loads(pickle.dumps(x[1:3]))),
    "torch_save": keeps(lambda x: _saved(x)),
    "tree_map": computes(lambda x: pytree.tree_map_only(torch.Tensor, torch.neg, x), torch.neg),
    "tree_flatten": keeps(lambda x: pytree.tree_unflatten(*pytree.tree_flatten(x))),
}

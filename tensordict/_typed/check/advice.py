"""The error for a value that fails its annotation, and what to write instead."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from tensordict._core.node import Node
from tensordict._core.types import Shape, Value
from tensordict._typed.check import dims
from tensordict._typed.check.contract import ContainerRule, Contract, TensorRule
from tensordict._typed.errors import FieldTypeError
from tensordict._typed.hints import Hint, show
from tensordict._typed.schema import Field, Schema


def for_value(hint: Hint, contract: Contract, value: Value) -> str:
    """Advise on an object that is no tensor."""
    kind = hint.container
    if kind is not None and isinstance(value, Node) and value._source_ is None:
        if not hasattr(kind, "_schema_"):
            return "Annotate the field TensorDictBase to allow every kind of tensordict."
        return f"Wrap it with {kind.__name__}.from_tensordict()."
    if kind is not None and isinstance(value, Mapping) and not isinstance(value, Node):
        return f"Build it with {kind.__name__}.from_dict(), or set autocast=True on a tensorclass."
    if hint.tensor and isinstance(value, (int, float, list, tuple, np.ndarray, np.generic)):
        return "Convert it with torch.as_tensor(), or set autocast=True on a tensorclass."
    if isinstance(value, np.generic):
        return "Convert it with item()."
    first = value[:1] if hint.uniform and isinstance(value, list) else []
    if any([test(item) for item in first for test in contract.values]):
        return f"For one value in each row, annotate it PerRow[{show(hint.annotation)}]."
    return "Convert the value, or change the annotation."


def for_tensor(hint: Hint, contract: Contract, dtype: torch.dtype | None) -> str:
    """Advise on a tensor that the field refuses whatever its shape."""
    if not contract.tensors:
        method = "tolist()" if hint.per_row else "item()"
        return f"Convert it with {method}, or annotate the field Tensor." if contract.values else ""
    allowed = contract.tensors[0].dtypes
    if not allowed or dtype in allowed:
        return ""
    cast = f"Cast it, as with to({allowed[0]})."
    if dtype is not None and dtype.is_floating_point and not allowed[0].is_floating_point:
        return f"{cast} A cast of the whole container spares it with cast_filter=is_inexact."
    return cast


def for_rank(rule: TensorRule | ContainerRule, shape: Shape, batch: Shape) -> str:
    """Advise on an entry whose leading dimensions are taken for something else than the batch."""
    written = rule.shape or ()
    many = [dim for dim in written if dim.many]
    leading = len(shape) - len(written) + len(many)
    if not many and batch:
        return " To match any batch size, start the annotated shape with '*batch'."
    if written and written[0].name == dims.BATCH and len(many) == 1 and leading > len(batch):
        return f" If it holds a batch, pass batch_size={list(shape[:leading])}."
    return ""


def mismatch(schema: Schema, field: Field, found: str, reason: str = "") -> FieldTypeError:
    """The error for a value that its annotation does not allow."""
    return FieldTypeError(
        f"{schema.name}.{field.name} is annotated {show(field.hint.annotation)}, but got {found}. "
        f"{reason}".rstrip()
    )

"""Shorthands for casting, and the usual filters."""

from __future__ import annotations

import builtins
from typing import Self, TypeAlias, cast

import torch
from torch import Tensor

from tensordict._core.locking import locked_like
from tensordict._core.node import N, Node
from tensordict._core.types import NO_DEFAULT, CastFilter, NoDefault, Value
from tensordict._tree import casting

Filter: TypeAlias = CastFilter | NoDefault | None


def is_floating(*args: Value) -> bool:
    """Say whether the last argument is a floating-point tensor. It serves as a `cast_filter`."""
    return bool(args[-1].is_floating_point())


def is_inexact(*args: Value) -> bool:
    """Say whether the last argument is a floating-point or complex tensor."""
    return is_floating(*args) or bool(args[-1].is_complex())


def is_bool(*args: Value) -> bool:
    """Say whether the last argument is a tensor of bools."""
    return args[-1].dtype is torch.bool


def is_integer(*args: Value) -> bool:
    """Say whether the last argument is a tensor of integers, which bools are not."""
    return not (is_inexact(*args) or is_bool(*args))


def _cast(node: N, dtype: torch.dtype, cast_filter: Filter) -> N:
    chosen = node._cast_filter_ if cast_filter is NO_DEFAULT else cast_filter
    return locked_like(casting.to_dtype(node, dtype, chosen), node)


class DtypeOps(Node):
    """Shorthands for `to(dtype)`. Each takes its `cast_filter`."""

    def type(
        self,
        dst_type: torch.dtype | builtins.type[Tensor] | str,
        *,
        cast_filter: Filter = NO_DEFAULT,
    ) -> Self:
        """Cast to a dtype, or to that of a tensor type such as `torch.DoubleTensor`."""
        dtype = (
            dst_type
            if isinstance(dst_type, torch.dtype)
            else torch.empty(0).type(cast("str", dst_type)).dtype
        )
        return _cast(self, dtype, cast_filter)

    def bfloat16(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.bfloat16`."""
        return _cast(self, torch.bfloat16, cast_filter)

    def float16(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.float16`."""
        return _cast(self, torch.float16, cast_filter)

    def float32(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.float32`."""
        return _cast(self, torch.float32, cast_filter)

    def float64(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.float64`."""
        return _cast(self, torch.float64, cast_filter)

    def complex32(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.complex32`."""
        return _cast(self, torch.complex32, cast_filter)

    def complex64(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.complex64`."""
        return _cast(self, torch.complex64, cast_filter)

    def complex128(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.complex128`."""
        return _cast(self, torch.complex128, cast_filter)

    def int8(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.int8`."""
        return _cast(self, torch.int8, cast_filter)

    def int16(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.int16`."""
        return _cast(self, torch.int16, cast_filter)

    def int32(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.int32`."""
        return _cast(self, torch.int32, cast_filter)

    def int64(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.int64`."""
        return _cast(self, torch.int64, cast_filter)

    def uint8(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.uint8`."""
        return _cast(self, torch.uint8, cast_filter)

    def uint16(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.uint16`."""
        return _cast(self, torch.uint16, cast_filter)

    def uint32(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.uint32`."""
        return _cast(self, torch.uint32, cast_filter)

    def uint64(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.uint64`."""
        return _cast(self, torch.uint64, cast_filter)

    def bool(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.bool`."""
        return _cast(self, torch.bool, cast_filter)

    def half(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.float16`."""
        return _cast(self, torch.float16, cast_filter)

    def float(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.float32`."""
        return _cast(self, torch.float32, cast_filter)

    def double(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.float64`."""
        return _cast(self, torch.float64, cast_filter)

    def int(self, *, cast_filter: Filter = NO_DEFAULT) -> Self:
        """Cast to `torch.int32`."""
        return _cast(self, torch.int32, cast_filter)

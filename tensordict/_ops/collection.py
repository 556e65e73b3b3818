"""`TensorCollection`: every public operation, gathered in one base class."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import Any, overload

from torch import Tensor
from typing_extensions import TypeIs

from tensordict._algo import printing
from tensordict._core.node import Node
from tensordict._ops.access import AccessOps
from tensordict._ops.apply import ApplyOps
from tensordict._ops.autograd import AutogradOps
from tensordict._ops.backends import BackendOps
from tensordict._ops.binary import BinaryOps
from tensordict._ops.casting import CastOps
from tensordict._ops.combine import CombineOps
from tensordict._ops.compare import CompareOps
from tensordict._ops.convert import ConvertOps
from tensordict._ops.copying import CopyOps
from tensordict._ops.distributed import DistributedOps
from tensordict._ops.dtypes import DtypeOps
from tensordict._ops.files import FileOps
from tensordict._ops.indexing import IndexOps
from tensordict._ops.layout import LayoutOps
from tensordict._ops.locking import LockOps
from tensordict._ops.masks import MaskOps
from tensordict._ops.memory import MemoryOps
from tensordict._ops.modules import ModuleOps
from tensordict._ops.operators import OperatorOps
from tensordict._ops.packing import PackingOps
from tensordict._ops.padding import PaddingOps
from tensordict._ops.parallel import ParallelOps
from tensordict._ops.pickling import PickleOps
from tensordict._ops.pytree import PytreeOps
from tensordict._ops.reductions import ReductionOps
from tensordict._ops.reorder import ReorderOps
from tensordict._ops.shape import ShapeOps
from tensordict._ops.structure import StructureOps
from tensordict._ops.tables import TableOps
from tensordict._ops.unary import UnaryOps
from tensordict._ops.update import UpdateOps

# Any: torch passes on whatever the function was called with.
TORCH_FUNCTIONS: dict[Callable[..., Any] | str, Callable[..., Any]] = {}
"""The torch functions that take containers, each with its implementation.

The methods of Tensor behind operators are listed by name, which is how Dynamo finds them.
"""


class TensorCollection(
    LayoutOps,
    AccessOps,
    UpdateOps,
    IndexOps,
    LockOps,
    StructureOps,
    ShapeOps,
    ReorderOps,
    CombineOps,
    CopyOps,
    ApplyOps,
    CastOps,
    DtypeOps,
    CompareOps,
    UnaryOps,
    BinaryOps,
    OperatorOps,
    ReductionOps,
    MaskOps,
    PackingOps,
    AutogradOps,
    PaddingOps,
    ConvertOps,
    TableOps,
    FileOps,
    MemoryOps,
    BackendOps,
    ModuleOps,
    ParallelOps,
    DistributedOps,
    PickleOps,
    PytreeOps,
):
    """The base of every container: a tree of tensors that share their leading dimensions.

    Annotate with it, or test with `is_tensor_collection`, to accept tensordicts and tensorclasses.
    """

    def __repr__(self) -> str:
        return printing.text(self)

    def _repr_html_(self) -> str | None:
        return printing.notebook(self)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: tuple[builtins.type, ...],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        handler = TORCH_FUNCTIONS.get(func) or TORCH_FUNCTIONS.get(func.__name__)
        if handler is not None:
            return handler(*args, **kwargs) if kwargs else handler(*args)
        if not all(issubclass(kind, Node) or kind is Tensor for kind in types):
            return NotImplemented  # Another class among the arguments may know the function.
        raise TypeError(
            f"{func.__name__}() takes tensors, but got {cls.__name__}. Pass one entry, use "
            "apply(), or wrap the module in TensorDictModule."
        )


@overload
def is_tensor_collection(datatype: type) -> TypeIs[type[TensorCollection]]: ...  # pyright: ignore[reportOverlappingOverload]  # A class is an object too.
@overload
def is_tensor_collection(datatype: object) -> TypeIs[TensorCollection]: ...
def is_tensor_collection(datatype: object) -> bool:
    """Say whether an object is a container of any kind, or a class of containers."""
    return issubclass(datatype if isinstance(datatype, type) else type(datatype), Node)

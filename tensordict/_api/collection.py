"""`TensorCollection`: every public operation, gathered in one base class."""

from __future__ import annotations

import builtins
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Never, TypeGuard, overload

from torch import Tensor
from typing_extensions import TypeIs

from tensordict._api.access import AccessOps
from tensordict._api.apply import ApplyOps
from tensordict._api.autograd import AutogradOps
from tensordict._api.backends import BackendOps
from tensordict._api.binary import BinaryOps
from tensordict._api.casting import CastOps
from tensordict._api.combine import CombineOps
from tensordict._api.convert import ConvertOps
from tensordict._api.copying import CopyOps
from tensordict._api.distributed import DistributedOps
from tensordict._api.dtypes import DtypeOps
from tensordict._api.files import FileOps
from tensordict._api.layout import LayoutOps
from tensordict._api.modules import ModuleOps
from tensordict._api.protocols import ProtocolOps
from tensordict._api.reductions import ReductionOps
from tensordict._api.shape import ShapeOps
from tensordict._api.unary import UnaryOps
from tensordict._api.update import UpdateOps
from tensordict._core.node import Node
from tensordict._printing import reprs

if TYPE_CHECKING:
    from _tensordict_stubs.narrowing import SomeCollection

# Any: torch passes on whatever the function was called with.
TORCH_FUNCTIONS: dict[Callable[..., Any] | str, Callable[..., Any]] = {}
"""The torch functions that take containers, each with its implementation.

The methods of Tensor behind operators are listed by name, which is how Dynamo finds them.
"""


class TensorCollection(
    LayoutOps,
    AccessOps,
    UpdateOps,
    ShapeOps,
    CombineOps,
    CopyOps,
    ApplyOps,
    CastOps,
    DtypeOps,
    UnaryOps,
    BinaryOps,
    ReductionOps,
    AutogradOps,
    ConvertOps,
    FileOps,
    BackendOps,
    ModuleOps,
    DistributedOps,
    ProtocolOps,
):
    """The base of every container: a tree of tensors that share their leading dimensions.

    Annotate with it, or test with `is_tensor_collection`, to accept tensordicts and tensorclasses.
    """

    def __repr__(self) -> str:
        return reprs.text(self)

    def _repr_html_(self) -> str | None:
        return reprs.notebook(self)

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


# Only a value of type Any fits the first overload, and would otherwise be taken for a class.
@overload
def is_tensor_collection(datatype: Never) -> TypeGuard[SomeCollection]: ...  # pyright: ignore[reportOverlappingOverload]  # On purpose.
@overload
def is_tensor_collection(datatype: type) -> TypeIs[type[TensorCollection]]: ...  # pyright: ignore[reportOverlappingOverload]  # A class is an object too.
@overload
def is_tensor_collection(datatype: object) -> TypeIs[TensorCollection]: ...
def is_tensor_collection(datatype: object) -> bool:
    """Say whether an object is a container of any kind, or a class of containers."""
    return issubclass(datatype if isinstance(datatype, type) else type(datatype), Node)

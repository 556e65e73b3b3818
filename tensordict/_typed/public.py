"""The typed containers as users get them: the real classes, or the stubs for a type checker."""

from typing import TYPE_CHECKING

from tensordict._typed.define.decorator import tensorclass

if TYPE_CHECKING:
    from _tensordict_stubs import TensorClass, TypedTensorDict
else:
    from tensordict._typed.tensorclass import TensorClass
    from tensordict._typed.typed_tensordict import TypedTensorDict

__all__ = ["TensorClass", "TypedTensorDict", "tensorclass"]

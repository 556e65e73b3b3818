"""Classes under each run-time checker. A test imports this with lazy annotations too."""

from typing import NotRequired

import beartype
import typeguard
from jaxtyping import Float, jaxtyped
from torch import Tensor

from tensordict import PerRow, TensorClass, TypedTensorDict, tensorclass


def declare(checker):
    @checker
    class Subclass(TensorClass):
        x: Float[Tensor, "n 3"]
        y: Float[Tensor, " n"]
        label: PerRow[str] = "a"

        def scaled(self, factor: int) -> Tensor:
            return self.x * factor

    @checker
    @tensorclass
    class Decorated:
        x: Float[Tensor, "n 3"]
        y: Float[Tensor, " n"]
        label: PerRow[str] = "a"

        def scaled(self, factor: int) -> Tensor:
            return self.x * factor

    @checker
    class Mapping(TypedTensorDict):
        x: Float[Tensor, "n 3"]
        y: Float[Tensor, " n"]
        label: NotRequired[PerRow[str]]

        def scaled(self, factor: int) -> Tensor:
            return self.x * factor

    @checker
    class Custom(TensorClass):
        x: Tensor

        def __init__(self, x: Tensor, factor: int) -> None:
            super().__init__()
            self.x = x * factor

    return {"subclass": Subclass, "decorated": Decorated, "mapping": Mapping, "custom": Custom}


CLASSES = {
    "beartype": declare(beartype.beartype),
    "typeguard": declare(typeguard.typechecked),
    "jaxtyped_beartype": declare(jaxtyped(typechecker=beartype.beartype)),
}

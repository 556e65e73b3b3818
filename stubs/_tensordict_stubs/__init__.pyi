"""What type checkers see of the typed containers.

The classes here inherit every method from the annotated source, and add only what inline
annotations cannot say. The package does not exist at run time.
"""

from _tensordict_stubs.tensor_class import TensorClass as TensorClass
from _tensordict_stubs.typed_tensordict import TypedTensorDict as TypedTensorDict

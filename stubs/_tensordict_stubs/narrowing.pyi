"""What `is_tensor_collection` and `is_tensorclass` make of an argument whose type is unknown.

Such a value is a container of some class, with fields that no checker knows. The base `Any` keeps
those legal, and lets the value pass wherever a particular container is asked for.
"""

from typing import Any

from _tensordict_stubs.tensor_class import TensorClass
from tensordict._api.collection import TensorCollection

class SomeCollection(TensorCollection, Any):  # type: ignore[misc]  # Any is the point.
    # Brackets take keys as well, if it is a tensordict.
    def __getitem__(self, index: Any) -> Any: ...
    def __setitem__(self, index: Any, value: Any) -> None: ...

class SomeTensorClass(TensorClass, Any): ...  # type: ignore[misc]  # As above.

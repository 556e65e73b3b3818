"""The exceptions of the typed containers.

Each has two bases because programs written for PyPI's tensordict catch one or the other. Each
names the package as its module, so that a traceback shows the path from which users import it.
"""


class FieldTypeError(TypeError, ValueError):
    """A value does not suit the annotation of its field."""

    __module__ = "tensordict"


class CastError(TypeError, ValueError):
    """`autocast` could not convert a value to the class of its field."""

    __module__ = "tensordict"


class UnknownOptionError(TypeError, ValueError):
    """A typed class was given an option that it does not take."""

    __module__ = "tensordict"


class ReadOnlyError(AttributeError, RuntimeError):
    """An attribute that cannot change, such as `device`, was assigned."""

    __module__ = "tensordict"


class NotAContainerError(TypeError, RuntimeError):
    """`from_tensordict` was given something that is no container."""

    __module__ = "tensordict"

"""Every name of the library, of torch and of typing that the plugin depends on."""

from typing import Final

TENSOR_CLASS: Final = "_tensordict_stubs.tensor_class.TensorClass"
TYPED_TENSORDICT: Final = "_tensordict_stubs.typed_tensordict.TypedTensorDict"
DECORATOR: Final = "tensordict._typed.define.decorator.tensorclass"
REPLACEABLE_MEMBERS: Final = "_tensordict_stubs.tensor_class.ReplaceableMembers"
DATA: Final = REPLACEABLE_MEMBERS + ".data"
COLLECTION: Final = "tensordict._api.collection.TensorCollection"
NON_TENSOR: Final = "tensordict._core.entries.cell_view.NonTensorNode"
PROMOTE: Final = "tensordict._typed.promote.promote"
DISPATCH: Final = "tensordict.nn._dispatch.dispatch"

# How the names end of the classes that define the methods of a container.
METHOD_OWNERS: Final = ("Ops", "TensorDictBase")
ROOTS: Final = (TENSOR_CLASS, TYPED_TENSORDICT)
LIBRARY_PREFIXES: Final = ("tensordict.", "_tensordict_stubs.")

# Most names that mypy asks about are in these packages, which define no container.
FOREIGN_PREFIXES: Final = ("builtins.", "typing.", "torch.", "numpy.")

CAST_FLAGS: Final = frozenset({"autocast", "nocast", "tensor_only"})
FLAGS: Final = {
    TENSOR_CLASS: CAST_FLAGS | {"frozen", "shadow", "strict", "skip_post_init_on_rebuild"},
    TYPED_TENSORDICT: CAST_FLAGS | {"frozen", "shadow", "strict"},
}
# The class keywords that every checker takes, because `dataclass_transform` defines them.
DATACLASS_OPTIONS: Final = frozenset({"eq", "init", "match_args", "order", "slots", "unsafe_hash"})
# Options that a class may set by keyword only.
KEYWORD_OPTIONS: Final = {
    TENSOR_CLASS: DATACLASS_OPTIONS | {"kw_only", "cast_filter"},
    TYPED_TENSORDICT: DATACLASS_OPTIONS | {"kw_only"},
}

TENSOR: Final = "torch._tensor.Tensor"
KEY_CLASSES: Final = ("builtins.str", "builtins.tuple")
COPYING_INDICES: Final = (TENSOR, "builtins.list", "numpy.ndarray")
DATA_LOADER: Final = "torch.utils.data.dataloader.DataLoader"
_TORCH: Final = "torch._C._VariableFunctions."
TORCH_JOINS: Final = frozenset(_TORCH + name for name in ("stack", "cat", "concat"))
# These take one container, and return its class wherever they would return a tensor.
TORCH_UNARY: Final = frozenset(
    _TORCH + name
    for name in (
        *("empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"),
        *("clone", "gather", "masked_select", "chunk", "unbind"),
        *("flatten", "permute", "reshape", "squeeze", "transpose", "unflatten", "unsqueeze"),
    )
) | {"torch.functional.split"}

FIELD: Final = "dataclasses.field"
NOT_REQUIRED: Final = frozenset({"typing.NotRequired", "typing_extensions.NotRequired"})

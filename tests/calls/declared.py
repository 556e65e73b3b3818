"""The deliberate differences that the table meets, each under its row of docs/compatibility.md."""

import re
from dataclasses import dataclass

# The names and keywords under "Left out", and the one that is positional here.
LEFT_OUT = "|".join(
    [
        r"\.(asend|arecv|to_mds)$",
        r"\.(NonTensorData|NonTensorDataBase|MetaData)\."
        r"(extend|fields|copy_\(src=\)|set\(value=\)|set_at_\(idx=\)|from_tensordict\(safe=\))$",
        r"\.NonTensorStack\.(valid_keys|get_nestedtensor|from_dict\(stack_dim"
        r"|maybe_dense_stack\(items)",
        r"TensorClassModuleBase\.forward\(x=\)",
    ]
)


@dataclass(frozen=True)
class Declared:
    """`aspects`, `rows` and `places` are regular expressions. `scene` holds words of a scene."""

    case: str
    aspects: str
    rows: str
    scene: str = ""
    places: str = ""

    def covers(self, difference):
        return bool(
            re.fullmatch(self.aspects, difference.aspect)
            and re.search(self.rows, difference.call.code)
            and set(self.scene.split()) <= set(str(difference.scene).split())
            and re.search(self.places, difference.place)
        )


ORIGIN = "container origin|memory origin"
CLASS = "container class|stack dim|member keys"
DECLARED = [
    # Containers.
    Declared(
        "A list or tensor index of a lazy stack",
        f"{ORIGIN}|{CLASS}|lock|storage",
        r"\[(index|mask|row_mask|\[|range|numpy|:, index|1, index)|__getitems__|masked_select",
        "lazy",
    ),
    Declared(
        "`cat`, `repeat` and `repeat_interleave` of a lazy stack",
        f"{ORIGIN}|{CLASS}|lock",
        r"\.(cat|repeat|repeat_interleave)\(",
        "lazy",
    ),
    Declared(
        "Shape operations on a lazy stack",
        f"{ORIGIN}|{CLASS}",
        r"narrow|expand|broadcast_to|flatten\(|reshape|transpose|permute|swap|move|flip|roll|rot90"
        r"|tile|partial.new_|pair, update_batch_size",
        "lazy",
    ),
    Declared(
        "`get_at`, `separates` and `split_keys` of a lazy stack",
        "memory origin",
        "get_at|separates|split_keys",
        "lazy",
    ),
    Declared("`separates`", "keys|member keys", "separates", "strings"),
    Declared(
        "`unsqueeze`, `expand` or `stack(out=...)` of one `NonTensorData`",
        "non tensor class",
        r"unsqueeze|expand|out=|atleast_3d|row\.add\(td\)",
        places="note|result$",
    ),
    Declared(
        "A piece of a lazy stack that has no member",
        "keys|non tensor class",
        r"td\[(0?:0|torch\.zeros)|tensor_split",
        "lazy",
    ),
    Declared(
        "`new_zeros` and its relatives with an `UnbatchedTensor`",
        "memory origin",
        r"\.new_",
        places="scale",
    ),
    Declared(
        "`td[index] = 0` and `out=` with an `UnbatchedTensor`",
        "numbers|memory origin",
        r"\] = 0|out=",
        places="scale",
    ),
    Declared("`attrs()` of an `UnbatchedTensor`", "kind", "attrs", places="scale"),
    Declared("`apply(batch_size=...)` with per-row values", "keys", r"batch_size=\[4\]|expand_as"),
    Declared(
        "`new_zeros` and its relatives with per-row values",
        "kind|keys|non tensor .*",
        r"\.new_|attrs\(",
        "strings",
    ),
    Declared("Dimension names", "names", r"named\.unbind|\[named, named\]|vmap", "lazy"),
    Declared("`replace()` with no entries", "container origin", r"replace\(\)"),
    Declared(
        "The order of the keys after a load, a transfer, `pad_sequence`, `densify`, "
        "`merge_tensordicts` or a renaming",
        "key order",
        "consolidate|partner|h5|zarr|num_threads|pad_sequence|densify|merge_|rename_keys"
        "|unflatten_keys|update_batch_size",
    ),
    Declared(
        "Batch size of a non-tensor entry after that of its container changes",
        "non tensor value",
        r"batch_size ?= ?\[4?\]|TensorDict\(td\)",
        places="note",
    ),
    Declared("`is_contiguous()` beside per-row values", "value", "is_contiguous", "strings"),
    Declared("A negative step on the stack dimension of a lazy stack", "error", "::-1"),
    Declared(
        "The lock of a view of a locked lazy stack or of mapped data",
        "lock",
        r"^(mapped\[|locked(\[|\.expand))|consolidate\(\)\[",
    ),
    Declared("`names` of a non-tensor entry", "value", r'"text"\)\.names'),
    Declared("`rot90` by whole turns", ORIGIN, r"rot90\([04]\)"),
    Declared("A string in shared memory", "non tensor value", "share_memory_"),
    Declared("`is_memmap()` of a slice or a reshaped view of mapped data", "storage", "^mapped"),
    Declared("`gather(out=...)` on a lazy stack", "numbers", r"gather\(.*out=", "lazy"),
    Declared("`empty(batch_size=...)` of a lazy stack", CLASS, r'empty(\(batch|"|_lazy)', "lazy"),
    Declared(
        "`pad(inplace=True)` of a lazy stack along its stack dimension",
        "memory origin",
        r"pad\(.*inplace",
        "lazy",
    ),
    # Typed containers.
    Declared(
        "A plain tensordict given to a field annotated with a typed class",
        "container (class|origin)",
        "fields",
        "tensorclass",
        "result/n",
    ),
    Declared(
        "`set(inplace=True)` of a nested key of a tensorclass",
        "memory origin",
        r"set\(key, value, inplace",
        "tensorclass",
    ),
    Declared(
        "The class of rows, parts and nested results of a tensorclass: `tolist`, `split_keys`, "
        "`max(dim)`, `cat_tensors`, `map_iter`, collectives",
        "container class",
        r"tolist|split_keys|(max|min)\(|cat_tensors|map_iter|partner",
        "tensorclass",
    ),
    Declared("`attrs()` of a tensorclass", "container class", r"attrs\(", "tensorclass"),
    Declared("`non_tensor_items()` of a tensorclass", ".*", "non_tensor_items", "tensorclass"),
    Declared(
        "`update_(keys_to_update=...)` of a tensorclass",
        "numbers",
        r"update_\(.*keys_to_update",
        "tensorclass",
    ),
    Declared("`popitem` of a per-row field", "kind", "popitem", "tensorclass"),
    Declared(
        "`get_at` of a per-row field whose picked rows hold one value",
        "value",
        r'get_at\("label',
        "tensorclass",
    ),
    # Arithmetic and reductions.
    Declared(
        "Arithmetic on a locked container that holds an `UnbatchedTensor`",
        "lock",
        r"^locked \+",
        "unbatched",
    ),
    Declared("An `UnbatchedTensor` in `norm()` and in losses", ".*", "norm|_loss", places="scale"),
    Declared(
        "An `UnbatchedTensor` in `all(dim)`, `any(dim)` and `softmax`; "
        "in `where` and `masked_fill`",
        ".*",
        r"all\(0|softmax",
        places="scale",
    ),
    Declared(
        "An `UnbatchedTensor` in reductions along a dimension; with `reduce=True`",
        "keys|memory origin|tensor class",
        r"(max|min)\(|feature|reduce=True",
        "unbatched",
    ),
    Declared("Dimension names of a comparison", "names", "=="),
    Declared("A non-tensor entry in `td == 1`", "kind", r"[=!]= 0\.5|^True", places="note"),
    Declared("A non-tensor entry compared with a tensor entry", "kind", "== plain"),
    Declared(
        "Per-row values along a reduced dimension",
        "keys",
        r"norm\(|amax\(0|cummax\(0|logsumexp|all\(0",
        "strings",
    ),
    Declared(
        "One string that all members of a lazy stack hold, in a reduction or a loss",
        "kind|keys",
        r"norm\(|amax\(0|cummax\(0|logsumexp|all\(0|_loss",
        "lazy strings",
    ),
    Declared("`max(dim)`, `min(dim)`, `cummax`, `cummin`", "keys", r"\.(max|min)\(", "strings"),
    Declared("`grad` when no leaf has one, beside non-tensor entries", "kind", r"trainable\.grad"),
    Declared(
        "Per-row values after a reduction along another dimension, or after `vmap`",
        "kind",
        r"max\(1|any\(-1|vmap",
        places="label|note",
    ),
    # Conversions, transforms and processes.
    Declared("`tensordict.from_dataclass` of an instance", "memory origin", "from_dataclass"),
    Declared("The source of `map` and `map_iter`", "memory origin", r"\.map(_iter)?\("),
    Declared(
        "Batch size after a `tree_map` that changes the leading dimensions",
        "batch size|names|shape|stack dim|non tensor .*",
        r"tree_map\(lambda leaf: leaf\[0\]",
    ),
    Declared(
        "Nested `vmap`, or arithmetic inside `vmap`, over a lazy stack",
        "batch size|names|shape|non tensor value",
        r"vmap\(torch\.vmap|inside \+ 1",
        "lazy",
    ),
    Declared(
        "`vmap` over the stack dimension of a lazy stack, or a later one",
        f"{CLASS}|{ORIGIN}",
        "vmap",
        "lazy",
    ),
    Declared(
        "`vmap` over the stack dimension of a lazy stack, or a later one",
        "error",
        r"vmap\(same, 1\)\(unlike\)",
    ),
    Declared(
        "`tree_map`, `torch.func.grad` and `autograd.grad` with an `UnbatchedTensor`",
        "batch size|names",
        r"tree_map|func\.grad",
        "unbatched",
    ),
    Declared(
        "`tree_map`, `torch.func.grad` and `autograd.grad` with an `UnbatchedTensor`",
        "tensor class",
        r"autograd\.grad",
        "unbatched",
    ),
    Declared(
        "`tree_map`, `torch.func.grad` and `autograd.grad` with an `UnbatchedTensor`",
        "tensor class",
        r"func\.grad",
        places="scale",
    ),
    Declared("A per-row entry in `tree_flatten`", "length|value", "tree_flatten", "strings"),
    Declared(
        "Pickling an `UnbatchedTensor` that requires grad", "requires grad", "pickle", "unbatched"
    ),
    Declared("A locked container in `vmap`", "lock", r"vmap.*\(locked\)"),
    Declared("`broadcast` on the source rank", "lock", r"\.broadcast\("),
    Declared("Where `state_dict()` records non-tensor values", "keys", "state_dict", "strings"),
    # Files.
    Declared(
        "Text and object columns of a structured array, DataFrame, CSV or JSON file",
        "non tensor .*",
        "from_(pandas|csv|json)",
    ),
    Declared(
        "Keys `shape`, `device`, `_type`, `cls`, `leaves`; tuples; key order; TypedTensorDict "
        "classes; a root tensorclass in a consolidated file",
        "container class",
        "from_consolidated",
    ),
    Declared(
        "`make_memmap_from_storage` with a storage that is not the key's file",
        "memory origin",
        "make_memmap_from_storage",
    ),
    Declared("An `UnbatchedTensor` in HDF5 and Zarr", "tensor class", "h5|zarr", places="scale"),
    Declared("Strings in HDF5", "non tensor value", "h5"),
    Declared("Batch size and names of an HDF5 file", "batch size|names", "from_h5"),
]

"""The combinations that are refused on purpose, and those that the model does not cover."""

from typing import NamedTuple

ANY = "*"
LAZY = "lazy lazy_tensorclass"
DENSE = "dense tensorclass typed row_view params"


class Cases(NamedTuple):
    """Each field is a list of names with spaces between them, or `ANY`."""

    operations: str
    kinds: str
    containers: str

    def cover(self, *case):
        return all(names == ANY or n in names.split() for names, n in zip(self, case, strict=True))


class Refusal(NamedTuple):
    cases: Cases
    error: type[Exception]
    message: str


_AS_ONE_TENSOR = "contiguous pad_sequence to_tensordict to_dict"

REFUSED = [
    Refusal(
        Cases("view unflatten unsqueeze expand", "ragged", DENSE),
        RuntimeError,
        "one batch dimension",
    ),
    Refusal(
        Cases("index_none", "ragged", "dense tensorclass typed params"),
        RuntimeError,
        "one batch dimension",
    ),
    Refusal(Cases("stack", "ragged", DENSE), RuntimeError, "key 'entry'"),
    Refusal(Cases("sum_rows max_rows", "ragged", DENSE), RuntimeError, "key 'entry'"),
    Refusal(Cases("pad pad_nothing", "ragged", DENSE), RuntimeError, "to_padded_tensor"),
    Refusal(Cases("pad_sequence", "ragged", DENSE), TypeError, "nested tensor"),
    # The function is the caller's, and torch pairs jagged tensors only if they share offsets.
    Refusal(
        Cases("apply_two", "ragged", "dense tensorclass typed params"),
        RuntimeError,
        "pointwise function",
    ),
    Refusal(Cases("with_rows", "unbatched", ANY), RuntimeError, "has no rows"),
    Refusal(Cases("sum_rows max_rows", "ragged", LAZY), RuntimeError, "cannot be lined up"),
    Refusal(Cases("sum_rows max_rows", "unlike_stack", ANY), RuntimeError, "cannot be lined up"),
    Refusal(Cases(_AS_ONE_TENSOR, "ragged", LAZY), RuntimeError, "Failed to stack"),
    Refusal(Cases(_AS_ONE_TENSOR, "unlike_stack", ANY), RuntimeError, "Failed to stack"),
    Refusal(
        Cases("flatten_keys unflatten_keys", "unlike_stack", DENSE), RuntimeError, "Failed to stack"
    ),
]

LEFT_OUT = [
    # Parameters lie in dense containers, so there is no such sample.
    Cases(ANY, "stack unlike_stack", "params"),
    # Each member has the value for itself, so it is reduced as "per_row" is.
    Cases("sum_rows max_rows", "single", LAZY),
]


def refusal_of(*case):
    return next((refusal for refusal in REFUSED if refusal.cases.cover(*case)), None)


def is_left_out(*case):
    return any(cases.cover(*case) for cases in LEFT_OUT)

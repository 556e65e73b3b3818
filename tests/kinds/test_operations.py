"""Every operation on every kind of entry in every container, against the plain model."""

import pytest
import torch

from tests.kinds.model import batch_of, comparable, read
from tests.kinds.operations import OPERATIONS
from tests.kinds.refusals import is_left_out, refusal_of
from tests.kinds.samples import BATCH, CONTAINERS, KINDS, Record, TypedRecord

# Each sample has an unbatched tensor of its own, of which a join keeps one.
pytestmark = pytest.mark.filterwarnings("ignore:The UnbatchedTensor entries")

CASES = [
    (operation, kind)
    for operation in OPERATIONS
    for kind in KINDS
    if len(OPERATIONS[operation].shape) <= KINDS[kind].max_ndim
]


def assert_holds(container, expected):
    found, wanted = comparable(read(container)), comparable(expected)
    if found != wanted:
        rows = [pair for pair in zip(found[1], wanted[1], strict=False) if pair[0] != pair[1]]
        raise AssertionError(f"Batch size {found[0]} for {wanted[0]}. Found, wanted: {rows[:1]}")


@torch.no_grad()  # Parameters can then be changed in place.
def check(operation_name, kind_name, container_name):
    operation, kind = OPERATIONS[operation_name], KINDS[kind_name]
    first = torch.arange(torch.Size(operation.shape).numel()).view(operation.shape)
    ids = [first + BATCH * number for number in range(operation.operands)]
    operands = [CONTAINERS[container_name](kind, rows) for rows in ids]
    refusal = refusal_of(operation_name, kind_name, container_name)
    if refusal is not None:
        with pytest.raises(refusal.error, match=refusal.message):
            operation.run(*operands)
        assert_holds(operands[0], batch_of(kind, first))
        return
    result, expected = operation.run(*operands), operation.model(kind, *ids)
    if operation.in_place:
        result = operands[0]
    else:
        assert_holds(operands[0], batch_of(kind, first))
    several = isinstance(expected, list)
    for part, model in zip(result, expected, strict=True) if several else [(result, expected)]:
        assert_holds(part, model)
        if operation.keeps_class and isinstance(operands[0], (Record, TypedRecord)):
            assert type(part) is type(operands[0]), f"The result is a {type(part).__name__}."


@pytest.mark.parametrize(("operation", "kind"), CASES)
def test_operation(operation, kind):
    for container in CONTAINERS:
        if is_left_out(operation, kind, container):
            continue
        try:
            check(operation, kind, container)
        except BaseException as error:  # pytest's own failures are no Exception.
            error.add_note(f"In the container {container!r}.")
            raise

"""The suite that every container passes. Subclass `Contract` and give it a `make` fixture."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch

from tensordict import TensorDict, is_tensor_collection
from tests.containers import check, features, ids, labels, sample

ROWS = ids(4, 3)
MASK = ROWS % 3 != 1
S = np.s_

INDICES = [
    *(0, -1, np.int64(2), torch.tensor(1), S[1:3], S[::2], S[-3:], S[2:2], S[:], S[...], ()),
    *(None, True, False, S[1, 2], S[:, -1], S[1:, :2], S[..., 0], S[None, 1], S[0, ..., None]),
    *(S[:, None, 1:], [2, 0], [-1], [], range(1, 3), np.array([3, 1]), torch.tensor([0, 3])),
    *(torch.tensor([[0, 1], [3, 2]]), torch.tensor([1, 0], dtype=torch.int32), S[:, [2, 0]]),
    *(S[[0, 2], [1, 0]], S[[3, 1], 1], S[1, [2, 0]], S[[1, 0], None, [0, 2]], S[..., None, [2]]),
    *((torch.tensor([[0], [3]]), torch.tensor([0, 2])), S[[3, 0], 1:], S[True, 1:3]),
    *(MASK, MASK[:, 0], [True, False, False, True], S[:, MASK[0]], MASK.numpy(), ROWS < 0),
]

# Each runs unchanged on a container and on the tensor that models it.
OPERATIONS = {
    "reshape": lambda t: t.reshape(2, -1),
    "reshape_flat": lambda t: t.reshape((12,)),
    "view": lambda t: t.view(2, 2, 3),
    "flatten": lambda t: t.flatten(),
    "unflatten": lambda t: t.unflatten(0, (2, -1)),
    "unsqueeze": lambda t: t.unsqueeze(1),
    "unsqueeze_last": lambda t: t.unsqueeze(-1),
    "squeeze": lambda t: t[:1].squeeze(),
    "squeeze_dim": lambda t: t[:, :1].squeeze(-1),
    "permute": lambda t: t.permute(1, 0),
    "transpose": lambda t: t.transpose(-1, 0),
    "swapaxes": lambda t: t.swapaxes(0, 1).swapdims(0, 1),
    "movedim": lambda t: t[None].movedim(0, -1).moveaxis((0, 1), (1, 0)),
    "expand": lambda t: t.expand(2, -1, 3),
    "expand_one": lambda t: t[:1].expand(2, 3),
    "broadcast_to": lambda t: t[:, :1].broadcast_to((4, 2)),
    "expand_as": lambda t: t.expand_as(torch.empty(2, 4, 3)),
    "narrow": lambda t: t.narrow(1, -2, 2),
    "flip": lambda t: t.flip((0, 1)),
    "fliplr": lambda t: t.fliplr().flipud(),
    "roll": lambda t: t.roll(1, 0),
    "roll_flat": lambda t: t.roll(2),
    "rot90": lambda t: t.rot90().rot90(2).rot90(3).rot90(4),
    "repeat": lambda t: t.repeat(2, 1),
    "tile": lambda t: t.tile((2,)),
    "repeat_interleave": lambda t: t.repeat_interleave(2, dim=1),
    "repeat_interleave_flat": lambda t: t.repeat_interleave(2),
    "gather": lambda t: t.gather(0, torch.tensor([[3, 3, 0], [1, 0, 0]])),
    "gather_last": lambda t: t.gather(-1, torch.tensor([[2], [0], [1], [1]])),
    "clone": lambda t: t.clone(),
    "contiguous": lambda t: t.transpose(0, 1).contiguous(),
    "detach": lambda t: t.detach(),
    "to_cpu": lambda t: t.to("cpu"),
    "stack": lambda t: torch.stack([t, t.flip((0,))]),
    "stack_last": lambda t: torch.stack([t, t], -1),
    "cat": lambda t: torch.cat([t, t[:1]]),
    "cat_last": lambda t: torch.cat([t[:, 1:], t], -1),
    "unbind": lambda t: t.unbind(1)[2],
    "split": lambda t: t.split(3)[1],
    "split_sizes": lambda t: t.split([1, 2], -1)[1],
    "chunk": lambda t: t.chunk(3)[-1],
    "tensor_split": lambda t: t.tensor_split(3)[0],
    "tensor_split_at": lambda t: t.tensor_split([1, 3])[1],
}


def random_index(rng, shape):
    items = []
    for size in shape[: rng.randint(1, len(shape))]:
        start = rng.randrange(size)
        choices = [start, start - size, slice(start, None, rng.randint(1, 2)), slice(None)]
        items.append(rng.choice([*choices, [rng.randrange(size) for _ in range(2)]]))
        if rng.random() < 0.15:
            items.append(None)
    return tuple(items)


def random_step(rng, shape):
    """An operation that suits this shape, as a function and a description."""
    ndim, count = len(shape), torch.Size(shape).numel()
    new = rng.randint(0, ndim)
    steps = {
        f"unsqueeze({new})": lambda t: t.unsqueeze(new),
        "reshape(-1)": lambda t: t.reshape(-1),
    }
    if count <= 24:
        steps[f"stack({new})"] = lambda t: torch.stack([t, t.clone()], new)
    if ndim:
        dim, order, index = (
            rng.randrange(ndim),
            rng.sample(range(ndim), ndim),
            random_index(rng, shape),
        )
        steps |= {
            f"[{index}]": lambda t: t[index],
            f"[{index}] ": lambda t: t[index],
            f"permute({order})": lambda t: t.permute(order),
            f"flip({dim})": lambda t: t.flip((dim,)),
            f"roll({dim})": lambda t: t.roll(1, dim),
            f"squeeze({dim})": lambda t: t.squeeze(dim),
            f"flatten({dim})": lambda t: t.flatten(dim),
            f"chunk({dim})": lambda t: t.chunk(2, dim)[-1],
        }
        if count <= 24:
            steps[f"cat({dim})"] = lambda t: torch.cat([t, t], dim)
    name = rng.choice(list(steps))
    return name, steps[name]


class Contract:
    """`make` takes a dense tensordict and returns the container under test with that content."""

    # False for a container whose keys are fixed, such as a memory-mapped one.
    takes_new_keys = True
    # False where a write to `container[1:]` is refused instead of reaching the container.
    views_write_through = True
    chains = 25

    @pytest.fixture
    def box(self, make):
        return make(sample(ROWS))

    def test_layout(self, box):
        check(box, ROWS)
        assert is_tensor_collection(box)
        assert (box.shape, box.ndim, box.numel(), len(box), box.size(-1)) == ((4, 3), 2, 12, 4, 3)
        assert box.get_item_shape("x") == (4, 3, 2)
        assert (box.depth, box.dtype, box.is_empty()) == (1, None, False)
        assert box.bytes() == 12 * (8 + 2 * 4 + 4)

    def test_keys(self, box):
        assert set(box.keys()) == {"id", "x", "label", "inner"}
        assert set(box.keys(True, True)) == {"id", "x", ("inner", "y")}
        assert ("inner", "y") in box.keys(True) and ("inner", "y") in box and "y" not in box
        assert torch.equal(dict(box.items(True, True))["inner", "y"], ROWS + 0.5)
        assert box.is_non_tensor("label") and not box.is_non_tensor("x")
        assert box.get_non_tensor("label") == labels(ROWS)

    def test_missing_key(self, box):
        assert box.get("nope") is None and box.get(("inner", "nope"), 1) == 1
        with pytest.raises(KeyError, match="Did you mean 'label'"):
            box.select("lable")

    def test_repr_names_every_key(self, box):
        assert all(key in repr(box) for key in ("id", "x", "label", "inner"))

    @pytest.mark.parametrize("index", INDICES, ids=str)
    def test_read(self, box, index):
        check(box[index], ROWS[index])

    @pytest.mark.parametrize("index", INDICES, ids=str)
    def test_write(self, box, index):
        expected = ROWS.clone()
        expected[index] = new = ids(*ROWS[index].shape, start=100)
        box[index] = sample(new)
        check(box, expected)

    @pytest.mark.parametrize("index", [S[1:3], S[[3, 0]], S[:]], ids=str)
    def test_write_broadcasts_a_row(self, box, index):
        expected = ROWS.clone()
        expected[index] = new = ids(3, start=100)
        box[index] = sample(new)
        check(box, expected)

    def test_write_a_number_or_a_dict(self, box):
        box[0] = 7
        box[1, 1:] = {"inner": {"y": torch.tensor([1.0, 2.0])}, "label": "new"}
        assert box.get("x")[0].eq(7).all() and box.get("id")[0].eq(7).all()
        assert box.get(("inner", "y"))[1].tolist() == [3.5, 1, 2]
        assert box.get_non_tensor("label")[:2] == [["r0", "r1", "r2"], ["r3", "new", "new"]]

    @pytest.mark.parametrize("index", [4, S[0, 3], S[0, 0, 0], [0, 9], MASK[:2], 1.5], ids=str)
    def test_bad_index_changes_nothing(self, box, index):
        with pytest.raises(IndexError):
            box[index].to_tensordict()
        with pytest.raises(IndexError):
            box[index] = 0
        check(box, ROWS)

    def test_iteration(self, box):
        for row, expected in zip(box, ROWS, strict=True):
            check(row, expected)

    @pytest.mark.parametrize("name", OPERATIONS)
    def test_operation(self, box, name):
        check(OPERATIONS[name](box), OPERATIONS[name](ROWS))
        check(box, ROWS)

    def test_chains_of_operations(self, box):
        for seed in range(self.chains):
            rng, result, model, names = random.Random(seed), box, ROWS, []
            for _ in range(5):
                name, step = random_step(rng, model.shape)
                names.append(name)
                try:
                    result, model = step(result), step(model)
                    check(result, model)
                except Exception as error:
                    error.add_note(f"seed {seed}: {names}")
                    raise

    @pytest.mark.parametrize("index", [1, S[1:3], S[:, 1]], ids=str)
    def test_write_through_a_view_is_stored_or_refused(self, box, index):
        expected = ROWS.clone()
        expected[index][0] = new = ids(*ROWS[index][0].shape, start=100)
        if self.views_write_through:
            box[index][0] = sample(new)
            check(box, expected)
        else:
            with pytest.raises(RuntimeError):
                box[index][0] = sample(new)
            check(box, ROWS)

    def test_copies_are_independent(self, box):
        for copied in (box.clone(), box.to_tensordict(), copy.deepcopy(box.clone())):
            copied[0] = sample(ids(3, start=100))
        check(box, ROWS)

    def test_in_place_writes(self, box):
        new = ROWS + 100
        box.update_(sample(new))
        check(box, new)
        box.update_at_(sample(ROWS[1:]), S[1:])
        box.set_at_("id", ROWS[0], 0).set_at_("x", features(ROWS[0]), 0)
        box.set_(("inner", "y"), ROWS + 0.5).set_("label", labels(ROWS))
        check(box, ROWS)
        assert torch.equal(box.get_at("x", S[1:, 0]), features(ROWS[1:, 0]))

    def test_list_of_rows_writes_through(self, box):
        box.get_non_tensor("label")[2][1] = "edited"
        assert box[2].get_non_tensor("label") == ["r6", "edited", "r8"]

    def test_apply(self, box):
        doubled = box.apply(lambda mine, theirs: mine + theirs, sample(ROWS))
        assert torch.equal(doubled.get("x"), 2 * features(ROWS))
        assert doubled.get_non_tensor("label") == labels(ROWS)
        box.apply_(lambda tensor: tensor * 0)
        assert not box.get(("inner", "y")).any()

    def test_cast(self, box):
        cast = box.to(torch.float64, cast_filter=lambda path, _: path != ("id",))
        assert (cast.get("id").dtype, cast.get("x").dtype) == (torch.int64, torch.float64)
        assert cast.get_non_tensor("label") == labels(ROWS)

    def test_comparison(self, box):
        other = sample(ROWS)
        assert (box == other).all()
        other[0, 0] = {"label": "changed"}
        assert (box != other).get("label").sum() == 1

    def test_select_and_exclude(self, box):
        assert set(box.select("x", ("inner", "y")).keys(True, True)) == {"x", ("inner", "y")}
        assert set(box.exclude("x", ("inner", "y"), "nope").keys(True, True)) == {"id"}
        assert torch.equal(box.to_tensordict().flatten_keys()["inner.y"], ROWS + 0.5)

    def test_to_dict(self, box):
        plain = box.to_dict()
        assert plain["label"] == labels(ROWS) and torch.equal(plain["inner"]["y"], ROWS + 0.5)

    def test_pickle(self, box):
        check(pickle.loads(pickle.dumps(box[1:].clone())), ROWS[1:])

    def test_adding_and_removing(self, box):
        if not self.takes_new_keys:
            with pytest.raises(RuntimeError):
                box.set("extra", ROWS)
            return
        box.set("extra", ROWS * 3)
        assert torch.equal(box.pop("extra"), ROWS * 3) and "extra" not in box
        box[1] = {"extra": torch.ones(3, 2)}
        assert torch.equal(box[1].get("extra"), torch.ones(3, 2))
        untouched = box[0].get("extra")  # A lazy stack adds it only to the members written to.
        assert untouched is None or not untouched.any()
        box.del_("extra").update(sample(ROWS + 100))
        check(box, ROWS + 100)

    @pytest.mark.parametrize(
        "write",
        [
            lambda box: box.set("x", torch.zeros(3)),
            lambda box: box.update({"id": ROWS + 1, "x": torch.zeros(3)}),
            lambda box: box.update({"label": "new", "inner": {"y": torch.zeros(3)}}),
            lambda box: box.update_({"id": ROWS + 1, "x": torch.zeros(4, 3, 5)}),
            lambda box: box.update_({"id": ROWS + 1, "nope": ROWS}),
            lambda box: box.update_at_({"id": ROWS[0] + 1, "x": torch.zeros(3, 5)}, 0),
            lambda box: box.__setitem__(0, {"label": "new", "id": ROWS[1], "x": "text"}),
            lambda box: box.__setitem__(S[:2], sample(ROWS[:3])),
            lambda box: box.__setitem__(
                0, TensorDict(id=ROWS[1], x=torch.ones(3, 5), batch_size=3)
            ),
            lambda box: setattr(box, "batch_size", [4, 2]),
        ],
    )
    def test_refused_write_changes_nothing(self, box, write):
        with pytest.raises((RuntimeError, KeyError, TypeError, ValueError)):
            write(box)
        check(box, ROWS)

    def test_lock(self, box):
        with box.lock_():
            for write in (lambda: box.set("x", features(ROWS)), lambda: box.del_(("inner", "y"))):
                with pytest.raises(RuntimeError, match="locked"):
                    write()
            box[0] = sample(ROWS[1])
        check(box[0], ROWS[1])

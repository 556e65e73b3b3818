"""Seeded random programs over several containers that share storage, against plain torch."""

import copy
import pickle
import random

import pytest
import torch

from tensordict import lazy_stack
from tests.containers import KINDS, check, ids, lazy, sample

MAKERS = {
    **KINDS,
    "lazy_of_lazy": lambda td: lazy_stack([lazy(row, -1) for row in td.unbind(1)], 1),
    "lazy_child": lambda td: td.set("inner", lazy(td["inner"], 1)),
    "named": lambda td: td.refine_names("a", "b", "c").to("cpu"),
}


def random_index(rng, shape):
    items, picked = [], rng.randrange(3)
    for size in shape[: rng.randint(1, 3)]:
        start = rng.randint(0, size)
        choices = [slice(None), slice(start, None), slice(None, start, 2), slice(None)]
        if size:
            choices.append(rng.randrange(-size, size))
        if size >= picked:
            choices.append(torch.tensor(rng.sample(range(size), picked), dtype=torch.int64))
        items.append(rng.choice(choices))
        if rng.random() < 0.1:
            items.append(None)
    if shape and rng.random() < 0.15:
        part = shape[: rng.randint(1, len(shape))]
        return torch.tensor([rng.random() < 0.5 for _ in range(part.numel())]).bool().view(part)
    return tuple(items)


def random_operation(rng, shape, kind):
    """A function that does the same to a container and to a tensor."""
    ndim, index = len(shape), random_index(rng, shape)
    new, order = rng.randint(0, ndim), rng.sample(range(ndim), ndim)
    choices = [
        lambda t: t[index],
        lambda t: t[index],
        lambda t: t.unsqueeze(new),
        lambda t: t.squeeze(),
        lambda t: t.clone(),
        # It copies a lazy child and shares the other tensors, which one model tensor cannot show.
        lambda t: t.contiguous() if kind != "lazy_child" else t,
        lambda t: t.reshape(shape.numel()),
        lambda t: t.reshape(shape[::-1]),
        lambda t: t.to("cpu"),
        lambda t: t.detach(),
        lambda t: copy.deepcopy(t).clone(),
        lambda t: pickle.loads(pickle.dumps(t)).clone(),
        lambda t: torch.stack([t, t], new),
    ]
    if ndim:
        dim, shift = order[0], rng.randint(-2, 2)
        choices += [
            lambda t: t.permute(order),
            lambda t: t.flip(dim),
            lambda t: t.roll(shift, dim),
            lambda t: t.split(2, dim)[-1],
            lambda t: t.unflatten(dim, (1, shape[dim])),
            lambda t: t.flatten(dim, -1),
            lambda t: t.repeat_interleave(2, dim),
            lambda t: torch.cat([t, t.flip(dim)], dim),
            lambda t: t.unbind(dim)[-1] if shape[dim] else t,
        ]
    return rng.choice(choices)


def random_write(rng, box, rows, start):
    index = random_index(rng, rows.shape)
    shape = rows[index].shape
    new = ids(*shape, start=start) if rng.random() < 0.7 else torch.full(shape, start)
    value = sample(new)
    if new.numel() and (new == start).all():
        value["label"] = f"r{start}"
    elif new.numel() and new.ndim and rng.random() < 0.3:
        value = lazy(value, rng.randrange(new.ndim))
    way = rng.randrange(3)
    if way == 0:
        box[index] = value
    elif way == 1:
        box.update_at_(value, index)
    else:
        for key, entry in value.items():
            box.set_at_(key, entry, index)
    return index, new


def run_program(kind, seed):
    rng, rows = random.Random(seed), ids(3, 2, 2)
    boxes = [MAKERS[kind](sample(rows))]
    for step in range(8):
        box = rng.choice(boxes)
        rows = box.get("id").clone()
        if rng.random() < 0.35:
            index, new = random_write(rng, box, rows, 100 * (step + 1))
            rows[index] = new
            check(box, rows)
            for other in boxes:  # In every view, the strings changed where the tensors did.
                check(other, other.get("id"))
        elif rows.numel() < 50 and rows.ndim < 5:
            operation = random_operation(rng, rows.shape, kind)
            boxes.append(operation(box))
            check(boxes[-1], operation(rows))


@pytest.mark.parametrize("kind", MAKERS)
def test_strings_stay_with_their_rows_in_every_view(kind):
    for seed in range(12):
        run_program(kind, seed)

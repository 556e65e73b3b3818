import math
import re

import pytest
import torch

import tensordict
from tensordict import PerRow, TensorClass, TensorDict, UnbatchedTensor, describe

JAGGED = torch.nested.nested_tensor([torch.ones(1), torch.zeros(3)], layout=torch.jagged)


def test_every_container_gives_the_same_table(data, stored):
    data["obs"][1, 2] = torch.tensor([math.nan, math.inf])
    lines = str(describe(stored(data))).splitlines()
    assert lines[0].split(",")[0].endswith("of batch size [6")
    assert set(lines) >= {
        "key        shape      dtype    min  max    mean        NaNs",
        "obs        [6, 4, 2]  float32    0   47   23.98  1 (+1 inf)",
        "next.id    [6, 4]     int64      0   46      23           0",
        "next.done  [6, 4]     bool       0    1  0.7917           0",
    }
    assert re.search(r"text +\[6, 4\] +str +'row 0 0', 'row . .', 'row . .'", "\n".join(lines))


@pytest.mark.parametrize(
    "tensor, low, high, mean",
    [
        (torch.full((70000,), 2.0, dtype=torch.float16), 2, 2, 2),
        (torch.tensor([3e38, 3e38]), pytest.approx(3e38), pytest.approx(3e38), 3e38),
        (torch.tensor([2**62, 2**62 + 1]), 2**62, 2**62 + 1, 2**62),
        (torch.tensor([1, 60000], dtype=torch.uint16), 1, 60000, 30000.5),
        (torch.tensor([1.0, 2.0]).to(torch.float8_e4m3fn), 1, 2, 1.5),
        (torch.tensor([3 + 4j]), 5, 5, 5),
        (torch.eye(2).to_sparse(), 0, 1, 0.5),
        (torch.ones(2, requires_grad=True), 1, 1, 1),
        (torch.tensor(7), 7, 7, 7),
        (UnbatchedTensor(torch.tensor([1.0, 3.0])), 1, 3, 2),
        (JAGGED, 0, 1, 0.25),
        (torch.tensor([math.nan]), None, None, None),
        (torch.zeros(0, 3), None, None, None),
        (torch.zeros(2, device="meta"), None, None, None),
    ],
    ids=lambda value: "",
)  # fmt: skip
def test_unusual_tensors(tensor, low, high, mean):
    description = describe(TensorDict(x=tensor))
    leaf = description.leaves[("x",)]
    assert (leaf.min, leaf.max, leaf.mean) == (low, high, pytest.approx(mean))
    assert ("<svg" in description._repr_html_()) == (mean is not None) and "x  " in str(description)


def test_unlike_members_and_python_numbers():
    class Scored(TensorClass, strict=True):
        score: PerRow[float]

    members = [TensorDict(x=torch.ones(2), only=torch.ones(1)), TensorDict(x=torch.zeros(3))]
    leaves = describe(tensordict.lazy_stack(members)).leaves
    assert (leaves["x",].shape, leaves["x",].mean, leaves["only",].max) == ((2, -1), 0.4, 1)
    leaf = describe(Scored([1.0, math.nan, 2.0], batch_size=[3])).leaves["score",]
    assert (leaf.dtype, leaf.mean, leaf.nans) == ("float", 1.5, 1)


def test_a_thousand_leaves_stay_short_and_the_bad_one_is_shown():
    td = TensorDict({(f"g{n // 10}", f"w{n}"): torch.ones(2) for n in range(1000)})
    td["g98", "w987"][1] = math.nan
    description = describe(td)
    text, html = str(description), description._repr_html_()
    assert len(text.splitlines()) == 43 and "g98.w987" in text and "960 more leaves, none" in text
    assert len(html) < 100_000 and "w987" in html
    assert len(str(describe(td, max_leaves=None)).splitlines()) == 1002


def test_the_histogram_sees_every_feature():
    leaf = describe(TensorDict(x=torch.tensor([0.0, 1.0]).expand(8192, 2))).leaves["x",]
    first, *middle, last = leaf.histogram(20)
    assert abs(first - last) <= 1 and first > 1000 and not any(middle)


def test_text_stays_text():
    hostile = '<img src=x onerror="alert(1)">'
    description = describe(TensorDict({hostile: {hostile: hostile + "\n" * 500}}))
    assert "<img" not in description._repr_html_() and len(str(description).splitlines()) == 3


def test_bad_arguments():
    assert "no leaves" in str(describe(TensorDict()))
    with pytest.raises(TypeError, match="takes a container, but got a dict"):
        describe({})
    with pytest.raises(ValueError, match="max_leaves"):
        describe(TensorDict(), max_leaves=0)

import copy
import io
import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from tensordict import DamagedDataError
from tensordict import MemoryMappedTensor as Mapped
from tests.files.data import ramp


@pytest.fixture
def file(tmp_path):
    return tmp_path / "t.memmap"


def on_disk(file, shape=(4, 3), **options):
    return Mapped.from_filename(file, torch.float32, shape, **options)


def test_import_path():
    from tensordict import memmap
    from tensordict.memmap import MemoryMappedTensor

    assert MemoryMappedTensor is Mapped and callable(memmap)


def test_writes_reach_the_file_unless_the_mode_is_r(file):
    tensor = Mapped.from_tensor(ramp(4, 3), filename=file)
    tensor[1:].add_(1)
    on_disk(file, mode="r").zero_()
    assert tensor.filename == str(file) and file.read_bytes() == tensor.numpy().tobytes()
    assert torch.equal(on_disk(file, index=1), ramp(4, 3)[1] + 1)


def test_views_keep_the_class(file):
    tensor = Mapped.from_tensor(ramp(4, 3), filename=file)
    views = [tensor[1], tensor[:, 1:], *tensor.unbind(1), *tensor.chunk(2), *tensor.split([1, 3])]
    assert all(view.filename == str(file) for view in views)
    others = [tensor[[0]], tensor[torch.tensor([0])], tensor + 1, copy.deepcopy(tensor)]
    assert all(type(other) is torch.Tensor for other in others)


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda **kw: Mapped.zeros(2, 3, **kw), torch.zeros(2, 3)),
        (lambda **kw: Mapped.empty(shape=(0, 3), **kw), torch.zeros(0, 3)),
        (lambda **kw: Mapped.ones((2,), dtype=torch.int8, **kw), torch.ones(2, dtype=torch.int8)),
        (lambda **kw: Mapped.full((2,), 3, **kw), torch.full((2,), 3.0)),
        (lambda **kw: Mapped.full(2, 1, fill_value=3, **kw), torch.full((2, 1), 3.0)),
        (lambda **kw: Mapped.ones_like(ramp(2), **kw), torch.ones(2)),
        (lambda **kw: Mapped.empty_like(ramp(2), **kw), torch.zeros(2)),
        (lambda **kw: Mapped.from_tensor(ramp(2), copy_data=False, **kw), torch.zeros(2)),
        (lambda **kw: Mapped.from_tensor(ramp(2), shape=(3, 2), **kw), ramp(2).expand(3, 2)),
        (lambda **kw: Mapped(ramp(2, 2), index=1, **kw), ramp(2, 2)[1]),
    ],
)
def test_constructors(file, make, expected, named):
    tensor = make(filename=file if named else None)
    assert (
        type(tensor) is Mapped and tensor.dtype is expected.dtype and torch.equal(tensor, expected)
    )
    assert file.exists() == named


def test_other_sources(file):
    Mapped.from_tensor(ramp(4), filename=file)
    storage = torch.UntypedStorage.from_file(str(file), True, 16)
    with open(file) as handler:
        tensors = [
            Mapped(file, dtype=torch.float32, shape=[4]),
            Mapped(None, handler=handler, dtype=torch.float32, shape=[4]),
            Mapped(storage, dtype=torch.float32),
        ]
    assert all(torch.equal(tensor, ramp(4)) and tensor.filename == str(file) for tensor in tensors)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_nested(file):
    tensor = Mapped.from_tensor(torch.nested.nested_tensor([ramp(1, 2), ramp(3, 2)]), filename=file)
    assert torch.equal(on_disk(file, torch.tensor([[1, 2], [3, 2]]))[1], ramp(3, 2))
    assert Mapped.ones_like(tensor)[0].tolist() == [[1, 1]]


def test_a_tensor_that_is_in_place_is_returned(file):
    named, unnamed = Mapped.ones(2, filename=file), Mapped.ones(2)
    assert Mapped.from_tensor(named, filename=file) is named
    assert Mapped.from_tensor(unnamed) is unnamed
    assert Mapped.from_tensor(named[1:], filename=file, existsok=True).tolist() == [1]
    assert Mapped.from_tensor(named, filename=file.with_name("b"), copy_existing=True).tolist() == [
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda file: Mapped.ones(2, filename=file), FileExistsError),
        (
            lambda file: Mapped.from_tensor(on_disk(file), filename=file.with_name("b")),
            RuntimeError,
        ),
        (lambda file: Mapped.from_tensor(torch.ones(1, requires_grad=True)), RuntimeError),
        (lambda file: Mapped.from_tensor(torch.eye(2).to_sparse()), NotImplementedError),
        (lambda file: Mapped.from_tensor([1]), TypeError),
        (lambda file: Mapped.zeros(2, device="meta"), ValueError),
        (lambda file: Mapped.zeros(2).filename, RuntimeError),
        (lambda file: Mapped.full(2, 3), TypeError),
        (lambda file: Mapped(file), TypeError),
        (lambda file: Mapped.from_storage(torch.UntypedStorage(4), shape=[2]), ValueError),
        (lambda file: on_disk(file, (5, 3)), DamagedDataError),
        (lambda file: on_disk(file, mode="w"), ValueError),
        (lambda file: on_disk(file.with_name("missing")), FileNotFoundError),
    ],
)
def test_bad_input_changes_nothing(file, call, error):
    Mapped.from_tensor(ramp(4, 3), filename=file)
    with pytest.raises(error):
        call(file)
    assert os.listdir(file.parent) == [file.name] and torch.equal(on_disk(file), ramp(4, 3))


def test_a_file_that_cannot_be_written_is_mapped_privately(file, monkeypatch):
    Mapped.from_tensor(ramp(4, 3), filename=file)
    real = os.open

    def read_only(path, flags, *args):
        if flags & os.O_RDWR:
            raise PermissionError(13, "Permission denied")
        return real(path, flags, *args)

    monkeypatch.setattr(os, "open", read_only)
    on_disk(file).zero_()
    assert torch.equal(on_disk(file), ramp(4, 3))
    with pytest.raises(PermissionError):
        on_disk(file, mode="r+")


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_a_pickle_refers_to_the_file_while_that_is_right(file, dumps):
    tensor = Mapped.from_tensor(ramp(100, 30), filename=file)
    reference = dumps(tensor[1:, ::2])
    pickle.loads(reference).zero_()
    assert len(reference) < 1000 and not tensor[1:, ::2].any() and tensor[0].any()
    edited = on_disk(file, mode="r")
    edited[0] = -1
    assert pickle.loads(dumps(edited))[0].eq(-1).all()
    Mapped.ones(100, 30, filename=file, existsok=True)
    assert torch.equal(pickle.loads(dumps(tensor)), tensor)
    with pytest.raises(RuntimeError, match="was replaced"):
        pickle.loads(reference)


def test_sending_a_plain_view_keeps_it_on_the_file(file):
    tensor = Mapped.zeros(4, 3, filename=file)
    pickle.loads(ForkingPickler.dumps(tensor.view(-1))).add_(1)
    tensor.add_(1)
    assert on_disk(file).eq(2).all()


def test_torch_save_stores_the_values(file):
    stream = io.BytesIO()
    torch.save(Mapped.from_tensor(ramp(4, 3), filename=file)[1:], stream)
    file.unlink()
    assert torch.equal(torch.load(io.BytesIO(stream.getvalue()), weights_only=True), ramp(4, 3)[1:])


def test_made_in_inference_mode_it_can_be_written_outside(file):
    with torch.inference_mode():
        tensor = Mapped.zeros(2, filename=file)
    assert tensor.add_(1).tolist() == [1, 1]


def test_empty_reopens_a_file_of_its_size(file):
    Mapped.ones(2, filename=file)
    assert Mapped.empty(2, filename=file, existsok=True).all()
    assert Mapped.from_tensor(ramp(2), filename=file, existsok=True, copy_data=False).all()
    assert not Mapped.empty(3, filename=file, existsok=True).any()

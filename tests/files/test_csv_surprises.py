"""What lies far below the header of a CSV file is found as surely as what lies near it."""

import csv
import io
import tarfile
import zipfile

import numpy as np
import pytest
import torch

import tensordict
from tensordict import TensorDict
from tensordict._io.tables import csv_files

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TOP = "id,name,score\n" + "".join(f"{n},row {n},{n}.5\n" for n in range(100))
END = "100,last,1.5\n"


@pytest.fixture
def read(tmp_path):
    def call(text, **options):
        (tmp_path / "a.csv").write_bytes(text.encode())
        return tensordict.from_csv(tmp_path / "a.csv", **options)

    return call


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1,a\n", "Line 102 .* 2 cell"),
        ("1,a,2,3\n", "Line 102 .* 4 cell"),
        ("1,a\n1,a,2,3\n", "Line 102 .* 2 cell"),
        ("id,name,score\n", "Line 102 .* repeats the header"),
        ('1,"Hi there,2\n2,fine,3\n3,said "no",4\n', "Line 102 .* quote"),
        ('1,"Hi" there,2\n', "Line 102 .* quote"),
        ('1,"never closed,2\n', "Line 102 .* quote"),
        ("1,a,$5\n", r"'score'.*'\$5' in row 101"),
    ],
)
def test_a_late_fault_names_its_place(read, line, cause):
    with pytest.raises(ValueError, match=cause):
        read(TOP + line + END)


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("007,a,1\n", "id", "007"),
        ('"007",a,1\n', "id", "007"),
        ("1,NA,1\n", "name", "NA"),
        ("1,,1\n", "name", None),
        ('1,"a,\n""b"" 01",1\n', "name", 'a,\n"b" 01'),
        ('1,5" nail,1\n', "name", '5" nail'),
        ('1,"a" ,1\n', "name", "a "),
        (f"{2**60 + 1},a,1\n,b,1\n", "id", 2**60 + 1),
        ("1,a,2,,\n", "score", 2),
    ],
)
def test_a_late_value_is_kept(read, line, key, value):
    assert read(TOP + line + END)[100][key] == value


def test_a_late_empty_row_warns(read):
    with pytest.warns(UserWarning, match="Line 102"):
        assert len(read(TOP + ",,\n" + END)) == 101


@pytest.mark.parametrize("rows", [1, 100])
def test_an_empty_cell_of_the_only_column_warns(read, rows):
    text = "reward\n" + "1\n" * rows + "\n3\n\n"
    with pytest.warns(UserWarning, match="skip_blank_lines"):
        read(text)
    assert read(text, skip_blank_lines=False)["reward"][rows].isnan()


def test_a_clean_file_is_parsed_once(read, monkeypatch):
    calls, parse = [], csv_files._Table._parse
    monkeypatch.setattr(csv_files._Table, "_parse", lambda *a: calls.append(1) or parse(*a))
    table = read(TOP + '1,"at 05:00, sharp",\n' + "2,b,3\n" * 10_000)
    assert table["name"][100] == "at 05:00, sharp" and table["name"][-1] == "b"
    assert len(calls) == 1 or csv_files.guesses_lossily()


def test_quotes_as_ordinary_characters(read):
    text = 'text\tlabel\n"Hi there\t1\nsaid "no"\t0\n'
    assert list(read(text, quoting=csv.QUOTE_NONE)["text"]) == ['"Hi there', 'said "no"']


def test_the_delimiter_is_one_that_the_header_has(read):
    table = read("name;price, net\n" + "Lee, Ann;1,5\nBo;2\n" * 20)
    assert table["price, net"][:2].tolist() == [1.5, 2]
    assert read("a;b\n" + "1,5;2,5\n" * 40)["b"][0] == 2.5


@pytest.mark.parametrize("number_format", ["%.18e", "%d"])
def test_a_file_without_a_header_warns(tmp_path, number_format):
    np.savetxt(tmp_path / "a.csv", [[5, 17], [4, 0]], number_format, delimiter=",")
    with pytest.warns(UserWarning, match="names="):
        tensordict.from_csv(tmp_path / "a.csv")
    assert tensordict.from_csv(tmp_path / "a.csv", names=["a", "b"])["a"].tolist() == [5, 4]


def test_years_are_a_header(read):
    assert list(read("land,2019,2020\nx,1,2\n").keys()) == ["land", "2019", "2020"]


def test_a_cell_of_many_digits(read):
    cell = "1" * 200_000 + "x"  # A pattern that is quadratic in it would not end.
    assert read(f"a,b\n{cell},2\ny,4\n")["a"][0] == cell


def test_own_text_with_a_carriage_return_comes_back():
    texts = ["a\rb", "c\r\nd", "e"] * 20
    TensorDict(s=texts, n=torch.arange(60), batch_size=[60]).to_csv(stream := io.BytesIO())
    table = tensordict.from_csv(io.BytesIO(stream.getvalue()))
    assert list(table["s"]) == texts and table["n"].tolist() == list(range(60))


def test_a_compressed_file_names_its_member(tmp_path):
    for suffix in ("zip", "tar.gz"):
        TensorDict(a=[1], batch_size=[1]).to_csv(tmp_path / f"x.csv.{suffix}")
    with zipfile.ZipFile(tmp_path / "x.csv.zip") as a, tarfile.open(tmp_path / "x.csv.tar.gz") as b:
        assert a.namelist() == b.getnames() == ["x.csv"]

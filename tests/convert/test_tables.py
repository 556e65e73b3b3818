import datetime
import gzip
import io
import json
import math

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import Tensor

import tensordict
from tensordict import NonTensorData, NonTensorStack, TensorClass, TensorDict, UnbatchedTensor
from tests.containers import KINDS, check, ids, sample

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
FORMATS = ["csv", "json", "parquet"]


class Row(TensorClass):
    a: Tensor
    s: str


def plain(td):
    """The columns as lists, with None for NaN so that they can be compared."""

    def tidy(value):
        if isinstance(value, dict):
            return {key: tidy(item) for key, item in value.items()}
        if isinstance(value, list):
            return [tidy(item) for item in value]
        return None if isinstance(value, float) and math.isnan(value) else value

    return tidy(td.to_dict(convert_tensors=True))


class TestPandas:
    def test_column_types(self):
        frame = pd.DataFrame(
            {
                "int": pd.array([1, 2], dtype="Int16"),
                "gaps": pd.array([1, None], dtype="Int64"),
                "huge": pd.array([2**60 + 1, None], dtype="Int64"),
                "flag": pd.array([True, None]),
                "text": ["x", None],
                "kind": pd.Categorical(["v", "u"]),
                "when": pd.to_datetime(["1970-01-01 00:00:01", "1970-01-01 00:00:02"]),
                "span": pd.to_timedelta([1, 2], unit="ms"),
                "list": [[1], [2]],
                7: [0.5, None],
            }
        )
        td = tensordict.from_pandas(frame)
        assert plain(td) == {
            "int": [1, 2],
            "gaps": [1, None],
            "huge": [2**60 + 1, None],
            "flag": [True, None],
            "text": ["x", None],
            "kind": [1, 0],
            "when": [10**9, 2 * 10**9],
            "span": [10**6, 2 * 10**6],
            "list": [[1], [2]],
            "7": [0.5, None],
        }
        assert td["int"].dtype is torch.int16 and td[0]["text"] == "x"
        assert td.to_pandas()["huge"][0] == 2**60 + 1

    def test_copies_in_both_directions(self):
        frame = pd.DataFrame({"a": [1.0]})
        td = tensordict.from_any({"table": frame})["table"]
        back = td.to_pandas()
        td["a"].add_(1)
        assert frame["a"][0] == back["a"][0] == 1

    def test_options(self):
        frame = pd.DataFrame({"n.a": [1, 2], "n.b": [True, False], "s": ["x", "y"]})
        td = tensordict.from_pandas(
            frame, separator=".", dtype=torch.half, device="cpu", batch_size=[]
        )
        assert td["n", "b"].dtype is torch.half and td.batch_size == () and td.device.type == "cpu"
        assert td.to_pandas(separator="/").columns.tolist() == ["n/a", "n/b", "s"]
        levels = pd.DataFrame([[1, 2]], columns=pd.MultiIndex.from_tuples([("a", "b"), ("c", "")]))
        assert plain(tensordict.from_pandas(levels)) == {"a": {"b": [1]}, "c": [2]}

    def test_refuses_to_lose_data(self):
        with pytest.raises(ValueError, match="Two columns are called 'a'"):
            tensordict.from_pandas(pd.DataFrame([[1, 2]], columns=["a", "a"]))
        with pytest.raises(ValueError, match="'a' has missing values"):
            tensordict.from_pandas(pd.DataFrame({"a": [1, None]}), dtype=torch.int64)
        with pytest.raises(TypeError, match="DataFrame"):
            tensordict.from_pandas({"a": [1]})
        with pytest.raises(ValueError, match="Two columns would"):
            TensorDict({"a.b": [1], ("a", "b"): [2]}, [1]).to_pandas(separator=".")

    @pytest.mark.parametrize(
        ("entries", "batch_size", "message"),
        [
            ({"a": torch.ones(2, 2)}, [2, 2], "one batch dimension"),
            ({"a": 1}, [], "one batch dimension"),
            ({"a": torch.ones(2, 1)}, [2], "key 'a'"),
            ({"a": UnbatchedTensor(torch.ones(2))}, [2], "key 'a'"),
            ({"a": torch.ones(2), "s": ["x"]}, [], "key 's'"),
            ({"n": {"a": torch.ones(2)}}, [2], "separator"),
        ],
    )
    def test_what_is_no_table(self, entries, batch_size, message):
        with pytest.raises(ValueError, match=message):
            TensorDict(entries, batch_size).to_pandas()

    def test_tensors_that_numpy_cannot_view(self):
        td = TensorDict(a=torch.ones(2, requires_grad=True), b=torch.ones(2).bfloat16(), s="x")
        assert td.to_pandas().to_dict("list") == {"a": [1, 1], "b": [1, 1], "s": ["x", "x"]}


@pytest.mark.parametrize("name", FORMATS)
class TestFiles:
    @pytest.mark.parametrize("kind", KINDS)
    def test_round_trip(self, name, kind, tmp_path):
        td = KINDS[kind](sample(ids(3))).exclude("x")
        getattr(td, f"to_{name}")(tmp_path / "é table", separator=".")
        assert plain(getattr(tensordict, f"from_{name}")(tmp_path / "é table", separator=".")) == {
            "id": [0, 1, 2],
            "label": ["r0", "r1", "r2"],
            "inner": {"y": [0.5, 1.5, 2.5]},
        }

    def test_awkward_values_come_back_exactly(self, name, tmp_path):
        floats = [0.1 + 0.2, 1e-300, math.inf, math.nan]
        td = TensorDict(f=torch.tensor(floats, dtype=torch.float64), batch_size=[4])
        td["s"] = ["NA", 'a,"b";\nc', " é" * 70_000, None]
        td["code"] = ["007", "12", "9", None]
        td["huge"] = NonTensorStack(2**60 + 1, 1, 2, None)
        getattr(td, f"to_{name}")(str(tmp_path / "t"))
        assert plain(getattr(tensordict, f"from_{name}")(str(tmp_path / "t"))) == plain(td)

    def test_typed_class_and_stream(self, name):
        stream = io.BytesIO()
        getattr(Row(a=torch.arange(2), s="x", batch_size=[2]), f"to_{name}")(stream)
        stream.seek(0)
        rows = getattr(Row, f"from_{name}")(stream, dtype=torch.float32)
        assert type(rows) is Row and rows.a.dtype is torch.float32 and rows[1].s == "x"

    def test_failed_write_keeps_the_old_file(self, name, tmp_path):
        class Unwritable:
            def __str__(self):
                raise TypeError("no text")

        path = tmp_path / "t"
        path.write_text("old")
        with pytest.raises((TypeError, ValueError)):
            getattr(TensorDict(a=NonTensorData(Unwritable()), batch_size=[1]), f"to_{name}")(path)
        assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]

    def test_missing_file(self, name, tmp_path):
        with pytest.raises(FileNotFoundError):
            getattr(tensordict, f"from_{name}")(tmp_path / "none")


CLEAN = "id,name,score\n1,José,0.5\n2,Ann Lee,1234.25\n"
EXPECTED = {"id": [1, 2], "name": ["José", "Ann Lee"], "score": [0.5, 1234.25]}


def read_csv(data, **options):
    raw = data.encode() if isinstance(data, str) else data
    return plain(tensordict.from_csv(io.BytesIO(raw), **options))


class TestCsv:
    @pytest.mark.parametrize(
        "data",
        [
            CLEAN.replace("\n", "\r\n"),
            CLEAN.replace("\n", "\r"),
            CLEAN.encode("utf-8-sig"),
            CLEAN.replace(",", "\t").encode("utf-16"),
            CLEAN.encode("utf-32"),
            CLEAN.encode("utf-16-le"),
            CLEAN.replace(",", ";"),
            CLEAN.replace(",", ";").replace(".", ","),
            CLEAN.replace(",", "|"),
            "sep=;\n" + CLEAN.replace(",", ";"),
            CLEAN.replace(",", ", "),
            CLEAN.replace(",", " , "),
            CLEAN.replace("\n", ",\n"),
            CLEAN.replace("25\n", "25,,\n"),
            "".join(f",{line}\n" for line in CLEAN.splitlines()),
            f"\n,,\n{CLEAN} \n,,\n,,\n",
        ],
    )
    def test_as_people_save_it(self, data):
        assert read_csv(data) == EXPECTED

    @pytest.mark.parametrize(
        ("data", "cause", "remedy"),
        [
            (CLEAN.encode("cp1252"), "line 2 .* not utf-8", {"encoding": "cp1252"}),
            (CLEAN.replace("Ann", "\0"), "NUL", None),
            ("Report\n\n" + CLEAN, "line 1 is a title", {"skiprows": 2}),
            ("Report;;\n" + CLEAN.replace(",", ";"), "line 1 is a title", {"skiprows": 1}),
            ("# note\n" + CLEAN, "a comment", {"comment": "#"}),
            (CLEAN + "Exported today\n", "Line 4 .* 1 cell", {"skipfooter": 1}),
            (CLEAN + "Total,,1234.75\n", "'Total' in row 3", {"skipfooter": 1}),
            (
                CLEAN.replace("1234", '"1,234').replace("25", '25"'),
                "'1,234.25'",
                {"thousands": ","},
            ),
            (CLEAN.replace("0.5", "$0.5"), r"'\$0.5' in row 1", None),
            (CLEAN.replace("0.5", "#DIV/0!"), "'score'", None),
            (CLEAN.replace("Ann Lee", "Lee, Ann"), "Line 3 .* 4 cell", None),
            (CLEAN.replace("name", ""), "name each column", None),
            (CLEAN + CLEAN, "Line 4 .* repeats the header", None),
            (CLEAN.replace("name", "id"), "2 columns 'id'", None),
            ("a;b\n1;1.234\n", "'1.234' could have", None),
            ("a;b\n1;1,234\n", "decimal=','", None),
            (" \n", "is empty", None),
        ],
    )
    def test_what_is_unclear_names_its_cause(self, data, cause, remedy):
        with pytest.raises(ValueError, match=cause):
            read_csv(data)
        if remedy is not None:
            assert read_csv(data, **remedy) == EXPECTED

    @pytest.mark.parametrize(
        ("data", "cause", "remedy", "expected"),
        [
            ("a,b\n1,2\n,\n3,4\n", "Line 3", {"skip_blank_lines": False}, [1, None, 3]),
            ("0.5,x\n1.5,y\n", "looks like data", {"names": ["a", "b"]}, [0.5, 1.5]),
            ("a\n1\n2\nabout 3\n", "'about 3'", {"converters": {"a": str}}, ["1", "2", "about 3"]),
            ("a,b\nx,1\nTotal,1\n", "'Total'", {"skipfooter": 1}, ["x"]),
        ],
    )
    def test_what_is_suspect_warns(self, data, cause, remedy, expected):
        with pytest.warns(UserWarning, match=cause):
            read_csv(data)
        assert read_csv(data, **remedy)["a"] == expected

    def test_floats_are_exact(self):
        numbers = (
            torch.rand(500, generator=torch.Generator().manual_seed(0)).double() ** 9
        ).tolist()
        assert read_csv("\n".join(["a", *map(repr, numbers)])) == {"a": numbers}

    def test_text_that_resembles_numbers(self):
        data = f"date,version,none,big\n01.02.2024,1.20.3,-,{10**30}\n03.04.2024,2.0.1,-,1\n"
        table = read_csv(data)
        assert table["date"] == ["01.02.2024", "03.04.2024"] and table["none"] == ["-", "-"]
        assert int(table["big"][0]) == 10**30

    def test_options_of_pandas(self):
        assert read_csv("a::b\n1::2\n", delimiter="::", engine="python") == {"a": [1], "b": [2]}
        assert read_csv("a,b\n1,2\n", usecols=["b"]) == {"b": [2]}
        assert read_csv("a,b\n1\n", header=0) == {"a": [1], "b": [None]}
        assert read_csv("a\nx\n?\n", na_values=["?"]) == {"a": ["x", None]}
        assert read_csv("a\n1970-01-02\n", parse_dates=["a"]) == {"a": [86400 * 10**9]}
        assert read_csv(",a\n0,5\n", index_col=0) == {"a": [5]}
        assert plain(tensordict.from_csv(io.StringIO("\ufeff" + CLEAN))) == EXPECTED

    def test_compression_and_appending(self, tmp_path):
        td = TensorDict(a=[1, 2], batch_size=[2])
        td.to_csv(tmp_path / "t.csv.gz")
        assert gzip.decompress((tmp_path / "t.csv.gz").read_bytes()).split() == [b"a", b"1", b"2"]
        td.to_csv(tmp_path / "t.csv.gz", mode="a", header=False)
        assert plain(tensordict.from_csv(tmp_path / "t.csv.gz")) == {"a": [1, 2, 1, 2]}

    def test_formulas(self):
        texts = ["=1+1", "+x", "-x", "@x", "\tx", " =x", "a=b", None]
        td = TensorDict({"=name": texts, "n": [-1] * 8, "m": NonTensorData(-2)}, [8])
        stream = io.StringIO()
        td.to_csv(stream, escape_formulas=True)
        assert read_csv(stream.getvalue()) == {
            "'=name": [f"'{text}" for text in texts[:6]] + texts[6:],
            "n": [-1] * 8,
            "m": [-2] * 8,
        }
        td.to_csv(stream := io.StringIO())
        assert read_csv(stream.getvalue())["=name"] == texts


def read_json(text, **options):
    return plain(tensordict.from_json(io.StringIO(text), **options))


class TestJson:
    def test_layouts(self):
        frame = pd.DataFrame(EXPECTED)
        assert read_json(frame.to_json()) == read_json(json.dumps(EXPECTED)) == EXPECTED
        lines = frame.to_json(orient="records", lines=True)
        assert read_json(lines.replace("\n", "\r\n\r\n"), lines=True) == EXPECTED
        assert read_json(frame.to_json(orient="split"), orient="split") == EXPECTED
        texts = {"date": ["2020-01-01"], "id": ["007"]}
        assert read_json(pd.DataFrame(texts).to_json(), orient="columns") == texts

    def test_values_keep_their_types(self):
        text = '[{"date": "2020-01-01", "f": 1.0, "n": {"x": [1]}}, {"f": 2.0, "late": true}]'
        assert tensordict.from_json(io.StringIO(text))["f"].dtype is torch.float64
        assert read_json(text) == {
            "date": ["2020-01-01", None],
            "f": [1, 2],
            "n": [{"x": [1]}, None],
            "late": [None, True],
        }
        with pytest.warns(UserWarning, match="'n/a' in record 2"):
            assert read_json('[{"a": 1}, {"a": "n/a"}]') == {"a": [1, "n/a"]}

    @pytest.mark.parametrize(
        ("text", "lines", "cause"),
        [
            ('{"a": 1}\n{"a": 2}', False, "lines=True"),
            ('[{"a": 1}]', True, "lines=False"),
            ('{"a": 1}\n\n{"a": 2,}', True, "line 3"),
            ('[{"a": 1, "a": 2}]', False, "'a' twice"),
            ('{"a": 1}', False, "from_dict"),
            ("[{}, 3]", False, "Record 2"),
            ('{"a": [1], "b": []}', False, "differ in length"),
            ("[" * 200_000, False, "too deeply"),
        ],
        ids=range(8),
    )
    def test_bad_files(self, text, lines, cause):
        with pytest.raises(ValueError, match=cause):
            read_json(text, lines=lines)

    def test_writing(self, tmp_path):
        td = TensorDict(day=NonTensorData(datetime.date(2020, 1, 2)), batch_size=[1])
        td["t"] = NonTensorData(torch.ones(1))
        td.to_json(tmp_path / "t.jsonl.gz", lines=True)
        assert plain(tensordict.from_json(tmp_path / "t.jsonl.gz", lines=True)) == {
            "day": ["2020-01-02"],
            "t": [[1]],
        }
        TensorDict(a=[1], batch_size=[1]).to_json(tmp_path / "t.json", orient="values")
        assert (tmp_path / "t.json").read_text() == "[[1]]"


def test_parquet_of_other_programs(tmp_path):
    columns = {
        "gaps": [1, None],
        "when": pa.array([1, 2], pa.timestamp("s")),
        "kind": pa.array(["u", "v"]).dictionary_encode(),
        "tokens": [[1], [2, 3]],
        "holes": [[1, None], None],
        "nested": [{"x": 1}, {"x": 2}],
    }
    pq.write_table(pa.table(columns), tmp_path / "t", row_group_size=1)
    assert plain(tensordict.from_parquet(tmp_path / "t")) == {
        **columns,
        "when": [10**9, 2 * 10**9],
        "kind": ["u", "v"],
        "nested": {"x": [1, 2]},
    }
    some = tensordict.from_parquet(tmp_path / "t", columns=("nested",), dtype=torch.half)
    assert list(some.keys()) == ["nested"] and some["nested", "x"].dtype is torch.half


class TestArrow:
    @pytest.mark.parametrize("kind", KINDS)
    def test_round_trip(self, kind):
        table = tensordict.to_arrow(KINDS[kind](sample(ids(4))))
        check(tensordict.from_arrow(table), ids(4))
        check(tensordict.from_arrow(table.slice(1, 2)), ids(2, start=1))
        check(tensordict.from_arrow(pa.concat_tables([table[:1], table[1:]])), ids(4))
        assert tensordict.from_arrow(table[:0])["x"].shape == (0, 2)

    def test_jagged_and_empty_entries(self):
        rows = [torch.ones(1, 2), torch.zeros(0, 2), torch.zeros(2, 2)]
        jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
        td = TensorDict(j=jagged, flag=[True, False, True], none={}, s="x", batch_size=[3])
        back = tensordict.from_arrow(tensordict.to_arrow(td)[1:])
        assert plain(back) == {
            "j": [[], [[0, 0]] * 2],
            "flag": [False, True],
            "none": {},
            "s": ["x"] * 2,
        }

    def test_permuted_tensor_column(self):
        stored = torch.arange(24).view(1, 2, 3, 4)
        kind = pa.fixed_shape_tensor(pa.int64(), [2, 3, 4], permutation=[2, 0, 1])
        column = pa.ExtensionArray.from_storage(kind, pa.array([range(24)], kind.storage_type))
        assert torch.equal(tensordict.from_arrow({"a": column})["a"], stored.permute(0, 3, 1, 2))

    def test_views_and_copies(self):
        td = TensorDict(a=torch.zeros(2, 2), batch_size=[2])
        table = tensordict.to_arrow(td)
        assert tensordict.from_arrow(table)["a"].data_ptr() == td["a"].data_ptr()
        assert tensordict.from_arrow(table, copy=True)["a"].data_ptr() != td["a"].data_ptr()
        frozen = pa.py_buffer(bytes(16))
        table = {"a": pa.Array.from_buffers(pa.int64(), 2, [None, frozen])}
        assert tensordict.from_arrow(table)["a"].data_ptr() != frozen.address
        assert tensordict.from_arrow(table, copy=False)["a"].data_ptr() == frozen.address

    NULLS = {
        "int": pa.array([1, None]),
        "flag": pa.array([True, None]),
        "text": pa.array(["a", None]),
        "list": pa.array([[1], None]),
        "fixed": pa.array([[1.0], None], pa.list_(pa.float32(), 1)),
        "struct": pa.array([{"x": 1.0}, None]),
    }

    def test_nulls(self):
        td = tensordict.from_arrow(pa.table(self.NULLS), nulls="mask", mask_key=("m", "k"))
        masks = plain(td.pop("m")["k"].flatten_keys())
        assert len(masks) == 6 and all(mask == [True, False] for mask in masks.values())
        assert (
            plain(td)
            == plain(tensordict.from_arrow(self.NULLS, nulls="fill"))
            == {
                "int": [1, 0],
                "flag": [True, False],
                "text": ["a", None],
                "list": [[1], []],
                "fixed": [[1], [None]],
                "struct": {"x": [1, None]},
            }
        )

    @pytest.mark.parametrize(
        "column",
        [
            *NULLS.values(),
            pa.array([[1, None]]),
            pa.array([[{"x": None}]]),
            pa.array([[("k", None)]], pa.map_(pa.string(), pa.int8())),
            pa.DictionaryArray.from_arrays([0], [None, "a"]),
        ],
    )
    def test_nulls_raise_by_default(self, column):
        with pytest.raises(ValueError, match=r"'a'.*null"):
            tensordict.from_arrow(pa.record_batch({"a": column}))

    def test_bad_arguments(self):
        for options in ({"nulls": "drop"}, {"mask_key": "m"}, {"nulls": "mask", "mask_key": "int"}):
            with pytest.raises(ValueError, match=r"nulls|mask_key"):
                tensordict.from_arrow(self.NULLS, **options)
        with pytest.raises(ValueError, match="one batch dimension"):
            tensordict.to_arrow(sample(ids(2, 2)))
        for value in (torch.ones(1) * 1j, UnbatchedTensor(torch.ones(1)), NonTensorData(object())):
            with pytest.raises(TypeError, match="'a'"):
                tensordict.to_arrow(TensorDict(a=value, batch_size=[1]))
        jagged = torch.nested.nested_tensor(
            [torch.ones(1, 2), torch.ones(3, 2)], layout=torch.jagged
        )
        with pytest.raises(ValueError, match="ragged in dimension 1"):
            tensordict.to_arrow(TensorDict(a=jagged.transpose(1, 2), batch_size=[2]))

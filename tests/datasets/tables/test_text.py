"""CSV and JSON Lines as spreadsheets and Windows save them, and as flowrt writes them."""

import csv
import io
import json
import random
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowrt.errors import InvalidArgument
from tests.datasets.tables.support import scored, spec, written

CSV = "id,a,b\n007,1.5,2\né,3,4\n"
JSONL = '{"id": "007", "a": 1.5, "b": 2}\n{"id": "é", "a": 3, "b": 4}\n'
CLEAN = {"id": ["007", "é"], "y": [[1.5, 2], [3, 4]]}
PAIRS, TEXT = spec("f4", 2), spec(object)


def cells(content):
    return list(csv.reader(io.StringIO(content.decode(), newline="")))


@pytest.mark.parametrize(("name", "text"), [("t.CSV", CSV), ("t.jsonl", JSONL)])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n", "\n \n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_line_ends_and_encodings(name, text, line_end, encoding):
    Path(name).write_bytes(text.replace("\n", line_end).encode(encoding))
    if not encoding.startswith("utf-8"):
        with pytest.raises(InvalidArgument, match="--encoding"):
            scored(name, PAIRS, keep=["id"])
    assert scored(name, PAIRS, keep=["id"], encoding=encoding.removesuffix("-sig")) == CLEAN


@pytest.mark.parametrize(
    "text",
    [
        CSV.rstrip(),
        CSV.replace("\n", ",,\n"),
        CSV.replace(",", ", "),
        ",id,a,b\n0,007,1.5,2\n1,é,3,4\n",
        '"id","a","b"\n"007","1.5","2"\n"é","3","4"',
    ],
)
def test_other_spellings_of_a_csv(text):
    Path("t.csv").write_bytes(text.encode())
    assert scored("t.csv", PAIRS, keep=["id"]) == CLEAN


@pytest.mark.parametrize(
    ("text", "x", "cause"),
    [
        ("a;b\n1;2\n", PAIRS, "another --separator"),
        ("id;text\n1;hello\n", TEXT, "another --separator"),
        ("1.5,2\n3,4\n", PAIRS, "first line must name the columns"),
        ("Sales report\na,b\n1,2\n", PAIRS, "line 2.*2 fields, and the header has 1"),
        ('a,b\n"1,5",2\n', PAIRS, r"row 0 \(line 2\), column 'a': '1,5' .* decimal point"),
        ("a,b\n1,2\n\n,\n", PAIRS, r"row 1 \(line 4\): all its fields are empty"),
        ('x\nok\n"open\nnext\n', TEXT, "line 3: a quote is not closed"),
        ('x\nok\n"open', TEXT, "line 3: a quote is not closed"),
        ('x\n"open\n"next"\n', TEXT, "line 2: a quote is not closed"),
        ("id, x\n1, hello\n", TEXT, "a space after the separator"),
        ("x,x\n1,2\n", TEXT, "two columns named 'x'"),
        ("", TEXT, "no columns: it is empty"),
    ],
)
def test_a_doubtful_csv_is_refused_with_the_cause(text, x, cause):
    Path("t.csv").write_text(text)
    with pytest.raises(InvalidArgument, match=cause):
        scored("t.csv", x)


def test_the_first_line_of_plain_text_is_not_lost_as_a_header():
    Path("t.txt").write_text("first sentence\nsecond sentence\n")
    with pytest.raises(InvalidArgument, match="first line must name the columns"):
        scored("t.txt", TEXT)


def test_a_separator_is_an_option():
    Path("t.csv").write_bytes(CSV.replace(",", ";").encode())
    assert scored("t.csv", PAIRS, keep=["id"], separator=";") == CLEAN
    with pytest.raises(InvalidArgument, match="--separator must be one"):
        scored("t.csv", PAIRS, separator=";;")


def test_a_row_has_a_limit(monkeypatch):
    monkeypatch.setattr("flowrt.datasets.tables.text.MOST_RECORD_BYTES", 100)
    Path("t.csv").write_text('x\n"' + "a\n" * 200)
    with pytest.raises(InvalidArgument, match="line 2: the row is longer than the limit"):
        scored("t.csv", TEXT)


@pytest.mark.parametrize("seed", range(10))
def test_kept_text_goes_from_csv_to_csv_unchanged(seed):
    draw = random.Random(seed)
    pieces = ['"', ",", "\n", "\r\n", " ", "007", "=1+1", "NA", "é", "\ufeff", "1.50"]
    ids = ["".join(draw.choices(pieces, k=draw.randrange(6))) for _ in range(60)]
    with Path("t.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "x"), *zip(ids, range(60), strict=True)])
    rows = cells(written("csv", "t.csv", spec("i8"), keep=["id"]))
    assert rows == [["id", "y"], *([id_, str(n)] for n, id_ in enumerate(ids))]


def test_kept_json_stays_as_it_came():
    rows = [
        {
            "id": 2**70 if n == 9 else n,
            "day": "2024-01-02",
            "any": [7, "007", None, {"a": n}][n % 4],
        }
        | {"late": [1, 2] if n > 8 else None}
        for n in range(12)
    ]
    Path("t.jsonl").write_text("".join(json.dumps(row | {"x": 0.1}) + "\n" for row in rows))
    lines = written("jsonl", "t.jsonl", spec("f4"), keep=list(rows[0])).splitlines()
    assert [*map(json.loads, lines)] == [row | {"y": 0.1} for row in rows]


@pytest.mark.parametrize("ids", [[2**53 + 1, 0.5], [[0.5], [-(2**53) - 1]]])
def test_a_long_integer_is_not_rounded_for_a_float_elsewhere_in_its_column(ids):
    for number, id_ in enumerate(ids):
        Path(f"{number}.jsonl").write_text(json.dumps({"id": id_, "x": 1}))
    lines = written("jsonl", "*.jsonl", spec("f4"), keep=["id"]).splitlines()
    assert [json.loads(line)["id"] for line in lines] == ids


def test_a_null_in_a_list_of_whole_numbers_is_nan_for_a_float_input():
    Path("t.jsonl").write_text('{"x": [1, 2]}\n{"x": [3, null]}')
    np.testing.assert_array_equal(scored("t.jsonl", PAIRS)["y"], [[1, 2], [3, np.nan]])


def test_a_workbook_is_told_which_formats_are_read():
    Path("t.xlsx").write_bytes(b"PK\3\4" * 10)
    with pytest.raises(InvalidArgument, match=r"must end in \.parquet, \.csv"):
        scored("t.xlsx", PAIRS)


@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", "id,x\na,22\nb,\n"), ("t.jsonl", '{"x": 22}\n{"x": null}')]
)
def test_a_missing_float_is_nan(name, text):
    Path(name).write_text(text)
    np.testing.assert_array_equal(scored(name, spec("f4"))["y"], [22, np.nan])


def test_kept_categories_may_differ_between_files():
    ids = [str(number) for number in range(300)]
    for part in range(3):
        column = pa.array(ids[100 * part :][:100]).cast(pa.dictionary(pa.int8(), pa.string()))
        pq.write_table(pa.table({"id": column, "x": [1.0] * 100}), f"{part}.parquet")
    content = written("parquet", "*.parquet", spec("f4"), keep=["id"], rows=300, batch=300)
    assert pq.read_table(io.BytesIO(content))["id"].to_pylist() == ids


def test_kept_parquet_types():
    kept = {
        "price": [Decimal("1.50")],
        "day": [date(2024, 1, 2)],
        "tags": [["a"]],
        "raw": [b"\xff"],
    }
    pq.write_table(pa.table(kept | {"x": [np.nan]}), "t.parquet")
    job = {"location": "t.parquet", "x": spec("f4"), "keep": list(kept)}
    assert pq.read_table(io.BytesIO(written("parquet", **job))).drop("y").to_pydict() == kept
    assert cells(written("csv", **job))[1] == ["1.50", "2024-01-02", '["a"]', "/w==", "nan"]
    assert written("jsonl", **job) == (
        b'{"price": 1.50, "day": "2024-01-02", "tags": ["a"], "raw": "/w==", "y": null}\n'
    )


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        *((text, f"'{text}") for text in ["=A1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\uff1dA1"]),
        ("\tx", "'\tx"),
        ("a;=A1", "a;'=A1"),
        ("a\n@b", "a\n'@b"),
        *((text, text) for text in ["-1", "+2.5", "a=b", "hi, @you", "cold, -5 degrees", "plain"]),
    ],
)
def test_a_models_text_cannot_become_a_formula(text, safe):
    pq.write_table(pa.table({"=id": [text], "x": [text]}), "t.parquet")
    content = written("csv", "t.parquet", TEXT, lambda f: {"=y": f["x"]}, keep=["=id"])
    assert cells(content) == [["=id", "'=y"], [text, safe]]


def test_class_probabilities_carry_their_labels():
    def classify(feeds):
        return {"y": [{"cat": a, "dog": b} for a, b in feeds["x"]]}

    Path("t.csv").write_text("a,b\n0.1,0.9\nbad,0\n")
    job = {"location": "t.csv", "x": PAIRS, "function": classify, "on_error": "skip"}
    assert [row[:2] for row in cells(written("csv", **job))] == [
        ["y_cat", "y_dog"],
        ["0.1", "0.9"],
        ["", ""],
    ]
    lines = [*map(json.loads, written("jsonl", **job).splitlines())]
    assert [line["y"] for line in lines] == [{"cat": 0.1, "dog": 0.9}, None]
    table = pq.read_table(io.BytesIO(written("parquet", **job)))
    assert table["y"].to_pylist() == [np.float32([0.1, 0.9]).tolist(), None]
    assert json.loads(table.schema.metadata[b"labels"]) == {"y": ["cat", "dog"]}
    assert json.loads(table.field("y").metadata[b"labels"]) == ["cat", "dog"]


def test_a_csv_has_a_column_for_each_value():
    Path("t.csv").write_text('x\n"[[1, 2], [3, 4]]"\n')
    content = written("csv", "t.csv", spec("i8", 2, 2))
    assert cells(content) == [["y_0_0", "y_0_1", "y_1_0", "y_1_1"], ["1", "2", "3", "4"]]


@pytest.mark.parametrize(
    "ids", [[0.5, True, None], [False, 0.5], [[0.5], None, [1.5, True]], [1, True]]
)
def test_a_kept_boolean_among_numbers_stays_one(ids):
    Path("t.jsonl").write_text("".join(json.dumps({"id": id_, "x": 1}) + "\n" for id_ in ids))
    for source in ("t.jsonl", pd.DataFrame({"id": ids, "x": 1})):
        lines = written("jsonl", source, spec("f4"), keep=["id"]).splitlines()
        assert repr([json.loads(line)["id"] for line in lines]) == repr(ids)


@pytest.mark.parametrize("dtype", ["i8", "u8", "?", "f4"])
@pytest.mark.parametrize("text", ["0x1", " 0X1"])
def test_hexadecimal_is_a_bad_value(text, dtype):
    Path("t.csv").write_text(f"x\n1\n{text}\n0\n")
    found = scored("t.csv", spec(dtype), on_error="skip")
    assert found["y"] == [1, None, 0]
    assert "is not a number" in found["error"][1]

"""A bad row ends the job with its file, row and column, or is skipped without harm to others."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowrt.errors import ClusterUnavailable, InvalidArgument, NodeFailure
from tests.datasets.tables.support import results, scored, spec, table

PAIRS = spec("i8", 2)


def total(feeds):
    if (feeds["x"] == 99).any():
        raise NodeFailure("index 99 is out of range")
    return {"y": feeds["x"].sum(1)}


def write(name, bad, places):
    rows = [bad if n in places else None for n in range(20)]
    if name == "t.parquet":
        lists = [bad if n in places else [n, 1] for n in range(20)]
        pq.write_table(pa.table({"id": range(20), "x": lists}), name, row_group_size=6)
    elif name == "t.csv":
        lines = [b"%d,%s\n" % (n, row or b"%d,1" % n) for n, row in enumerate(rows)]
        Path(name).write_bytes(b"id,a,b\n" + b"".join(lines))
    else:
        lines = [row or json.dumps({"x": [n, 1]}) for n, row in enumerate(rows)]
        Path(name).write_text("\n".join(lines))


CASES = [
    ("t.parquet", None, ", column 'x': a value is missing"),
    ("t.parquet", [1, None], ", column 'x': a value is missing"),
    ("t.parquet", [1, 2, 3], ", column 'x': its values have shape [3], and the model takes [2]"),
    ("t.parquet", [0.5, 1], ", column 'x': int64 cannot hold 0.5"),
    ("t.parquet", [99, 1], ", column 'x': index 99 is out of range"),
    ("t.csv", b"1,oops", ", column 'b': 'oops' is not a number"),
    ("t.csv", b",1", ", column 'a': a value is missing"),
    ("t.csv", b"1", ": it has 2 fields, and the header has 3"),
    ("t.csv", b"1,2,\xff", ": it has 4 fields, and the header has 3"),
    ("t.csv", b"\xff,1", ": the text is not UTF-8"),
    ("t.csv", b"99,1", ", columns 'a', 'b': index 99"),
    ("t.jsonl", '{"x": [1, ', ": the line is not one JSON object"),
    ("t.jsonl", '{"x": [1, 1]}{"x": [1, 1]}', ": the line is not one JSON object"),
    ("t.jsonl", "[1, 2]", ": the line is not one JSON object"),
    pytest.param("t.jsonl", '{"x": %s}' % ("[" * 5000), ": the line is not one", id="deep"),
    ("t.jsonl", '{"x": [1, "a"]}', ", column 'x': '[1, \"a\"]' is not"),
    ("t.jsonl", '{"x": "oops"}', ", column 'x': 'oops' is not a number"),
    pytest.param("t.jsonl", '{"x": %s}' % ("[" * 400 + "]" * 400), ", column 'x': ", id="nested"),
    pytest.param("t.jsonl", '{"x": %s}' % ("[" * 900 + "]" * 900), ": the line is", id="too deep"),
    ("t.jsonl", "{}", ", column 'x': a value is missing"),
]


def place(name, row):
    line = {"t.csv": f" (line {row + 2})", "t.jsonl": f" (line {row + 1})"}.get(name, "")
    return f"{name!r}, row {row}{line}"


@pytest.mark.parametrize(("name", "bad", "reason"), CASES)
def test_an_error_names_the_file_the_row_and_the_column(name, bad, reason):
    write(name, bad, {13, 14})
    with pytest.raises(NodeFailure if "99" in reason else InvalidArgument) as caught:
        scored(name, PAIRS, total, keep=[] if name == "t.jsonl" else ["id"])
    assert str(caught.value).startswith(place(name, 13) + reason)


@pytest.mark.parametrize(("name", "bad", "reason"), CASES)
def test_skipping_leaves_the_other_rows_alone(name, bad, reason):
    places, keep = {0, 1, 2, 3, 9, 19}, [] if name == "t.jsonl" else ["id"]
    write(name, bad, places)
    found = scored(name, PAIRS, total, keep=keep, on_error="skip")
    assert found["y"] == [None if n in places else n + 1 for n in range(20)]
    assert {n for n, error in enumerate(found["error"]) if error is not None} == places
    assert all(found["error"][n].startswith(place(name, n) + reason) for n in places)
    assert [int(id_) for id_ in found.get("id", range(20))] == list(range(20))


def test_where_the_model_fixes_no_length_the_odd_row_is_bad():
    pq.write_table(pa.table({"x": [[1], [1, 2], [3, 4], [5, 6], [7]]}), "t.parquet")
    found = scored("t.parquet", spec("i8", None), on_error="skip")
    assert found["y"] == [None, [1, 2], [3, 4], [5, 6], None]
    assert "pad them" in found["error"][0]


def test_arrays_mark_bad_rows_without_nulls():
    np.save("x.npy", [[1, 2], [99, 0]])
    (result,) = results("x.npy", spec("f4", 2), total, on_error="skip")
    assert result.counts == {"bad_rows": 1}
    np.testing.assert_array_equal(result.arrays()["y"], [3, np.nan])
    assert result.arrays()["error"].tolist() == ["", "'x.npy', row 1: index 99 is out of range"]


def test_all_rows_may_be_bad():
    write("t.parquet", [99, 1], range(20))
    assert table("t.parquet", PAIRS, total, on_error="skip")["y"].null_count == 20


@pytest.mark.parametrize(
    "error", [ClusterUnavailable("it is lost"), RuntimeError("the device is gone")]
)
def test_a_failure_that_no_row_causes_is_not_skipped(error):
    write("t.parquet", None, ())
    calls = []

    def breaks_down(feeds):
        calls.append(feeds)
        if len(calls) > 2:
            raise error
        return total(feeds)

    with pytest.raises(type(error), match=str(error)):
        scored("t.parquet", PAIRS, breaks_down, on_error="skip")


def test_results_cannot_have_two_columns_of_one_name():
    Path("t.csv").write_text("error,x\n1,2\n")
    with pytest.raises(InvalidArgument, match="would be named 'error'"):
        scored("t.csv", spec("f4"), keep=["error"], on_error="skip")

"""Jobs over a function that is more than a model: it takes Python values, and finds bad rows."""

import json
from pathlib import Path

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from flowrt.datasets.computation import Computation, LocalExecutor, Outputs, PythonValues
from flowrt.datasets.mapping import map_dataset
from flowrt.errors import InvalidArgument
from tests.datasets.scoring import Crash, crash_after, read

pytestmark = pytest.mark.usefixtures("flowrt_command")
CHAT = [{"role": "user", "content": "hi"}]


def show(columns):
    good = [value for value in columns["text"] if value is not None]
    errors = {i: "it is null" for i, value in enumerate(columns["text"]) if value is None}
    return Outputs({"y": [*map(repr, good)]}, errors, {"long": sum(len(v) > 2 for v in good)})


def mapped(source, output=None, function=show, **options):
    text = PythonValues(aliases=("messages",), suffixes=(".jpg",))
    computation = Computation({"text": text}, ["y"], dict, rows_are_separate=True, batch_size=100)
    return map_dataset(computation, LocalExecutor(function), source, output, **options)


@pytest.mark.parametrize(
    "values", [["007", ""], [b"\xff\0", b""], [CHAT, CHAT * 2], [{"bytes": b"\xff"}] * 2]
)
def test_values_arrive_as_they_are(values):
    frame = pd.DataFrame({"other": 0, "messages": [*values, None]})
    frame.to_parquet("t.parquet")
    for source in ("t.parquet", frame):
        found = mapped(source, on_error="skip")
        assert found.y.tolist() == [*map(repr, values), pd.NA]
        assert found.error[2].endswith("row 2, column 'messages': it is null")


def test_text_files_arrays_and_dask_give_python_values():
    Path("t.jsonl").write_text("\n".join(json.dumps({"text": v}) for v in ("007", CHAT)))
    assert mapped("t.jsonl").y.tolist() == ["'007'", repr(CHAT)]
    Path("t.csv").write_text("id,text\n1,007\n2,NA\n")
    np.save("t.npy", ["007", "NA"])
    lazy = mapped(dd.from_pandas(pd.DataFrame({"text": ["007", "NA"]}), 2))
    for found in (mapped("t.csv"), mapped("t.npy"), lazy.compute(scheduler="sync")):
        assert found.y.tolist() == ["'007'", "'NA'"]


def test_the_functions_own_bad_row_is_named():
    with pytest.raises(InvalidArgument, match="row 1, column 'text': it is null"):
        mapped(pa.table({"text": ["a", None, None]}))


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_folder_of_files_has_a_row_for_each(request, monkeypatch, store):
    folder = request.getfixturevalue("s3") + "/photos" if store == "s3" else "photos"
    names = {"k=a/10.jpg": b"b", "k=a/9.JPG": b"a", "k=b/big.jpg": b"cc", "labels.csv": b"a,b"}
    for name, content in names.items():
        with fsspec.open(f"{folder}/{name}", "wb") as file:
            file.write(content)
    monkeypatch.setattr("flowrt.datasets.tables.files.MOST_FILE_BYTES", 1)
    mapped(folder, "out", keep=["k"], on_error="skip", parts=True)
    found = read("out").reset_index()
    assert found.path.tolist() == ["k=a/9.JPG", "k=a/10.jpg", "k=b/big.jpg"]
    assert (found.k.tolist(), found.y[:2].tolist()) == (["a", "a", "b"], ["b'a'", "b'b'"])
    assert "larger than the limit" in found.error[2]
    assert mapped(f"{folder}/k=a/10.jpg").to_numpy().tolist() == [["10.jpg", "b'b'"]]


@pytest.mark.parametrize("location", ["", "/*.JPG"])
@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_photos_name_may_begin_with_an_underscore(request, store, location):
    folder = request.getfixturevalue("s3") + "/photos" if store == "s3" else "photos"
    for name in ("IMG_1.JPG", "_DSC2.JPG", "._IMG_1.JPG", "_thumbnails/3.JPG"):
        with fsspec.open(f"{folder}/{name}", "wb") as file:
            file.write(b"a")
    assert mapped(folder + location).path.tolist() == ["IMG_1.JPG", "_DSC2.JPG"]


@pytest.mark.parametrize(("name", "parts"), [("o.csv", 0), ("o", 0), ("o", 1), ("o.zarr", 1)])
def test_counts_are_summed_across_a_crash(name, parts):
    pq.write_table(pa.table({"text": ["long", "a", None] * 100}), "t.parquet")
    job = {"on_error": "skip", "parts": bool(parts)}
    with pytest.raises(Crash):
        mapped("t.parquet", name, on_progress=crash_after(100), **job)
    summary = mapped("t.parquet", name, **job)
    assert 0 < summary.resumed_rows < 300
    assert (summary.bad_rows, summary.counts) == (100, {"long": 100})

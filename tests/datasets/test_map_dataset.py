"""`session.map_dataset`, and the options that it shares with `flowrt map`."""

import heapq
import json
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from flowrt.datasets import sizing
from flowrt.datasets.computation import Computation
from flowrt.datasets.tables.dataset import open_dataset
from flowrt.errors import InvalidArgument
from flowrt_kernels.specs import Spec
from tests.datasets.scoring import (
    DOUBLE,
    Crash,
    assert_scored,
    crash_after,
    read,
    session,
    table,
    write_table,
)
from tests.support import parse

SECOND_A_BATCH = Computation({}, [], dict, lambda _: 1.0)
LABELLED = 'g (float[N,2] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_strings=["a","b"]>(x) }'


@pytest.fixture(autouse=True)
def folder(flowrt_command, monkeypatch, tmp_path):
    monkeypatch.setattr("platformdirs.user_cache_dir", lambda *_, **__: tmp_path / "cache")
    write_table("t.parquet", 100)


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("name", ["o.parquet", "o.csv", "o.jsonl", "o.zarr"])
def test_kept_columns_reach_each_destination_across_a_crash(request, name, remote):
    output = f"{request.getfixturevalue('s3')}/{name}" if remote else name
    with pytest.raises(Crash):
        session().map_dataset("t.parquet", output, keep=["id"], on_progress=crash_after(64))
    summary = session().map_dataset("t.parquet", output, keep=["id"])
    assert (summary.rows, summary.resumed_rows, summary.written) == (100, 64, [output])
    assert_scored(read(output), 100)
    with pytest.raises(InvalidArgument, match="pass --overwrite"):
        session().map_dataset("t.parquet", output, keep=["id"])
    session().map_dataset(table(5, 7), output, keep=["id"], overwrite=True)
    assert_scored(read(output), 5, 7)


def test_an_object_that_was_replaced_is_another_input(s3):
    write_table(f"{s3}/t.parquet", 100)
    with pytest.raises(Crash):
        session().map_dataset(f"{s3}/t.parquet", "o.npy", on_progress=crash_after(32))
    write_table(f"{s3}/t.parquet", 100, start=1)
    with pytest.raises(InvalidArgument, match="another input"):
        session().map_dataset(f"{s3}/t.parquet", "o.npy")
    write_table(f"{s3}/t.parquet", 100)
    assert session().map_dataset(f"{s3}/t.parquet", "o.npy").resumed_rows == 32


def test_a_kept_column_can_be_renamed():
    frame = pd.DataFrame({"y": ["007"], "a=b": ["c"], "b": [1.5]})
    frame.to_csv("t.csv", index=False)
    np.savez("t.npz", **{name: frame[name].tolist() for name in frame})
    with pytest.raises(InvalidArgument, match="--keep source_y=y"):
        session().map_dataset(frame, keep=["y", "a=b"])
    with pytest.raises(InvalidArgument, match="two kept columns would be named 'y'"):
        session().map_dataset(frame, keep=["y", "y=a=b"])
    with pytest.raises(TypeError, match="got Series"):
        session().map_dataset(frame.b)
    for source in (frame, "t.csv", "t.npz"):
        found = session().map_dataset(source, keep=["truth=y", "a=b"])
        assert found.to_dict("list") == {"truth": ["007"], "a=b": ["c"], "y": [3]}


def test_frames_come_back_as_they_came():
    frame = table(100).to_pandas().set_axis(range(100, 0, -1))
    scored = session().map_dataset(frame, keep=["id"])
    assert_scored(scored, 100)
    assert scored.index.equals(frame.index)
    scored = session().map_dataset(table(100), keep=["id"])
    assert isinstance(scored, pa.Table)
    assert_scored(scored.to_pandas(), 100)
    lazy = dd.from_pandas(table(100).to_pandas(), 3)
    assert_scored(session().map_dataset(lazy, keep=["id"]).compute(scheduler="sync"), 100)
    assert_scored(session().map_dataset("t.parquet", keep="id"), 100)
    with pytest.raises(InvalidArgument, match="to_parquet"):
        session().map_dataset(lazy, "o.parquet")


@pytest.mark.parametrize("output", [["o.csv"], ["o.zarr"], ["o.csv", "--part-rows", "2"]])
def test_bad_rows_are_counted_at_the_end(flowrt_command, output):
    onnx.save(parse(DOUBLE), "m.onnx")
    Path("t.csv").write_text("id;x\né;1\nb;one\nc;3\nd;?\n", encoding="cp1252")
    job = ["map", "m.onnx", "-i", "t.csv", "--keep", "id", "--separator", ";", "-o", *output]
    job += ["--encoding", "cp1252"]
    assert "'t.csv', row 1 (line 3), column 'x'" in flowrt_command(*job).err
    assert "Skipped 2 bad rows" in flowrt_command(*job, "--on-error", "skip").out
    done = flowrt_command(*job, "--on-error", "skip", "--overwrite", "--json")
    assert json.loads(done.out)["bad_rows"] == 2
    if output == ["o.csv"]:
        frame = pd.read_csv("o.csv", sep=";")
        assert frame.dropna(subset="y")[["id", "y"]].to_numpy().tolist() == [["é", 2], ["c", 6]]


@pytest.mark.parametrize(
    ("change", "settings", "what"),
    [
        ({"keep": ["id"]}, {}, "choice of kept columns"),
        ({"on_error": "skip"}, {}, "choice for bad rows"),
        ({"separator": ";"}, {}, "separator"),
        ({"encoding": "cp1252"}, {}, "encoding"),
        ({}, {"backend_options": {"wse": {"wafer_dtype": "float16"}}}, "choice of backend_options"),
        ({}, {"text": DOUBLE.replace("Add", "Mul")}, "model"),
    ],
)
def test_all_that_decides_the_results_identifies_the_job(change, settings, what):
    with pytest.raises(Crash):
        session().map_dataset("t.parquet", "o.csv", on_progress=crash_after(32))
    with pytest.raises(InvalidArgument, match=f"had another {what}\\."):
        session(**settings).map_dataset("t.parquet", "o.csv", **change)


def test_a_frame_is_identified_by_its_values():
    with pytest.raises(Crash):
        session().map_dataset(table(100), "o.npy", on_progress=crash_after(32))
    with pytest.raises(InvalidArgument, match="another input"):
        session().map_dataset(table(100, 1), "o.npy")
    assert session().map_dataset(table(200).slice(0, 100), "o.npy").resumed_rows == 32


def test_labels_stand_beside_arrays():
    np.save("x.npy", np.float32([[1, 2]]))
    assert session(LABELLED).map_dataset("x.npy", "y.npy").written == ["y.npy", "y.labels.json"]
    assert json.loads(Path("y.labels.json").read_text()) == ["a", "b"]
    for output, parts in [("a.zarr", False), ("b.zarr", True)]:
        session(LABELLED).map_dataset("x.npy", output, parts=parts)
        assert zarr.open(output)["y"].attrs["labels"] == ["a", "b"]
    session(LABELLED).map_dataset("x.npy", "y.csv")
    assert pd.read_csv("y.csv").to_dict("list") == {"y_a": [1], "y_b": [2]}


def test_a_folder_named_csv_still_gets_arrays_and_a_glob_may_lie_beside_its_results():
    Path("old.csv").mkdir()
    assert session().map_dataset("t*.parquet", "old.csv").written == ["old.csv/y.npy"]


@pytest.mark.parametrize(
    ("text", "expected"), [(DOUBLE, 128), (DOUBLE.replace("Add(x, x)", "Softmax(x)"), 32)]
)
def test_batches_grow_only_if_that_cannot_change_the_results(text, expected):
    np.save("x.npy", np.ones(20_000, np.float32))
    seen = []
    session(text).map_dataset("x.npy", "y.npy", on_progress=lambda done, _: seen.append(done))
    assert seen[1] == expected


@pytest.mark.parametrize(("batches", "slots"), [(64, 2), (400, 16), (330, 16), (30_000, 1000)])
def test_parts_of_one_large_row_group_keep_all_workers_busy_to_the_end(batches, slots):
    pq.write_table(pa.table({"x": np.zeros(32 * batches)}), "t.parquet")
    data = open_dataset({"": "t.parquet"}, {"x": Spec()})
    sizes = sizing.PartSizes.of(SECOND_A_BATCH, data.rows, sizing.RowSize(1, 4), 32, slots)
    free_at = [0] * slots
    for rows in np.diff(sizes.edges(data, 32, rows_are_separate=False)):
        assert rows % 32 == 0
        heapq.heapreplace(free_at, free_at[0] + rows // 32)
    assert max(free_at) <= batches / slots + 2


def test_a_long_job_has_several_batches_in_a_task():
    sizes = sizing.PartSizes.of(SECOND_A_BATCH, 32 * 10**6, sizing.RowSize(1, 4), 32, 1000)
    assert sizes.rows == 16 * 32

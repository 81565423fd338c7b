"""A folder of parts, on a disk and in an object store, with the tasks in this process."""

import json
import os
from pathlib import Path

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pytest
import zarr
from numpy.testing import assert_array_equal

from flowrt.datasets.parts.folder import Claim, PartsFolder
from flowrt.datasets.tables.storage import locate
from flowrt.errors import Fail, InvalidArgument
from tests.datasets.scoring import (
    Crash,
    assert_scored,
    crash_after,
    files,
    read,
    session,
    write_table,
)


@pytest.fixture(autouse=True)
def source(flowrt_command):
    write_table("t.parquet", 300)


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return request.getfixturevalue("s3") if request.param == "s3" else str(tmp_path)


def score(output, source="t.parquet", **options):
    options = {"keep": ["id"], "part_rows": 100} | options
    return session().map_dataset(source, output, **options)


def crash(output, rows=100, **options):
    with pytest.raises(Crash):
        score(output, on_progress=crash_after(rows), **options)


@pytest.mark.parametrize("name", ["out", "out.csv", "out.jsonl", "out.zarr"])
def test_parts_resume_and_the_marker_comes_last(store, name):
    output, marker = f"{store}/{name}", "zarr.json" if "zarr" in name else "_SUCCESS"
    crash(output, 90)
    assert marker not in files(output)
    assert score(output, part_rows=7).resumed_rows == (96 if "zarr" in name else 100)
    assert marker in files(output)
    assert not [name for name in files(output) if name.startswith("_flowrt")]
    assert_scored(read(output), 300)
    with pytest.raises(InvalidArgument, match="exists; pass --overwrite"):
        score(output)
    write_table("t.parquet", 40, start=5)
    score(output, overwrite=True)
    assert_scored(read(output), 40, start=5)


def test_the_usual_readers_read_the_folder_in_order():
    score("out", part_rows=25)
    assert json.loads(Path("out/_SUCCESS").read_text())["parts"] == 12
    assert_scored(pd.read_parquet("out"), 300)
    assert_scored(pa.dataset.dataset("out").to_table().to_pandas(), 300)
    assert_scored(dd.read_parquet("out").compute(scheduler="sync"), 300)


@pytest.mark.parametrize("kind", ["parquet", "csv", "zarr"])
def test_no_rows(kind):
    write_table("t.parquet", 0)
    score(f"out.{kind}", parts=kind)
    assert_scored(read(f"out.{kind}"), 0)


def test_zarr_has_its_rows_where_the_model_does():
    x = np.arange(300, dtype=np.float32).reshape(3, 50, 2)
    np.save("x.npy", x)
    text = "g (float[T,N,2] x) => (y) <int64 time = {0}> { y = CumSum(x, time) }"
    session(text).map_dataset("x.npy", "out.zarr", part_rows=16)
    assert_array_equal(zarr.open("out.zarr")["y"][:], x.cumsum(0))


def test_a_deleted_part_is_computed_again_and_bad_rows_are_counted_once():
    Path("t.csv").write_text("id,x\n" + "a,1\nb,bad\n" * 150)
    crash("out", 150, source="t.csv", on_error="skip")
    min(Path("out").glob("part-*")).unlink()
    summary = score("out", "t.csv", on_error="skip")
    assert 0 < summary.resumed_rows < 200
    assert summary.bad_rows == pd.read_parquet("out")["y"].isna().sum() == 150


def test_another_job_is_refused_unless_it_overwrites(store):
    crash(f"{store}/out")
    write_table("t.parquet", 300, start=1)
    with pytest.raises(InvalidArgument, match="had another input"):
        score(f"{store}/out")
    assert score(f"{store}/out", overwrite=True).resumed_rows == 0
    assert_scored(read(f"{store}/out"), 300, start=1)


@pytest.mark.parametrize("name", ["out", "out.zarr"])
@pytest.mark.parametrize("frozen", ["before its check", "after its check"])
def test_a_late_task_of_an_older_job_changes_nothing(store, monkeypatch, name, frozen):
    output, check = f"{store}/{name}", Claim.check
    folder = PartsFolder(locate(output), "zarr" if "zarr" in name else "parquet", overwrite=False)
    with folder.claimed({"model": "old"}, {}):
        old = folder.claim

    def slow_check(claim):
        if claim is not old or score_done:
            return check(claim)
        if frozen == "after its check":
            check(claim)
        score_done.append(score(output, overwrite=True))
        return check(claim) if frozen == "before its check" else None

    score_done = []
    monkeypatch.setattr(Claim, "check", slow_check)
    with pytest.raises(Fail, match="another job has taken over"):
        old.write("y/c.0" if "zarr" in name else f"part-00000-{old.job}.parquet", b"old")
    assert_scored(read(output), 300)


def test_a_job_stops_when_another_takes_its_folder_in_an_object_store(s3):
    write_table("other.parquet", 10, start=500)

    def take_over(done, _):
        if done == 100:
            score(f"{s3}/out", "other.parquet", overwrite=True)

    with pytest.raises(Fail, match="another job has taken over"):
        score(f"{s3}/out", on_progress=take_over)
    assert_scored(read(f"{s3}/out"), 10, start=500)
    assert len(files(f"{s3}/out")) == 2


def test_a_lock_keeps_two_jobs_apart_on_a_disk():
    with pytest.raises(Fail, match="another job is writing"):
        score("out", on_progress=lambda *_: score("out", overwrite=True))


def test_an_input_that_changes_during_the_job_gives_no_results():
    with pytest.raises(Fail, match="changed while the job read it"):
        score("out", on_progress=lambda done, _: done == 300 and write_table("t.parquet", 300, 1))
    assert not files("out")


def test_parts_of_different_shapes_are_refused():
    text = """g (float[N] x) => (y) <int64[1] one = {1}> {
        n = Shape(x)  shape = Concat<axis=0>(n, n)  column = Unsqueeze(x, one)
        y = Expand(column, shape)
    }"""
    write_table("t.parquet", 12)
    with pytest.raises(InvalidArgument, match="differ in type or shape"):
        session(text).map_dataset("t.parquet", "out", batch_size=8, part_rows=6)
    assert "_SUCCESS" not in files("out")


@pytest.mark.parametrize(
    ("output", "options", "cause"),
    [
        ("mine", {}, "other files than parts, such as 'notes.txt'"),
        ("mine", {"parts": "zarr"}, "other files than parts"),
        ("mine/notes.txt", {}, "it is a file"),
        (".", {}, "over the input"),
        ("no/where", {}, "does not exist"),
        ("out", {"parts": "xml"}, "must be one of"),
        ("out.csv", {"parts": "jsonl"}, "cannot have the name"),
    ],
)
def test_mistakes_are_named_and_delete_nothing(output, options, cause):
    fsspec.filesystem("file", auto_mkdir=True).pipe_file("mine/notes.txt", b"mine")
    with pytest.raises(InvalidArgument, match=cause):
        score(output, overwrite=True, **options)
    assert files(os.curdir) == ["mine/notes.txt", "t.parquet"]


@pytest.mark.parametrize(("state", "cause"), [('{"version": 2}', "newer"), ("{", "damaged")])
def test_state_that_cannot_be_read_is_left_alone(state, cause):
    crash("out")
    Path("out/_flowrt/job").write_text(state)
    with pytest.raises(Fail, match=cause):
        score("out")
    assert score("out", overwrite=True).resumed_rows == 0
    assert_scored(read("out"), 300)


@pytest.mark.parametrize("is_finished", [False, True])
def test_forgetting_parts_does_not_put_arrays_among_them(is_finished):
    score("out.csv") if is_finished else crash("out.csv", 100)
    with pytest.raises(InvalidArgument, match="folder of parts; pass --parts"):
        score("out.csv", part_rows=None, overwrite=True)
    score("out.csv", overwrite=True)
    assert_scored(read("out.csv"), 300)

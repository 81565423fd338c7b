"""A small table, a model that scores it, and ways to read the results back."""

import io

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

import flowrt
from tests.support import options, parse

DOUBLE = "g (float[N] x) => (float[N] y) { y = Add(x, x) }"


def session(text=DOUBLE, **fields):
    return flowrt.InferenceSession(parse(text), options(**fields))


def table(rows, start=0):
    numbers = np.arange(start, start + rows)
    return pa.table({"id": [f"{n:06}" for n in numbers], "x": numbers.astype(np.float32)})


def write_table(url, rows, start=0):
    with fsspec.open(url, "wb") as file:
        pq.write_table(table(rows, start), file, row_group_size=50)


def files(url):
    fs, path = fsspec.url_to_fs(url)
    fs.invalidate_cache()
    return [name[len(path) + 1 :] for name in sorted(fs.find(path))]


def read(url):
    """A file or a folder of parts as a DataFrame, in the order of the parts' names."""
    if url.endswith(".zarr"):
        return pd.DataFrame({n: array[:] for n, array in zarr.open(url, mode="r").arrays()})
    fs = fsspec.url_to_fs(url)[0]
    names = [f"{url}/{name}" for name in files(url) if name.startswith("part-")] or [url]
    readers = {
        "parquet": pd.read_parquet,
        "csv": lambda file: pd.read_csv(file, dtype={"id": str}),
        "jsonl": lambda file: pd.read_json(file, lines=True, dtype={"id": str}),
    }
    return pd.concat(readers[n.rpartition(".")[2]](io.BytesIO(fs.cat_file(n))) for n in names)


def assert_scored(frame, rows, start=0):
    """Every id once, in order, with its own result."""
    assert list(frame["id"]) == table(rows, start)["id"].to_pylist()
    assert list(frame["y"]) == [2 * n for n in range(start, start + rows)]


class Crash(BaseException):
    pass


def crash_after(rows):
    def on_progress(done, _):
        if done >= rows:
            raise Crash

    return on_progress

"""Finding files, reading any range of their rows, and matching their columns to inputs."""

import gzip
import json
import pickle
import subprocess
import sys
import threading
from decimal import Decimal
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal

from flowrt.datasets.sizing import PartSizes
from flowrt.datasets.tables.dataset import open_dataset
from flowrt.datasets.tables.sources import read_whole
from flowrt.errors import FlowrtError, InvalidArgument
from flowrt_kernels.specs import Spec
from tests.datasets.tables.support import scored, spec

X = np.arange(90.0).reshape(30, 3)
IDS = [f"{n:03}" for n in range(30)]
ROWS = spec("f4", 3)
TABLES = ["t.parquet", "t.csv", "t.tsv", "t.csv.gz", "t.jsonl", "t.npz", "packed.npz", "t.zarr"]


def write(name):
    csv = "id,a,b,c\n" + "".join(f"{i},{a},{b},{c}\n" for i, (a, b, c) in zip(IDS, X, strict=True))
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"id": IDS, "x": X.tolist()}), name, row_group_size=13)
    elif name.endswith((".csv", ".tsv")):
        Path(name).write_text(csv.replace(",", "\t") if name.endswith(".tsv") else csv)
    elif name.endswith(".gz"):
        Path(name).write_bytes(gzip.compress(csv.encode()))
    elif name.endswith(".jsonl"):
        lines = [json.dumps({"id": i, "x": x}) for i, x in zip(IDS, X.tolist(), strict=True)]
        Path(name).write_text("\n".join(lines))
    elif name.endswith(".npz"):
        save = np.savez if name == "t.npz" else np.savez_compressed
        save(name, id=IDS, x=X if name == "t.npz" else np.asfortranarray(X))
    else:
        group = zarr.open_group(name)
        group.create_array("x", data=X, chunks=(4, 2))
        group.create_array("id", shape=(30,), dtype=str)[:] = IDS


@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("name", TABLES)
def test_every_row_comes_once_with_its_id(name, rows):
    write(name)
    assert scored(name, ROWS, keep=["id"], rows=rows) == {"id": IDS, "y": X.tolist()}


@pytest.mark.parametrize("name", ["t.parquet", "t.csv", "t.jsonl", "t.npz", "t.zarr"])
def test_sources_on_an_object_store(s3, name):
    write(name)
    fsspec.filesystem("s3").put(name, f"{s3}/{name}", recursive=True)
    assert scored(f"{s3}/{name}", ROWS, keep=["id"], rows=16) == {"id": IDS, "y": X.tolist()}
    files = open_dataset({"": f"{s3}/{name}"}, {"x": ROWS}, keep=["id"]).sources[0].files()
    assert files
    assert all(file.version and file.size for file in files)


def test_a_source_on_a_web_server(monkeypatch):
    write("t.csv")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/t.csv:c,b,a"
            assert scored(url, ROWS, rows=30) == {"y": X[:, ::-1].tolist()}
        finally:
            server.shutdown()


def test_a_replaced_object_has_another_version(s3):
    def version(text):
        fsspec.filesystem("s3", skip_instance_cache=True).pipe(f"{s3}/d/t.csv", text)
        return open_dataset({"": f"{s3}/d"}, {"x": spec("f4")}).sources[0].files()[0].version

    assert version(b"x\n1\n") != version(b"x\n2\n")
    assert scored(f"{s3}/d/*.csv:x", spec("f4")) == {"y": [2]}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("place", ["x.npy", "memory://arrays/x.npy"])
def test_rows_on_another_axis(place, order):
    with fsspec.open(place, "wb") as file:
        np.save(file, np.array(X.T, ">i4", order=order))
    data = open_dataset({"x": place}, {"x": Spec(np.dtype("i8"), (3, None))}, axes={"x": 1})
    feeds = [batch.feeds()[0]["x"] for batch in data.split(5, 29).batches(8)]
    assert_array_equal(np.concatenate(feeds), X[5:29].astype("i8"), strict=True)


@pytest.mark.parametrize("location", ["lake", "lake/", "~/lake", "lake/*/*", "la*/**/*.parquet"])
def test_hive_partitions_among_stray_files(location, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    shops = {"10": "10", "007": "007", "a%2Fb": "a/b", "__HIVE_DEFAULT_PARTITION__": None}
    for number, shop in enumerate(shops):
        Path(f"lake/shop={shop}").mkdir(parents=True)
        pq.write_table(pa.table({"v": [number]}), f"lake/shop={shop}/0.parquet")
    for stray in (
        "README.txt",
        "_SUCCESS",
        "a.json",
        "notes.csv",
        "shop=10/Thumbs.db",
        "shop=10/.0.parquet",
    ):
        Path("lake", stray).write_text("stray")
    expected = {"shop": ["007", "10", None, "a/b"], "y": [1, 0, 3, 2]}
    assert scored(location, spec("i8"), keep=["shop"]) == expected


def test_a_damaged_file_is_not_taken_for_a_stray():
    Path("d").mkdir()
    pq.write_table(pa.table({"x": [1]}), "d/000000_0")
    Path("d/README").write_text("notes")
    skipped = open_dataset({"": "d"}, {"x": spec("f4")}).sources[0].skipped
    assert [file.name for file in skipped] == ["d/README"]
    Path("d/000001_0").write_bytes(Path("d/000000_0").read_bytes()[:-9])
    with pytest.raises(InvalidArgument, match="cannot read 'd/000001_0' as Parquet"):
        scored("d", spec("f4"))


def test_files_may_order_their_columns_differently_or_be_empty():
    for number, text in enumerate(["", "a,b\n1,2\n", "a,b\n", "b,a\n4,3\n"]):
        Path(f"part-{number}.csv").write_text(text)
    assert scored("part-*.csv", spec("f4", 2)) == {"y": [[1, 2], [3, 4]]}
    assert scored("part-2.csv", spec("f4", 2)) == {"y": []}


def test_a_split_does_not_grow_with_the_data():
    sizes = []
    for rows in (300, 3000):
        Path("t.csv").write_text("x\n" + "1.5\n" * rows)
        sizes.append(len(pickle.dumps(open_dataset({"": "t.csv"}, {"x": spec("f4")}).split(9, 99))))
    assert sizes[1] < sizes[0] + 10


def test_ranges_are_cut_at_row_groups_and_inside_large_ones():
    write("t.parquet")
    data = open_dataset({"": "t.parquet"}, {"x": ROWS})
    assert PartSizes(12, 12).edges(data, 1, rows_are_separate=True) == [0, 13, 26, 30]
    assert PartSizes(6, 6).edges(data, 1, rows_are_separate=True) == [0, 6, 13, 19, 26, 30]


def test_sources_stand_side_by_side():
    write("t.csv")
    np.save("k.npy", X[:, 0])
    found = scored(
        {"": "t.csv:c", "k": "k.npy"},
        {"x": spec("f4"), "k": spec("f4")},
        lambda feeds: {"y": feeds["x"] - feeds["k"]},
        keep=["id"],
    )
    assert found == {"id": IDS, "y": [2] * 30}


def test_inputs_find_columns_by_the_names_that_converters_give_them():
    Path("t.csv").write_text("B, petal width (cm)\n1,5\n")
    specs = {"petal_width__cm_": spec("f4", 1), "b": spec("f4", 1)}
    assert scored("t.csv", specs, lambda f: {"y": f["petal_width__cm_"] - f["b"]}) == {"y": [[4]]}


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([Decimal("0.10"), Decimal("-7.35")], "f8", [0.1, -7.35]),
        ([Decimal("9007199254740993.00")], "i8", [9007199254740993]),
        ([[Decimal("1.5")]], "f4", [1.5]),
        (["+5", " 6 ", "7.0", "1e3", "TRUE"], "i4", [5, 6, 7, 1000, 1]),
        ([".5", "false", "1E-2", "inf"], "f8", [0.5, 0, 0.01, np.inf]),
        (pa.array(["2", "3"]).dictionary_encode(), "f4", [2, 3]),
        ([7], object, ["7"]),
    ],
)
def test_values_take_the_inputs_type(values, dtype, expected):
    pq.write_table(pa.table({"x": values}), "t.parquet")
    assert scored("t.parquet", spec(dtype)) == {"y": expected}


def test_an_input_without_rows_takes_its_type_too():
    np.savez("k.npz", k=[1.0, 2.0])
    assert_array_equal(read_whole("k.npz", "k", spec("f4")), np.float32([1, 2]), strict=True)


@pytest.mark.parametrize(
    ("location", "keep", "cause"),
    [
        ("t.csv", [], "takes 3 values a row, and 4 columns are not kept"),
        ("t.csv", ["id", "a"], "takes 3 values a row, and 2 columns"),
        ("t.csv:a,b,d", [], "has no column 'd'; it has 'id', 'a', 'b', 'c'"),
        ("t.csv:a,b,c", ["key"], "has no column 'key'"),
        ("t.npz:z", [], "has no array 'z'; it has 'id', 'x'"),
        ("t.npz:id", [], "row 0, column 'id': it holds str96, and the model takes float32"),
        ("*.parquet", [], "does not exist"),
        (".", [], "has CSV and JSON Lines files; choose with a glob"),
        ("nope://a/b.csv", [], "Protocol not known"),
    ],
)
def test_mistakes_are_named(location, keep, cause):
    for name in ("t.csv", "t.npz", "t.jsonl"):
        write(name)
    with pytest.raises(FlowrtError, match=cause):
        scored(location, ROWS, keep=keep)


def test_arrays_need_no_pyarrow():
    np.save("x.npy", X)
    program = """
import sys; sys.modules["pyarrow"] = None
from flowrt.datasets.tables.dataset import open_dataset
from flowrt.datasets.tables.transform import Transform
from flowrt_kernels.specs import Spec
data = open_dataset({"": "x.npy"}, {"x": Spec()})
(batch,) = data.split(0, 30).batches(30)
print(Transform.prepare(data, dict, ["x"], "raise", {}).apply(dict, batch).arrays()["x"].sum())
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) == X.sum()


@pytest.mark.parametrize("kind", [pa.dictionary(pa.int8(), pa.string()), pa.string_view()])
def test_kept_text_stays_text_when_files_store_it_differently(tmp_path, kind):
    pq.write_table(pa.table({"x": [1.0], "id": pa.array(["007"], kind)}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"x": [2.0], "id": ["008"]}), tmp_path / "1.parquet")
    assert scored(tmp_path, spec("f4"), keep=["id"])["id"] == ["007", "008"]


def test_a_kept_id_that_the_other_files_type_cannot_hold_is_named(tmp_path):
    pq.write_table(pa.table({"x": [1.0], "id": [2**60 + 1]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"x": [2.0], "id": [1.0]}), tmp_path / "1.parquet")
    with pytest.raises(InvalidArgument, match=r"0\.parquet', column 'id': it is int64 here"):
        scored(tmp_path, spec("f4"), keep=["id"])


def test_a_glob_works_in_a_folder_with_brackets_in_its_name(tmp_path, monkeypatch):
    (folder := tmp_path / "[2024] sales").mkdir()
    for number in (1, 2, 3):
        (folder / f"{number}.csv").write_text(f"x\n{number}\n")
    monkeypatch.chdir(folder)
    assert scored("[12]*.csv", spec("f4")) == {"y": [1, 2]}


@pytest.mark.parametrize("nest", [lambda v: v, lambda v: [v], lambda v: {"a": v}])
@pytest.mark.parametrize("ids", [(Decimal("0.12345678901234567891"), 0.5), ("a", b"a")])
def test_a_kept_value_is_not_changed_to_suit_another_file(tmp_path, ids, nest):
    for number, id_ in enumerate(ids):
        pq.write_table(pa.table({"x": [1.0], "id": [nest(id_)]}), tmp_path / f"{number}.parquet")
    with pytest.raises(InvalidArgument, match=r"0\.parquet', column 'id': it is"):
        scored(tmp_path, spec("f4"), keep=["id"])

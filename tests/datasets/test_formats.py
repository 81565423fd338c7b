"""`flowrt map` from each kind of source to each kind of destination."""

from itertools import cycle
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal

from flowrt.datasets.staging import Staging
from tests.support import normal, parse

X = normal(50, 2, 3)
TWO = """g (float[N,2,3] x) => (float[N,2,3] y, int64[N,2] z) {
    y = Neg(x)
    z = ArgMax<axis=2, keepdims=0>(x)
}"""


@pytest.fixture
def mapped(flowrt_command, monkeypatch):
    # Small blocks, which batches straddle.
    for module in ("tables.arrays", "tables.parquet", "destinations"):
        monkeypatch.setattr(f"flowrt.datasets.{module}.BLOCK_BYTES", 260)

    def run(text, *arguments, code=0, **weights):
        onnx.save(parse(text, **weights), "m.onnx")
        done = flowrt_command("map", "m.onnx", "--batch-size", 8, *arguments)
        assert done.code == code, done.err
        return done

    return run


def write_source(kind):
    table = pa.table({"id": range(50), "x": X.tolist()})
    if kind in ("x.npy", "fortran.npy"):
        np.save(kind, X if kind == "x.npy" else np.asfortranarray(X).astype(">f4"))
    elif kind == "x.zarr":
        zarr.create_array(kind, data=X, chunks=(7, 1, 3), zarr_format=2)
    elif kind.startswith("group.zarr"):
        group = zarr.open_group("group.zarr")
        group["x"], group["other"] = X, -X
    elif kind == "parts":
        Path(kind).mkdir()
        Path(kind, "_SUCCESS").touch()
        for part in range(13):
            pq.write_table(table.slice(4 * part, 4), f"parts/part.{part}.parquet")
    elif kind == "flat.parquet:pixels":
        pq.write_table(
            pa.table({"id": range(50), "pixels": list(X.reshape(50, 6))}), "flat.parquet"
        )
    elif kind == "tensor.parquet":
        pq.write_table(pa.table({"t": pa.FixedShapeTensorArray.from_numpy_ndarray(X)}), kind)
    else:
        pq.write_table(table, kind, row_group_size=13)


def read_result(destination, name):
    if destination.endswith(".zarr"):
        return zarr.open(destination)[name][:]
    if destination.endswith(".parquet"):
        return np.array(pq.read_table(destination)[name].to_pylist())
    return np.load(f"{destination}/{name}.npy")


SOURCES = ["x.npy", "fortran.npy", "x.zarr", "group.zarr", "group.zarr/x", "x.parquet", "parts"]
DESTINATIONS = ["out", "out.zarr", "out.parquet"]


@pytest.mark.parametrize(
    ("source", "destination"),
    list(zip([*SOURCES, "flat.parquet:pixels", "tensor.parquet"], cycle(DESTINATIONS))),
)
def test_rows_keep_their_order(mapped, source, destination):
    write_source(source)
    mapped(TWO, "-i", f"x={source}", "-o", destination)
    assert_array_equal(read_result(destination, "y"), -X)
    assert_array_equal(read_result(destination, "z"), X.argmax(2))
    assert not list(Path().rglob("*partial*"))


@pytest.mark.parametrize("source", ["x.npy", "x.zarr", "x.parquet", "parts"])
def test_each_source_resumes_in_the_middle(mapped, monkeypatch, source):
    write_source(source)
    append = Staging.append

    def fill_up(staging, *batch):
        if staging.rows == 24:
            raise OSError("No space left on device")
        append(staging, *batch)

    with monkeypatch.context() as patch:
        patch.setattr(Staging, "append", fill_up)
        assert "same command resumes" in mapped(TWO, "-i", source, "-o", "out", code=1).err
    assert "after 24 finished rows" in mapped(TWO, "-i", source, "-o", "out").err
    assert_array_equal(read_result("out", "y"), -X)


@pytest.mark.parametrize("destination", DESTINATIONS)
def test_text_in_and_out(mapped, destination):
    words = [f'{"é" * n}"\n' for n in range(20)]
    pq.write_table(pa.table({"word": words}), "x.parquet")
    model = "g (string[N,1] x) => (string[N,1] y) { y = Identity(x) }"
    mapped(model, "-i", "x.parquet", "-o", destination)
    assert read_result(destination, "y").tolist() == [[word] for word in words]


@pytest.mark.parametrize("destination", DESTINATIONS)
def test_no_rows(mapped, destination):
    np.save("x.npy", X[:0])
    mapped(TWO, "-i", "x.npy", "-o", destination)
    assert len(read_result(destination, "y")) == 0


@pytest.mark.parametrize("destination", DESTINATIONS[:2])
def test_rows_on_the_second_axis(mapped, destination):
    np.save("x.npy", X.swapaxes(0, 1))
    model = "g (float[T,N,3] x) => (float[T,N,3] y) { y = CumSum(x, time) }"
    done = mapped(model, "-i", "x.npy", "-o", destination, time=np.int64(0))
    assert "Wrote 50 rows" in done.out
    assert_array_equal(read_result(destination, "y"), X.swapaxes(0, 1).cumsum(0))


def test_a_type_that_the_formats_lack_is_stored_as_float32(mapped):
    np.save("x.npy", np.float32([1.5, -3]))
    mapped("g (float[N] x) => (y) { y = Cast<to=19>(x) }", "-i", "x.npy", "-o", "y.npy")
    assert_array_equal(np.load("y.npy"), np.float32([1.5, -3]), strict=True)


@pytest.mark.linux
def test_names_with_colons_as_from_tensorflow(mapped):
    pq.write_table(pa.table({"a:0": [5.0], "b:0": [2.0]}), "12:00.parquet")
    model = 'g (float[N] "a:0", float[N] "b:0") => (y) { y = Sub("a:0", "b:0") }'
    mapped(model, "-i", "12:00.parquet", "-o", "y.npy")
    assert_array_equal(np.load("y.npy"), [3])


def test_the_index_that_pandas_stores_is_not_data(mapped):
    pq.write_table(pa.table({"value": [5.0], "__index_level_0__": [7]}), "t.parquet")
    mapped("g (float[N] x) => (y) { y = Neg(x) }", "-i", "t.parquet", "-o", "y.npy")
    assert_array_equal(np.load("y.npy"), [-5])


def test_all_files_of_a_folder_need_the_first_ones_column(mapped):
    write_source("parts")
    pq.write_table(pa.table({"first": X.tolist()}), "parts/part.0.parquet")
    failed = mapped(TWO, "-i", "parts", "-o", "out", code=1)
    assert "part.1.parquet' has no column 'first'" in failed.err


def test_an_input_that_goes_whole_must_be_npy(mapped):
    np.save("x.npy", X)
    zarr.create_array("k.zarr", data=np.float32([1, 2, 3]))
    model = "g (float[N,2,3] x, float[3] k) => (y) { y = Mul(x, k) }"
    assert "goes whole" in mapped(model, "-i", "x=x.npy", "-i", "k=k.zarr", "-o", "y", code=1).err


def test_only_zarr_or_an_empty_folder_is_replaced_by_zarr(mapped):
    np.save("x.npy", X)
    job = [TWO, "-i", "x.npy", "-o", "out.zarr", "--overwrite"]
    Path("out.zarr/mine").mkdir(parents=True)
    assert "other than Zarr" in mapped(*job, code=1).err
    Path("out.zarr/mine").rmdir()
    mapped(*job)
    assert_array_equal(read_result("out.zarr", "y"), -X)


def test_a_fixed_batch_size_and_an_input_without_rows(mapped):
    np.save("x.npy", X)
    np.save("k.npy", np.float32(3))
    model = "g (float[3,2,3] x, float k) => (float[3,2,3] y) { y = Mul(x, k) }"
    mapped(model, "-i", "x=x.npy", "-i", "k=k.npy", "-o", "y.npy")
    assert_array_equal(np.load("y.npy"), X * 3, strict=True)


def test_one_table_feeds_several_inputs_and_columns_stack(mapped):
    pq.write_table(pa.table({"a": [1.0, None], "b": [3, 4], "x": [[1, 1], [2, 2]]}), "t.parquet")
    mapped("g (float[N] a, float[N] b) => (y) { y = Sub(a, b) }", "-i", "t.parquet", "-o", "y.npy")
    assert_array_equal(np.load("y.npy"), [-2, np.nan])
    mapped("g (float[N,2] x) => (y) { y = Neg(x) }", "-i", "x=t.parquet:b,a", "-o", "z.npy")
    assert_array_equal(np.load("z.npy"), [[-3, -1], [-4, np.nan]])


def test_probabilities_by_label_become_columns(mapped):
    np.save("x.npy", X[:, 0])
    model = "g (float[N,3] x) => (y) { y = ai.onnx.ml.ZipMap<classlabels_int64s=[7,8,9]>(x) }"
    mapped(model, "-i", "x.npy", "-o", "y.npy")
    assert_array_equal(np.load("y.npy"), X[:, 0], strict=True)


def test_an_output_name_cannot_leave_the_folder(mapped):
    np.save("x.npy", X)
    mapped('g (float[N,2,3] x) => ("../up") { "../up" = Neg(x) }', "-i", "x.npy", "-o", "out")
    assert [path.name for path in Path("out").iterdir()] == ["%2E.%2Fup.npy"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("-i a=five.npy -i b=six.npy", "'a' has 5, 'b' has 6"),
        ("-i a=five.npy", "nothing was fed for 'b'"),
        ("-i five.npy", "say which input"),
        ("-i a=five.npy -i b=nowhere.npy", "does not exist"),
        ("-i a=five.npy -i b=text.npy", "cannot read 'text.npy'"),
        ("-i a=five.npy -i b=cut.npy", "cannot read 'cut.npy'"),
        ("-i a=five.npy -i b=text.parquet", "as Parquet"),
        ("-i a=five.npy -i b=t.parquet", "no column 'b'"),
        ("-i a=five.npy -i b=t.parquet:ragged", "pad them"),
        ("-i a=five.npy -i b=t.parquet:holes", "'t.parquet', row 1, column 'holes'"),
        ("-i a=five.npy -i b=t.parquet:halves", "int64 cannot hold 0.5"),
        ("-i a=five.npy -i b=big.npy --only y", "row 0: node 'Gather_0'"),
        ("-i a=five.npy -i b=five.npy", "'total' is int64[] for a batch of 5"),
        ("-i a=five.npy -i b=five.npy -o y.npy", "there are 2 outputs"),
        ("-i a=five.npy -i b=five.npy -o y.h5", "ends in .npy"),
        ("-i a=five.npy -i b=five.npy --only y -o five.npy --overwrite", "over the input 'a'"),
    ],
)
def test_mistakes_are_named_and_leave_no_result(mapped, arguments, cause):
    for name, values in {"five": range(5), "six": range(6), "big": [99] * 5}.items():
        np.save(name, np.array(values))
    Path("cut.npy").write_bytes(Path("five.npy").read_bytes()[:-1])
    for name in ("text.npy", "text.parquet"):
        Path(name).write_text("1,2,3\n")
    columns = {
        "ragged": [[1], [1, 2], [], [], []],
        "holes": [1, None] * 2 + [1],
        "halves": [0.5] * 5,
    }
    pq.write_table(pa.table(columns), "t.parquet")
    model = """g (int64[N] a, int64[N] b) => (y, total) {
        y = Gather(table, b)
        total = ReduceSum<keepdims=0>(a)
    }"""
    assert cause in mapped(model, "-o", "out", *arguments.split(), code=1, table=range(9)).err
    assert not Path("out").exists()

"""pandas, Arrow and Dask DataFrames, in and out."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from flowrt.datasets.computation import Computation, LocalExecutor
from flowrt.datasets.mapping import map_dataset
from flowrt.datasets.tables.labels import class_labels
from flowrt.errors import InvalidArgument
from flowrt.formats.load import load_model
from tests.datasets.tables.support import spec
from tests.support import parse

FRAME = pd.DataFrame(
    {"id": pd.Categorical(["007", "b", "c", "d"]), "a": [1, 2, 3, 4], "b": [0.5, 3, 1, 8]},
    index=[10, 20, 20, 40],
)


def classify(feeds):
    x = feeds["x"]
    return {
        "label": x.argmax(1),
        "p": [{"no": a, "yes": b} for a, b in x],
        "sum": x.sum(1)[:, None],
    }


def mapped(frame, **keywords):
    computation = Computation({"x": spec("f4", 2)}, ["label", "p", "sum"], dict, batch_size=3)
    return map_dataset(computation, LocalExecutor(classify), frame, **keywords)


def test_pandas_keeps_its_index_and_its_types():
    a, b = FRAME.a.astype("f4"), FRAME.b.astype("f4")
    expected = FRAME[["id"]].assign(label=[0, 1, 0, 1], p_no=a, p_yes=b, sum=a + b)
    assert_frame_equal(mapped(FRAME, keep=["id"]), expected)


def test_arrow_gives_arrow():
    table = pa.concat_tables([pa.Table.from_pandas(FRAME)] * 2)
    found = mapped(table, keep=["id"])
    assert found.column_names == ["id", "label", "p_no", "p_yes", "sum"]
    assert found["id"].to_pylist() == table["id"].to_pylist()
    assert found["sum"].to_pylist() == [1.5, 5, 4, 12] * 2


def test_columns_may_be_numbered_or_hold_arrays():
    values = np.arange(8.0).reshape(4, 2)
    for frame in (pd.DataFrame(values), pd.DataFrame({"x": list(values)})):
        assert mapped(frame)["sum"].tolist() == [1, 5, 9, 13]


def test_a_bad_value_in_a_column_of_objects():
    frame = FRAME.assign(a=[1, "oops", 3, 4])
    with pytest.raises(InvalidArgument, match="row 1, column 'a': 'oops' is not a number"):
        mapped(frame, keep=["id"])
    found = mapped(frame, keep=["id"], on_error="skip")
    assert found.label.tolist() == [0, pd.NA, 0, 1]
    assert found.error.notna().tolist() == [False, True, False, False]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_dask_gives_dask_with_the_same_rows(on_error):
    frame = FRAME.assign(a=["oops" if on_error == "skip" else "1", "2", "3", "4"])
    lazy = dd.from_pandas(frame, chunksize=1)
    found = mapped(lazy[lazy.b != 8], keep=["id"], on_error=on_error)
    assert isinstance(found, dd.DataFrame)
    computed, expected = found.compute(), mapped(frame[:3], keep=["id"], on_error=on_error)
    assert found.dtypes.to_dict() == computed.dtypes.to_dict()
    assert_frame_equal(computed.iloc[:, 1:5], expected.iloc[:, 1:5])
    assert computed.id.tolist() == ["007", "b", "c"]


def test_labels_are_found_for_probabilities_only():
    model = parse("""g (float[N,2] x) => (label, p, zipped, other) {
        label, raw = ai.onnx.ml.LinearClassifier<classlabels_strings=["b", "a"],
            coefficients=[1.0, 0.0, 0.0, 1.0], intercepts=[0.0, 0.0]>(x)
        p = ai.onnx.ml.Normalizer<norm="L1">(raw)
        zipped = ai.onnx.ml.ZipMap<classlabels_strings=["b", "a"]>(p)
        other = Transpose(p)
    }""")
    assert class_labels(load_model(model)) == {"p": ["b", "a"], "zipped": ["a", "b"]}


def test_text_as_polars_gives_it_is_written(tmp_path):
    text = pa.array(["007", "b"], pa.string_view())
    kept = {
        "id": text,
        "shop": pa.DictionaryArray.from_arrays(pa.array([1, 0], pa.uint32()), text),
        "tags": pa.array([["x"], []], pa.large_list(pa.string_view())),
        "about": pa.StructArray.from_arrays([text], ["name"]),
    }
    frame, output = pa.table({"a": [1, 2], "b": [3, 4], **kept}), tmp_path / "y.parquet"
    mapped(frame, output=output, keep=list(kept))
    assert pq.read_table(output, columns=list(kept)).to_pydict() == pa.table(kept).to_pydict()


def test_a_kept_period_is_written_as_pandas_shows_it(tmp_path):
    months = pd.array(["2020-01", None], "period[M]")
    frame = pd.DataFrame({"month": months, "a": [1, 2], "b": [3, 4]})
    mapped(frame, output=tmp_path / "y.csv", keep=["month"])
    lines = (tmp_path / "y.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ['"month"', '"2020-01"', ""]

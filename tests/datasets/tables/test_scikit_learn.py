"""The guide's CSV, scored by its scikit-learn pipeline."""

import csv
import io
import runpy
from pathlib import Path

import pandas as pd
import pytest

import flowrt
from flowrt.datasets.tables.dataset import open_dataset
from flowrt.datasets.tables.transform import Transform
from flowrt.datasets.tables.writers import write_tables

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_churn_model.py"


def test_the_results_are_scikit_learns():
    pipeline = runpy.run_path(str(EXAMPLE))["pipeline"]
    session = flowrt.InferenceSession("churn.onnx")
    names = [output.name for output in session.get_outputs()]

    def run(feeds):
        return dict(zip(names, session.run(None, feeds), strict=True))

    data = open_dataset({"": "customers.csv"}, session._engine.model.inputs, keep=["id"])
    transform = Transform.prepare(data, run, outputs=names, on_error="skip")
    file = io.BytesIO()
    batches = data.split(0, data.rows).batches(32)
    write_tables(file, "csv", (transform.apply(run, batch).table() for batch in batches))
    *good, bad = csv.DictReader(io.StringIO(file.getvalue().decode()))

    customers = pd.read_csv("customers.csv", nrows=2)
    assert [row["id"] for row in (*good, bad)] == ["007", "008", "009"]
    assert [row["output_label"] for row in good] == pipeline.predict(customers).tolist()
    for label, expected in zip(pipeline.classes_, pipeline.predict_proba(customers).T, strict=True):
        found = [float(row[f"output_probability_{label}"]) for row in good]
        assert found == pytest.approx(expected, abs=1e-5)
    assert bad["error"] == "'customers.csv', row 2 (line 4), column 'months': 'two' is not a number"

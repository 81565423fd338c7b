"""The guide's CSV, scored by its scikit-learn pipeline."""

import csv
import runpy
from pathlib import Path

import pandas as pd
import pytest

import flowrt

EXAMPLE = Path(__file__).parents[3] / "examples" / "train_churn_model.py"


def test_the_results_are_scikit_learns():
    pipeline = runpy.run_path(str(EXAMPLE))["pipeline"]
    session = flowrt.InferenceSession("churn.onnx")
    session.map_dataset("customers.csv", "scores.csv", keep=["id"], on_error="skip")
    *good, bad = csv.DictReader(Path("scores.csv").read_text().splitlines())

    customers = pd.read_csv("customers.csv", nrows=2)
    assert [row["id"] for row in (*good, bad)] == ["007", "008", "009"]
    assert [row["output_label"] for row in good] == pipeline.predict(customers).tolist()
    for label, expected in zip(pipeline.classes_, pipeline.predict_proba(customers).T, strict=True):
        found = [float(row[f"output_probability_{label}"]) for row in good]
        assert found == pytest.approx(expected, abs=1e-5)
    assert bad["error"] == "'customers.csv', row 2 (line 4), column 'months': 'two' is not a number"

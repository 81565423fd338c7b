"""Train a scikit-learn pipeline, and save it with a CSV for `flowrt map` to score.

Needs pandas, scikit-learn and skl2onnx. docs/guides/data-sets.md goes on from here.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

random = np.random.default_rng(0)
customers = pd.DataFrame(
    {
        "plan": random.choice(["basic", "plus"], 500),
        "months": random.integers(1, 60, 500).astype("float32"),
        "fee": random.uniform(5, 50, 500).astype("float32"),
    }
)
risk = customers.fee - customers.months + 10 * (customers.plan == "basic")
outcome = np.where(risk + random.normal(0, 15, 500) > 0, "leaves", "stays")

columns = make_column_transformer(
    (OneHotEncoder(), ["plan"]), (StandardScaler(), ["months", "fee"])
)
pipeline = make_pipeline(columns, LogisticRegression()).fit(customers, outcome)

Path("churn.onnx").write_bytes(to_onnx(pipeline, customers[:1]).SerializeToString())
Path("customers.csv").write_text(
    "id,plan,months,fee\n007,basic,3,42.50\n008,plus,48,19.90\n009,plus,two,30.00\n"
)

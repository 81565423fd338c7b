"""Made-up inputs suit the models that people bring."""

import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder

import flowrt
from flowrt.cli.inputs import complete_inputs
from flowrt.serve.models.warm_up import made_up_feeds


@pytest.mark.parametrize(
    "make", [lambda s: made_up_feeds(s, 1, 1), lambda s: complete_inputs(s, None, None)]
)
def test_an_encoder_that_refuses_unknown_values_gets_known_ones(make):
    table = pd.DataFrame({"plan": ["a", "b"], "city": ["x", "y"], "year": [2020, 2021]})
    encoders = make_column_transformer(
        (OneHotEncoder(), ["plan", "city"]), (OneHotEncoder(), ["year"])
    )
    session = flowrt.InferenceSession(to_onnx(encoders.fit(table), table[:1]))
    np.testing.assert_array_equal(session.run(None, make(session))[0], [[1, 0] * 3])


def test_the_encoders_of_one_input_get_a_value_that_all_know():
    table = np.array([[0, 2], [2, 3]])
    session = flowrt.InferenceSession(to_onnx(OneHotEncoder().fit(table), table[:1]))
    np.testing.assert_array_equal(
        session.run(None, made_up_feeds(session, 1, 1))[0], [[0, 1, 1, 0]]
    )

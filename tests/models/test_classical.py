"""Models of scikit-learn, LightGBM and XGBoost, trained here and converted as users do."""

import numpy as np
import pytest

from flowrt.formats import load_model
from flowrt.graph.infer import infer_graph
from flowrt.partition.batching.proof import SeparateRows, separate_rows
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import simplify
from tests.support import assert_match, run, run_onnxruntime

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

COUNT = 400


def table(classes=3, missing=0.0):
    """Features, labels and a number to predict."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((COUNT, 6)).astype(np.float32)
    x[:, 5] = rng.integers(8, size=COUNT)
    y = x[:, 0] * x[:, 1] + x[:, 2] + 2 * (x[:, 5] % 3 == 0)
    x[rng.random(x.shape) < missing] = np.nan
    return x, (y.argsort().argsort() * classes // COUNT), y


def as_tensors(results):
    """A list of maps becomes its keys and its values."""
    for result in results:
        if isinstance(result, list):
            yield np.array([list(row) for row in result])
            yield np.array([list(row.values()) for row in result])
        else:
            yield result


def check(model, feeds):
    wanted = list(as_tensors(run_onnxruntime(model, feeds)))
    for optimize in (False, True):
        results = run(model, feeds, optimize=optimize)
        assert_match(list(as_tensors(results)), wanted)
    return results


def assert_rows_are_separate(model):
    graph = specialize(load_model(model), Variant())
    infer_graph(graph)
    simplify(graph)
    assert isinstance(separate_rows(graph), SeparateRows), separate_rows(graph)


def estimator(name, **settings):
    from sklearn.utils import all_estimators

    made = dict(all_estimators())[name](**settings)
    return made.set_params(random_state=0) if "random_state" in made.get_params() else made


def converted(fitted, x):
    from skl2onnx import to_onnx

    return to_onnx(fitted, x[:1], target_opset={"": 18, "ai.onnx.ml": 3})


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LogisticRegression", {}),
        ("LinearSVC", {}),
        ("RidgeClassifier", {}),
        ("SGDClassifier", {"loss": "log_loss"}),
        ("SVC", {}),
        ("SVC", {"probability": True, "kernel": "poly"}),
        ("DecisionTreeClassifier", {}),
        ("RandomForestClassifier", {"n_estimators": 21}),
        ("ExtraTreesClassifier", {"n_estimators": 21}),
        ("GradientBoostingClassifier", {"n_estimators": 20}),
        ("AdaBoostClassifier", {"n_estimators": 5}),
        ("GaussianNB", {}),
        ("KNeighborsClassifier", {}),
        ("MLPClassifier", {"max_iter": 20}),
        ("LinearDiscriminantAnalysis", {}),
    ],
)
def test_classifiers(name, settings, classes):
    x, labels, _ = table(classes)
    names = np.array(["low", "middle", "high"])[labels]
    fitted = estimator(name, **settings).fit(x[::2], names[::2])
    model = converted(fitted, x)
    if name != "KNeighborsClassifier":  # It flattens the neighbours of all rows into one list.
        assert_rows_are_separate(model)
    predicted, _ = check(model, {"X": x})
    assert (predicted == fitted.predict(x)).mean() > 0.95


@pytest.mark.parametrize(
    "name",
    [
        *("LinearRegression", "SVR", "RandomForestRegressor", "GradientBoostingRegressor"),
        *("KNeighborsRegressor", "PoissonRegressor", "OneClassSVM", "IsolationForest", "KMeans"),
        *("GaussianMixture", "PCA", "PolynomialFeatures", "Normalizer"),
        *("Binarizer", "RobustScaler", "PowerTransformer", "SelectKBest"),
    ],
)
def test_other_estimators(name):
    x, _, y = table()
    check(converted(estimator(name).fit(x[::2], np.abs(y[::2]).round()), x), {"X": x})


def test_a_pipeline_with_categories_and_missing_values():
    import pandas as pd
    from sklearn.compose import make_column_transformer
    from sklearn.pipeline import make_pipeline

    x, labels, _ = table(missing=0.1)
    towns = np.array(["Oslo", "Zürich", "東京"], object)[(labels + np.arange(COUNT) // 300) % 3]
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 2], "floor": np.arange(COUNT) % 4})
    frame["town"] = pd.Series(towns, dtype=object)
    columns = make_column_transformer(
        (make_pipeline(estimator("SimpleImputer"), estimator("StandardScaler")), ["a", "b"]),
        (estimator("OneHotEncoder", handle_unknown="ignore"), ["town"]),
        (estimator("OrdinalEncoder"), ["floor"]),
    )
    pipeline = make_pipeline(columns, estimator("LogisticRegression")).fit(frame, labels)
    frame.loc[0, "town"] = "never seen"
    feeds = {name: frame[[name]].to_numpy() for name in frame}
    model = converted(pipeline, frame)
    assert_rows_are_separate(model)
    predicted, _ = check(model, feeds)
    np.testing.assert_array_equal(predicted, pipeline.predict(frame))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("CountVectorizer", {}),
        ("CountVectorizer", {"ngram_range": (1, 2), "binary": True}),
        ("TfidfVectorizer", {"stop_words": ["the"], "sublinear_tf": True}),
        ("TfidfVectorizer", {"analyzer": "char", "ngram_range": (1, 2)}),
    ],
)
def test_text(name, settings):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.pipeline import make_pipeline

    words = ["The", "good", "bad", "film", "plot,", "was", "not", "very", "dull!", "café"]
    rng = np.random.default_rng(0)
    texts = np.array([" ".join(rng.choice(words, n % 9)) for n in range(90)], object)
    vectorizer = estimator(name, **settings)
    pipeline = make_pipeline(vectorizer, estimator("LogisticRegression"))
    pipeline.fit(texts, ["good" in text for text in texts])
    model = to_onnx(
        pipeline,
        initial_types=[("X", StringTensorType([None, 1]))],
        options={id(vectorizer): {"locale": "C.UTF-8"}},
        target_opset=18,
    )
    check(model, {"X": texts[:, None]})


def float_input():
    from onnxmltools.convert.common.data_types import FloatTensorType

    return [("X", FloatTensorType([None, 6]))]


def check_booster(fitted, model, x):
    assert_rows_are_separate(model)
    results = check(model, {"X": x})
    if len(results) == 1:
        assert_match([results[0].ravel()], [fitted.predict(x).astype(np.float32)])
    else:
        np.testing.assert_array_equal(results[0], fitted.predict(x))


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_lightgbm(classes):
    from lightgbm import LGBMClassifier, LGBMRegressor
    from onnxmltools import convert_lightgbm

    x, labels, y = table(classes or 2, missing=0.1)
    kind = LGBMClassifier if classes else LGBMRegressor
    fitted = kind(n_estimators=30, n_jobs=1, verbose=-1, min_data_per_group=5)
    fitted.fit(x, labels if classes else y, categorical_feature=[5])
    check_booster(fitted, convert_lightgbm(fitted, initial_types=float_input()), x)


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_xgboost(classes):
    from onnxmltools import convert_xgboost
    from xgboost import XGBClassifier, XGBRegressor

    x, labels, y = table(classes or 2, missing=0.1)
    kind = XGBClassifier if classes else XGBRegressor
    fitted = kind(n_estimators=30, n_jobs=1).fit(x, labels if classes else y)
    check_booster(fitted, convert_xgboost(fitted, initial_types=float_input()), x)

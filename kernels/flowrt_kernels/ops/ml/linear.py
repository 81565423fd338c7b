"""Linear classifiers and regressors."""

from collections.abc import Callable

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.row_rules import before_last
from flowrt_kernels.ops.ml.domain import (
    Floats,
    Ints,
    Strings,
    as_matrix,
    one_list,
    prepared_ml_op,
    row_count,
    sized,
    split_rows,
)
from flowrt_kernels.ops.ml.scores import Classification, Regression, both_sides, classifier_specs
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def affine(coefficients: Floats, intercepts: Floats, count: int) -> Callable[[Array], Array]:
    """A function that gives `count` scores for each row."""
    weights = split_rows("coefficients", coefficients, count).T
    offsets = sized("intercepts", intercepts or np.zeros(count), count, FLOAT32)
    return lambda x: as_matrix(x, len(weights)) @ weights + offsets


def declared_labels(call: Call) -> Array:
    names = "classlabels_ints", "classlabels_strings"
    return one_list(**{name: call.attributes[name] for name in names})


def _infer_regressor(call: Call) -> Spec:
    targets = call.attributes["targets"]
    if targets < 1:
        raise ValueError(f"targets must be positive, got {targets}")
    return Spec(FLOAT32, (row_count(call[0]), targets))


@prepared_ml_op(
    "LinearRegressor", infer=_infer_regressor, rows=before_last, flops=flop_rules.classical
)
def linear_regressor(
    _: Array | None,
    /,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Callable[[Array], Array]:
    score, finish = affine(coefficients, intercepts, targets), Regression(post_transform)
    return lambda x: finish(score(x))


def _infer_classifier(call: Call) -> list[Spec]:
    labels = declared_labels(call)
    return classifier_specs(row_count(call[0]), labels, len(labels))


@prepared_ml_op(
    "LinearClassifier", infer=_infer_classifier, rows=before_last, flops=flop_rules.classical
)
def linear_classifier(
    _: Array | None,
    /,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Ints | None = None,
    classlabels_strings: Strings | None = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Callable[[Array], tuple[Array, Array]]:
    """`multi_class` only records how the model was trained: `post_transform` says the rest."""
    labels = one_list(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    classify = Classification(labels, Regression(post_transform))
    if len(labels) != 2 or len(intercepts) != 1:
        score = affine(coefficients, intercepts, len(labels))
        return lambda x: classify(score(x))
    margin = affine(coefficients, intercepts, 1)
    # The label follows the margin's sign, even where the scores are shown as `1 - s` and `s`.
    mirror = 0.5 if post_transform in ("NONE", "PROBIT") else 0.0

    def binary(x: Array) -> tuple[Array, Array]:
        margins = margin(x)
        return labels.take(margins[:, 0] > 0), classify.finish(both_sides(margins, mirror))

    return binary

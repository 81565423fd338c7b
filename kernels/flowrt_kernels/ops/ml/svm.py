"""Support vector machines, in the form in which LIBSVM stores them."""

from collections.abc import Callable
from itertools import accumulate, pairwise

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.row_rules import before_last
from flowrt_kernels.ops.ml.domain import (
    FLOAT64,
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
from flowrt_kernels.ops.ml.linear import affine, declared_labels
from flowrt_kernels.ops.ml.scores import Classification, Regression, both_sides, classifier_specs
from flowrt_kernels.ops.pointwise.activations import sigmoid
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec

# Rows are taken in blocks of about this many kernel values, which fit the second-level cache.
_BLOCK_VALUES = 2**16
_LEAST_BLOCK_ROWS = 32

# LIBSVM's constants. It stops well short of convergence, so they are part of the answer.
_LEAST_PROBABILITY = 1e-7
_TOLERANCE = 0.005
_MOST_SWEEPS = 100


class _SupportVectors:
    """The SVM's kernel function, in doubles because RBF's distances suffer from cancellation."""

    def __init__(self, vectors: Floats, count: int, kernel: str, parameters: Floats) -> None:
        require_choice("kernel_type", kernel, ("LINEAR", "POLY", "RBF", "SIGMOID"))
        self._kernel = kernel
        self._vectors = split_rows("support_vectors", vectors, count).astype(FLOAT64).T
        self._squares = np.square(self._vectors).sum(0)
        self._parameters = sized("kernel_params", parameters or (0, 0, 0), 3, FLOAT64).tolist()

    def combine(self, x: Array, weigh: Callable[[Array], Array]) -> Array:
        """Apply `weigh` to the kernel matrix in blocks of rows, so that it is never held whole."""
        features, count = self._vectors.shape
        x = as_matrix(x, features).astype(FLOAT64, copy=False)
        step = max(_LEAST_BLOCK_ROWS, _BLOCK_VALUES // count)
        starts = range(0, max(len(x), 1), step)
        return np.concatenate([weigh(self._similarity(x[at : at + step])) for at in starts])

    def _similarity(self, x: Array) -> Array:
        gamma, offset, degree = self._parameters
        values: Array = x @ self._vectors
        if self._kernel == "RBF":
            distances = np.square(x).sum(1, keepdims=True) - 2 * values + self._squares
            distances[np.isinf(x).any(1) & ~np.isnan(x).any(1)] = np.inf
            values = np.exp(-gamma * distances)
        elif self._kernel == "POLY":
            values = (gamma * values + offset) ** degree
        elif self._kernel == "SIGMOID":
            values = np.tanh(gamma * values + offset)
        return values


def _intercept(rho: Floats) -> float:
    if not rho:
        raise ValueError("rho must hold the intercept, but is empty")
    return rho[0]


@prepared_ml_op(
    "SVMRegressor",
    infer=lambda call: Spec(FLOAT32, (row_count(call[0]), 1)),
    rows=before_last,
    flops=flop_rules.classical,
)
def svm_regressor(
    _: Array | None,
    /,
    *,
    coefficients: Floats,
    rho: Floats,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Floats = (),
) -> Callable[[Array], Array]:
    """Without support vectors it is a linear model. `one_class` gives 1 for an inlier, or -1."""
    finish, intercept = Regression(post_transform), _intercept(rho)
    if n_supports:
        vectors = _SupportVectors(support_vectors, n_supports, kernel_type, kernel_params)
        weights = sized("coefficients", coefficients, n_supports, FLOAT64)[:, None]

        def score(x: Array, /) -> Array:
            return vectors.combine(x, lambda values: values @ weights + intercept)
    else:
        score = affine(coefficients, [intercept], 1)
    if one_class:
        return lambda x: np.where(score(x) > 0, 1, -1).astype(FLOAT32)
    return lambda x: finish(score(x))


def _infer_classifier(call: Call) -> list[Spec]:
    labels = declared_labels(call)
    columns = len(labels)
    if any(call.attributes["vectors_per_class"]) and not call.attributes["prob_a"]:
        columns = max(2, columns * (columns - 1) // 2)
    return classifier_specs(row_count(call[0]), labels, columns)


@prepared_ml_op(
    "SVMClassifier", infer=_infer_classifier, rows=before_last, flops=flop_rules.classical
)
def svm_classifier(
    _: Array | None,
    /,
    *,
    coefficients: Floats,
    rho: Floats,
    classlabels_ints: Ints | None = None,
    classlabels_strings: Strings | None = None,
    kernel_params: Floats = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> Callable[[Array], tuple[Array, Array]]:
    """One-vs-one classification: the label is the class that wins the most pairs.

    The scores are the pairs' margins, or with `prob_a` the classes' probabilities.
    """
    labels = one_list(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    classes, finish = len(labels), Regression(post_transform)
    if not any(vectors_per_class):
        classify = Classification(labels, finish)
        score = affine(coefficients, [_intercept(rho)] * classes, classes)
        return lambda x: classify(score(x))
    if classes < 2 or len(vectors_per_class) != classes or min(vectors_per_class) < 0:
        raise ValueError(
            "it needs two classes or more, and in vectors_per_class a count for each; "
            f"got {classes} classes and the counts {list(vectors_per_class)}"
        )
    vectors = _SupportVectors(support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    pairwise = _OneVsOne(vectors_per_class, coefficients, rho)
    calibration = [
        sized(name, items, len(rho), FLOAT32)
        for name, items in {"prob_a": prob_a, "prob_b": prob_b}.items()
        if prob_a or prob_b
    ]

    def run(x: Array) -> tuple[Array, Array]:
        scores = margins = vectors.combine(x, pairwise.margins)
        if calibration:
            scores = pairwise.probabilities(margins.astype(FLOAT32), *calibration)
        elif classes == 2:
            scores = both_sides(margins, 0.5 if post_transform == "PROBIT" else 0.0)
        return labels.take(pairwise.winners(margins)), finish(scores)

    return run


class _OneVsOne:
    """A binary classifier for each pair of classes. A positive margin favours the first."""

    def __init__(self, vectors_per_class: Ints, coefficients: Floats, rho: Floats) -> None:
        self._classes = classes = len(vectors_per_class)
        self._intercepts = sized("rho", rho, classes * (classes - 1) // 2, FLOAT64)
        self._first, self._second = np.triu_indices(classes, 1)
        self._groups = [slice(*ends) for ends in pairwise([0, *accumulate(vectors_per_class)])]
        count = (classes - 1) * sum(vectors_per_class)
        # A vector has a weight against each class but its own.
        self._weights = sized("coefficients", coefficients, count, FLOAT64).reshape(classes - 1, -1)

    def margins(self, kernel_values: Array) -> Array:
        sums = np.stack([kernel_values[:, own] @ self._weights[:, own].T for own in self._groups])
        first, second = self._first, self._second
        result: Array = (sums[first, :, second - 1] + sums[second, :, first]).T + self._intercepts
        return result

    def winners(self, margins: Array) -> Array:
        rows, classes = len(margins), self._classes
        won = np.where(margins > 0, self._first, self._second) + classes * np.arange(rows)[:, None]
        wins = np.bincount(won.ravel(), minlength=rows * classes).reshape(rows, classes)
        return np.asarray(wins.argmax(1))

    def probabilities(self, margins: Array, slopes: Array, offsets: Array) -> Array:
        chances = sigmoid(-(margins * slopes + offsets)).T
        chances = chances.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        beats = np.zeros((self._classes, self._classes, len(margins)), FLOAT32)
        beats[self._first, self._second], beats[self._second, self._first] = chances, 1 - chances
        return _couple(beats).T


def _couple(beats: Array) -> Array:
    """The class probabilities p that best explain how likely each class is to beat each other.

    It minimizes p'Qp by coordinate descent, which is Wu, Lin and Weng's second method.
    The last axis is the rows, and each row stops by itself.
    """
    classes, _, rows = beats.shape
    q = -beats * beats.swapaxes(0, 1)
    q[np.diag_indices(classes)] = np.square(beats).sum(0)
    p = np.full((classes, rows), 1 / classes, FLOAT32)
    for _ in range(_MOST_SWEEPS):
        gradient = (q * p).sum(1)
        unsettled = np.abs(gradient - (p * gradient).sum(0)).max(0) >= _TOLERANCE / classes
        if not unsettled.any():
            break
        for i in range(classes):
            step = np.where(unsettled, ((p * gradient).sum(0) - gradient[i]) / q[i, i], 0)
            p[i] += step
            p /= 1 + step
            gradient = (gradient + step * q[i]) / (1 + step)
    return np.where(np.isnan(beats).any((0, 1)), np.nan, p)

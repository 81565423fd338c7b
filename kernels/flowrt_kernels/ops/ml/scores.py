"""The last step of every classical model: from raw scores to labels and probabilities."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.pointwise.activations import sigmoid
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec

# SOFTMAX_ZERO takes a smaller score for zero.
_NEGLIGIBLE = 1e-7


def _softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(1, keepdims=True))
    result: Array = powers / powers.sum(1, keepdims=True)
    return result


def _softmax_of_nonzero(scores: Array) -> Array:
    zero = np.abs(scores) <= _NEGLIGIBLE
    return np.where(zero, 0, _softmax(np.where(zero, -np.inf, scores)))


def _probit(scores: Array) -> Array:
    return np.asarray(import_whole("scipy.special").ndtri(scores))


# In the order in which TreeEnsemble numbers them.
TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": np.asarray,
    "SOFTMAX": _softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


@dataclass(frozen=True, eq=False)
class Regression:
    """Transforms a matrix of scores."""

    transform: str
    dtype: DType = FLOAT32

    def __post_init__(self) -> None:
        require_choice("post_transform", self.transform, TRANSFORMS)

    def __call__(self, scores: Array) -> Array:
        return TRANSFORMS[self.transform](scores).astype(self.dtype, copy=False)


@dataclass(frozen=True, eq=False)
class Classification:
    """Gives each row's best label and its transformed scores.

    With two labels there may be one score, that of the second. It wins above `boundary`, and
    the first's score mirrors it: `-s` about 0, or `1 - s` about a half.
    """

    labels: Array
    finish: Regression
    boundary: float = 0.0

    def __post_init__(self) -> None:
        if not self.labels.size:
            raise ValueError("it needs at least one class label")

    def __call__(self, scores: Array) -> tuple[Array, Array]:
        if scores.shape[1] == len(self.labels):
            return self.labels.take(scores.argmax(1)), self.finish(scores)
        winners = self.labels.take(scores[:, 0] > self.boundary)
        return winners, self.finish(both_sides(scores, self.boundary))


def both_sides(score: Array, boundary: float) -> Array:
    """A binary classifier's two columns: `score` mirrored about `boundary`, and `score`."""
    return np.concatenate((2 * boundary - score, score), axis=1)


def classifier_specs(rows: Dim, labels: Array, columns: Dim) -> list[Spec]:
    return [Spec(labels.dtype, (rows,)), Spec(FLOAT32, (rows, columns))]

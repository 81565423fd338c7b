"""The three tree ensemble operators, and the two halves that the CPU splits each of them into.

Hit rates are hints about speed, and change no result.
"""

from dataclasses import dataclass, replace

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.row_rules import before_last
from flowrt_kernels.ops.internal.portable import DOMAIN
from flowrt_kernels.ops.ml.domain import (
    Floats,
    Ints,
    Strings,
    one_list,
    prepared_ml_op,
    row_count,
    sized,
    working_dtype,
)
from flowrt_kernels.ops.ml.forest import AGGREGATES, Forest, require_width
from flowrt_kernels.ops.ml.scores import TRANSFORMS, Classification, Regression, classifier_specs
from flowrt_kernels.ops.ml.tree_tables import (
    read_indexed_nodes,
    read_named_nodes,
    reals,
    require_targets,
)
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec, Value


@dataclass(frozen=True)
class Ensemble:
    """The kernel of each of the operators."""

    forest: Forest
    head: Regression | Classification

    def __call__(self, x: Array) -> Value:
        return self.head(self.forest.scores(x))


def _infer_scores(call: Call) -> Spec:
    x, forest = call[0], call.attributes["forest"]
    dtype = None if x.dtype is None else working_dtype(x.dtype)
    return Spec(dtype, (row_count(x), len(forest.base)))


@op("ForestScores", domain=DOMAIN, infer=_infer_scores, rows=before_last)
def forest_scores(x: Array, /, *, forest: Forest) -> Array:
    return forest.scores(x)


def _infer_outputs(call: Call) -> Spec | list[Spec]:
    scores, head = call[0], call.attributes["head"]
    if isinstance(head, Classification):
        return classifier_specs(row_count(scores), head.labels, len(head.labels))
    return Spec(head.dtype, scores.shape)


@op("ForestOutputs", domain=DOMAIN, infer=_infer_outputs, rows=before_last)
def forest_outputs(scores: Array, /, *, head: Regression | Classification) -> Value:
    return head(scores)


def _check_width(call: Call) -> None:
    """Refuse a feature index past the input's declared width at load, not at the first run."""
    shape, features = call[0].shape, call.attributes["nodes_featureids"]
    if shape and isinstance(width := shape[-1], int) and max(features, default=0) >= width:
        nodes = zip(features, call.attributes["nodes_modes"], strict=False)
        read = [feature for feature, mode in nodes if str(mode) != "LEAF"]
        require_width(max(read, default=-1) + 1, width)


def _infer_regressor(call: Call) -> Spec:
    _check_width(call)
    return Spec(FLOAT32, (row_count(call[0]), require_targets(call.attributes["n_targets"])))


@prepared_ml_op("TreeEnsembleRegressor", infer=_infer_regressor, rows=before_last)
def tree_ensemble_regressor(
    _: Array | None,
    /,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    nodes_falsenodeids: Ints = (),
    nodes_featureids: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings = (),
    nodes_nodeids: Ints = (),
    nodes_treeids: Ints = (),
    nodes_truenodeids: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    target_ids: Ints = (),
    target_nodeids: Ints = (),
    target_treeids: Ints = (),
    target_weights: Floats = (),
    target_weights_as_tensor: Array | None = None,
) -> Ensemble:
    attributes = dict(locals())
    base = _base(reals(attributes, "base_values"), n_targets)
    forest = read_named_nodes(attributes, "target", aggregate_function, base)
    return Ensemble(forest, Regression(post_transform))


def _infer_classifier(call: Call) -> list[Spec]:
    _check_width(call)
    names = "classlabels_int64s", "classlabels_strings"
    labels = one_list(**{name: call.attributes[name] for name in names})
    return classifier_specs(row_count(call[0]), labels, len(labels))


@prepared_ml_op("TreeEnsembleClassifier", infer=_infer_classifier, rows=before_last)
def tree_ensemble_classifier(
    _: Array | None,
    /,
    *,
    base_values: Floats = (),
    base_values_as_tensor: Array | None = None,
    class_ids: Ints = (),
    class_nodeids: Ints = (),
    class_treeids: Ints = (),
    class_weights: Floats = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Ints | None = None,
    classlabels_strings: Strings | None = None,
    nodes_falsenodeids: Ints = (),
    nodes_featureids: Ints = (),
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings = (),
    nodes_nodeids: Ints = (),
    nodes_treeids: Ints = (),
    nodes_truenodeids: Ints = (),
    nodes_values: Floats = (),
    nodes_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
) -> Ensemble:
    """Converters write a binary classifier with votes for class 0 alone, and mean class 1's score.

    That score is a probability if no weight is negative and no transform makes one of it.
    Otherwise it is a margin.
    """
    attributes = dict(locals())
    labels = one_list(
        classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings
    )
    head = Classification(labels, Regression(post_transform))
    base, binary = reals(attributes, "base_values"), len(labels) == 2
    if binary and not any(class_ids):
        base = _base(base[:1] if len(base) == 2 else base, 1)
    else:
        base = _base(np.append(base, 0) if binary and len(base) == 1 else base, len(labels))
    forest = read_named_nodes(attributes, "class", "SUM", base)
    unsigned = not (forest.votes.weights < 0).any()
    if post_transform == "PROBIT" or (post_transform == "NONE" and unsigned):
        head = replace(head, boundary=0.5)
    return Ensemble(forest, head)


def _base(values: Array, count: int) -> Array:
    zeros = np.zeros(require_targets(count))
    return sized("base_values", values, count, zeros.dtype) if values.size else zeros


def _infer_ensemble(call: Call) -> Spec:
    _check_width(call)
    x, dtype = call[0], call.attributes["leaf_weights"].dtype
    if x.dtype is not None and x.dtype != dtype:
        raise ValueError(f"leaf_weights must have the input's type, got {dtype}")
    return Spec(dtype, (row_count(x), require_targets(call.attributes["n_targets"])))


@prepared_ml_op("TreeEnsemble", since=5, infer=_infer_ensemble, rows=before_last)
def tree_ensemble(
    _: Array | None,
    /,
    *,
    leaf_targetids: Ints,
    leaf_weights: Array,
    n_targets: int,
    nodes_falseleafs: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Ints,
    nodes_truenodeids: Ints,
    tree_roots: Ints,
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    post_transform: int = 0,
) -> Ensemble:
    attributes = dict(locals())
    require_choice("aggregate_function", aggregate_function, range(len(AGGREGATES)))
    require_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    forest = read_indexed_nodes(attributes, list(AGGREGATES)[aggregate_function])
    return Ensemble(forest, Regression(list(TRANSFORMS)[post_transform], leaf_weights.dtype))

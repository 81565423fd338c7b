"""The portable rewrites, in the order in which they run."""

from flowrt.graph import Graph
from flowrt.passes.driver import Rewrite, rewrite
from flowrt.passes.proposal import Rule
from flowrt.passes.rules import (
    activations,
    attention,
    attention_ops,
    cleanup,
    convolutions,
    float16,
    folding,
    layout,
    norms,
    quantized_weights,
    shapes,
    subgraphs,
    upgrades,
    vendor,
)

_TIDY = [
    quantized_weights.fold_dequantize,
    quantized_weights.fold_quantized_view,
    folding.fold_known_values,
    cleanup.remove_identity,
    cleanup.remove_cast,
    cleanup.remove_same_shape,
    cleanup.remove_neutral_element,
    cleanup.remove_constant_where,
    cleanup.remove_empty_parts,
    upgrades.remove_dropout,
    folding.fold_constants,
    subgraphs.inline_constant_if,
    subgraphs.trim_captures,
    layout.merge_transposes,
    layout.merge_reshapes,
    layout.transpose_in_place,
    shapes.fix_reshape_target,
    cleanup.merge_duplicates,
]

PIPELINE: list[list[Rule]] = [
    [float16.widen_float16],
    # Constant Reshape targets make most shape arithmetic dead, so later stages never visit it.
    [shapes.fix_reshape_target],
    # Canonicalize operators, and move Shape nodes off the intermediate values of patterns.
    [
        *_TIDY,
        shapes.collapse_size_arithmetic,
        upgrades.move_attributes_to_inputs,
        upgrades.upgrade_softmax,
        upgrades.cast_like_to_cast,
        vendor.standardize_gelu,
        vendor.standardize_rms_norm,
        vendor.standardize_skip_norm,
        vendor.standardize_matmul,
        vendor.standardize_gemm,
        vendor.standardize_conv,
        attention_ops.standardize_attention,
        attention_ops.standardize_self_attention,
        attention_ops.standardize_multi_head_attention,
    ],
    [
        norms.fuse_layer_norm,
        norms.fuse_rms_norm,
        activations.fuse_gelu,
        activations.fuse_swish,
        activations.fuse_hard_swish,
        attention.fuse_attention,
        convolutions.fold_batch_norm,
        convolutions.fold_channel_arithmetic,
        convolutions.fold_pad,
        *_TIDY,
        shapes.collapse_size_arithmetic,
    ],
]


def simplify(graph: Graph, disabled: frozenset[str] = frozenset()) -> list[Rewrite]:
    """Apply the portable rules to an inferred graph, in place, and say what they did."""
    return rewrite(graph, *PIPELINE, disabled=disabled)


def rule_names() -> list[str]:
    """The names that `disabled` may hold, in the pipeline's order."""
    return list(dict.fromkeys(rule.name for stage in PIPELINE for rule in stage))

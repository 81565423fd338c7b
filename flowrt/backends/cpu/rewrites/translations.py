"""The edits that the CPU makes even with ORT_DISABLE_ALL, so that nodes reach vector kernels.

None joins two nodes. Each computes a weight at load, or puts one node in a form that has a kernel.
"""

from flowrt.backends.cpu.lowerings.trees import split_tree_ensemble
from flowrt.backends.cpu.rewrites import (
    blocks,
    cached_attention,
    causal_conv,
    integer_conv,
    quantized,
)
from flowrt.backends.cpu.rewrites.qdq import movement, tables
from flowrt.passes.rules import attention_ops, folding, vendor

TRANSLATIONS = (
    folding.fold_constants,
    split_tree_ensemble,
    causal_conv.open_causal_conv,
    tables.tabulate_activation,
    movement.open_qlinear_choice,
    quantized.open_dynamic_product,
    quantized.open_integer_product,
    blocks.make_block_linear,
    blocks.decode_bnb4_weights,
    integer_conv.standardize_qlinear_conv,
    vendor.standardize_gelu,
    vendor.standardize_rms_norm,
    vendor.standardize_skip_norm,
    vendor.standardize_matmul,
    vendor.standardize_gemm,
    vendor.standardize_conv,
    attention_ops.standardize_attention,
    attention_ops.standardize_self_attention,
    attention_ops.standardize_multi_head_attention,
    *cached_attention.TRANSLATIONS,
)

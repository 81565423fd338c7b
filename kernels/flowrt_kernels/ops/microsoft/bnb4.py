"""MatMulBnb4: the weights of bitsandbytes, where four bits choose one of 16 fixed levels."""

from __future__ import annotations

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import before_last
from flowrt_kernels.ops.linalg.matrices import matmul, matmul_shape
from flowrt_kernels.ops.microsoft.blocks import check_block_size
from flowrt_kernels.ops.microsoft.domain import microsoft_op
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec

_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
# Quantiles of the normal distribution, scaled to end at -1 and 1.
_NF4_NEGATIVE = -1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036
_NF4_POSITIVE = 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1
LEVELS = {
    0: np.array([*_FP4_MAGNITUDES, *-_FP4_MAGNITUDES], FLOAT32),
    1: np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE], FLOAT32),
}


def check_bnb4(
    packed: Spec, absmax: Spec, K: int, N: int, block_size: int, quant_type: int
) -> None:
    require_choice("quant_type", quant_type, LEVELS)
    check_block_size(block_size)
    count, blocks = -(-N * K // 2), -(-N * K // block_size)
    if min(K, N) < 0 or packed.dtype != np.uint8 or packed.size != count:
        raise ValueError(f"B must hold {count} of uint8 for K={K} and N={N}, got {packed}")
    if absmax.size != blocks:
        raise ValueError(f"absmax must hold {blocks} numbers, got {absmax}")


def decode_bnb4(
    packed: Array, absmax: Array, *, K: int, N: int, block_size: int, quant_type: int
) -> Array:
    """The float32 matrix [N, K]. Blocks run on from row to row, and a byte's high half is first."""
    check_bnb4(Spec.of(packed), Spec.of(absmax), K, N, block_size, quant_type)
    count, levels = N * K, LEVELS[quant_type]
    pairs = np.stack([levels.repeat(16), np.tile(levels, 16)], axis=1)
    values: Array = pairs.take(packed, axis=0).ravel()[:count]
    values *= widen(absmax).repeat(min(block_size, count))[:count]
    return values.reshape(N, K)


def _infer(call: Call) -> Spec:
    k, n = call.attributes["K"], call.attributes["N"]
    weights = (k, n) if call.attributes["transB"] else (n, k)
    return Spec(call[0].dtype, matmul_shape(call[0].shape, weights))


@microsoft_op("MatMulBnb4", infer=_infer, prepared=True, rows=before_last, flops=flop_rules.matmul)
@weights_at(1, 2)
def matmul_bnb4(
    once: Once,
    a: Array,
    b: Array,
    absmax: Array,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,  # changes only how ONNX Runtime builds gradients
    transB: int = 1,
) -> Array:
    weights = once(
        lambda: decode_bnb4(b, absmax, K=K, N=N, block_size=block_size, quant_type=quant_type)
    )
    return narrow(matmul(widen(a), weights.T if transB else weights), a.dtype)

"""The fused form of a product with block-quantized weights."""

from collections.abc import Sequence

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.row_rules import aligned
from flowrt_kernels.ops.internal.fused import Params, linear
from flowrt_kernels.ops.internal.portable import internal_op
from flowrt_kernels.ops.linalg.matrices import matmul_shape
from flowrt_kernels.ops.microsoft.blocks import round_blocks
from flowrt_kernels.ops.quantization.packing import split_bytes
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def _infer_block_linear(call: Call) -> Spec:
    codes = call[1].shape
    return Spec(FLOAT32, codes and matmul_shape(call[0].shape, (call.attributes["K"], codes[0])))


@internal_op(
    "BlockLinear",
    infer=_infer_block_linear,
    prepared=True,
    rows=aligned(0, 3, core=1),
    flops=flop_rules.matmul,
)
@weights_at(1, 4, 5)
def block_linear(
    once: Once,
    x: Array,
    codes: Array,
    bias: Array | None = None,
    residual: Array | None = None,
    scales: Array | None = None,
    zeros: Array | None = None,
    /,
    *,
    K: int,
    bits: int,
    int8_rows: int = 0,
    levels: Sequence[float] = (),
    activation: str = "",
    activation_params: Params = (),
) -> Array:
    """As Linear, with MatMulNBits for the product.

    `codes` are [columns, blocks, bytes]. `scales` and `zeros` have one number for each block.
    Given `levels`, a code chooses one of those, as in MatMulBnb4, and there are no zero points.
    """

    def decode() -> Array:
        w = np.array(levels or range(2**bits), FLOAT32)[split_bytes(codes, bits)]
        if not levels:
            w -= 2 ** (bits - 1) if zeros is None else zeros[..., None]
        w *= 1 if scales is None else scales[..., None]
        return w.reshape(len(w), -1)[:, :K].T

    x = round_blocks(x, codes.shape[2] * 8 // bits) if int8_rows else x
    w = once(decode)
    return linear(x, w, bias, residual, activation=activation, activation_params=activation_params)

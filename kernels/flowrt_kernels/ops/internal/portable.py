"""Operators that no model holds: rewrites make them, and every device may rely on their meaning."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array, from_code
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.row_rules import aligned
from flowrt_kernels.ops.common.shape_rules import broadcast_shapes
from flowrt_kernels.ops.common.summation import long_product, plain_sum
from flowrt_kernels.registry import Call, op
from flowrt_kernels.sizes import Dim, Formula, Shape, Size
from flowrt_kernels.specs import Spec

DOMAIN = "flowrt"
internal_op = partial(op, domain=DOMAIN)


def _evaluate(formulas: Sequence[Formula], shapes: Sequence[Shape | None]) -> list[Dim]:
    def size_of(source: int, axis: int) -> Dim:
        shape = shapes[source]
        return sizes.unknown() if shape is None else shape[axis]

    return [sizes.interpret(formula, int, size_of, sizes.FUNCTIONS) for formula in formulas]


def _sizes_spec(call: Call) -> Spec:
    shapes = [call[index].shape for index in range(len(call.inputs))]
    dims = _evaluate(call.attributes["formulas"], shapes)
    dtype, shape = from_code(call.attributes["to"]), call.attributes["shape"]
    symbolic = any(isinstance(dim, Size) for dim in dims)
    content = np.array(dims, object) if symbolic else np.array(dims).astype(dtype)
    return Spec(dtype, shape, content.reshape(shape))


@internal_op("Sizes", infer=_sizes_spec, kind="shape")
def compute_sizes(
    *sources: Array, formulas: Sequence[Formula], shape: tuple[int, ...], to: int
) -> Array:
    """An integer tensor with one formula for each element. Only the sources' shapes are read."""
    dims = _evaluate(formulas, [source.shape for source in sources])
    return np.array(dims).astype(from_code(to), copy=False).reshape(shape)


def _attention_spec(call: Call) -> Spec:
    q, k, v = (call[index].shape for index in range(3))
    if q is None or k is None or v is None:
        return Spec(call[0].dtype)
    leading = broadcast_shapes(q[:-2], k[:-2], v[:-2])
    return Spec(call[0].dtype, None if leading is None else (*leading, q[-2], v[-1]))


@internal_op(
    "Attention", infer=_attention_spec, rows=aligned(0, 1, 2, 3, core=2), flops=flop_rules.attention
)
def attention(q: Array, k: Array, v: Array, bias: Array | None = None, /, *, scale: float) -> Array:
    """softmax(scale * q @ k^T + bias) @ v, on float32.

    q is [B,H,Sq,D], k [B,H,Sk,D] and v [B,H,Sk,Dv]; B and H broadcast as in MatMul. The bias
    broadcasts to the scores, [B,H,Sq,Sk]. A row of scores that are all -inf gives NaN.
    """
    scores = q @ k.swapaxes(-1, -2)
    scores *= np.float32(scale)
    if bias is not None:
        scores = scores + bias
    scores -= scores.max(axis=-1, keepdims=True, initial=-np.inf)
    np.exp(scores, out=scores)
    scores /= plain_sum(scores, (-1,))
    return long_product(scores, v)

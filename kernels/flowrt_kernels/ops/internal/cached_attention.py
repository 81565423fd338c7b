"""The one form that the CPU gives to every decoder's attention but GroupQueryAttention."""

from functools import partial

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.attention import core, standard
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.internal.fused import guarded_attention
from flowrt_kernels.ops.internal.portable import attention, internal_op
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec

# Which rows get weights of zero where Softmax gives NaN: none, those wholly masked, or all.
UNGUARDED, GUARD_MASKED, GUARD_ALL = range(3)


def _infer(call: Call) -> list[Spec]:
    specs = [Spec(call[0].dtype, (*core.dims_of(call[0], 4)[:3], core.dims_of(call[2], 4)[3]))]
    for new, past in ((call[1], call.optional(4)), (call[2], call.optional(5))):
        batch, heads, length, width = core.dims_of(new, 4)
        length += core.dims_of(past, 4)[2] if past else 0
        specs.append(Spec((past or new).dtype, (batch, heads, length, width)))
    return specs


@internal_op("CachedAttention", infer=_infer, flops=flop_rules.attention)
def cached_attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    lengths: Array | None = None,
    /,
    *,
    scale: float,
    guard: int = GUARD_MASKED,
    left: int = -1,
    right: int = -1,
    short_bias: int = 0,
    softcap: float = 0.0,
) -> tuple[Array, Array, Array]:
    """The standard's Attention on inputs of rank 4, in float32, with a cache that may be float16.

    The bias broadcasts along the keys, unless it is a `short_bias`, which hides those past its end.
    Any other `guard` than GUARD_MASKED means `flowrt.Attention`, with no window, cap or lengths.
    """
    if past_key is not None and past_value is not None:
        k, v = narrow(k, past_key.dtype), narrow(v, past_value.dtype)
    keys, values = core.extend_cache(past_key, past_value, k, v)
    if bias is not None and not short_bias:
        bias = np.broadcast_to(bias, (*bias.shape[:-1], keys.shape[2]))
    if guard == GUARD_MASKED:
        past = [None if x is None else widen(x) for x in (past_key, past_value)]
        attend = partial(standard.attention, left_window_size=left, right_window_size=right)
        y, *_ = attend(
            q, widen(k), widen(v), bias, past[0], past[1], lengths, scale=scale, softcap=softcap
        )
    else:
        k, v = (widen(x).repeat(q.shape[1] // k.shape[1], axis=1) for x in (keys, values))
        y = (guarded_attention if guard == GUARD_ALL else attention)(q, k, v, bias, scale=scale)
    return np.asarray(y), keys, values

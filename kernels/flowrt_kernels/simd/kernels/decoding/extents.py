"""Where each sample's tokens lie in its cache, worked out and checked as the model runs.

Extents are int64[batch, 2]: the position of the first query, which is where new tokens go, and the
number of keys that count. The other kernels trust them, so every check against a buffer is here.
"""

from flowrt_kernels.dtypes import INT64
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Int32s, Ints
from flowrt_kernels.simd.kernels.decoding.cache import Cache, CacheRows, cache_rows
from flowrt_kernels.simd.kernels.movement.copy import reshape
from flowrt_kernels.simd.runtime.tape import MAX_BYTES, Tape
from flowrt_kernels.simd.runtime.view import View


def whole_extents(
    tape: Tape,
    queries: int,
    keys: Cache,
    values: Cache,
    lengths: View | None = None,
    bias: View | None = None,
    short_bias: bool = False,
) -> View:
    """For new tokens that follow all of the past, or queries that end at each sample's `lengths`.

    A `short_bias` may end early, and hides the keys after it. Any other broadcasts to the keys.
    """
    batch = keys.present.shape[0]
    if lengths is not None and (lengths.shape != (batch,) or keys.past):
        raise ValueError(f"nonpad_kv_seqlen needs shape [{batch}] and no past, got {lengths}")
    extents = tape.empty((batch, 2), INT64)
    tape.call(
        _whole,
        batch,
        (cache_rows(tape, keys), cache_rows(tape, values), queries),
        (lengths, lengths.strides[0] if lengths else 0),
        (tape.length(bias, -1) if bias and bias.shape else None, short_bias, extents),
        work=batch,
        problem="keys and values must be of one length, to which a mask must broadcast",
    )
    return extents


@kernel
def _whole(
    lo: int,
    hi: int,
    thread: int,
    keys: CacheRows,
    values: CacheRows,
    queries: int,
    lengths: Ints,
    stride: int,
    bias_length: Ints,
    short_bias: bool,
    extents: Ints,
) -> bool:
    count = keys.capacity[0]
    if values.capacity[0] != count or values.held[0] != keys.held[0]:
        return True
    if bias_length and bias_length[0] != count:
        if bias_length[0] != 1 and not (short_bias and bias_length[0] < count):
            return True
        if short_bias:
            count = min(count, bias_length[0])
    for sample in range(lo, hi):
        start, end = keys.held[0], count
        if lengths:
            length = max(0, min(lengths[sample * stride], MAX_BYTES))
            start, end = length - queries, min(length, count)
        extents[2 * sample], extents[2 * sample + 1] = start, end
    return False


def counted_extents(
    tape: Tape,
    keys: Cache,
    values: Cache,
    last: View,
    bound: View,
    position_ids: View | None = None,
    bias: View | None = None,
) -> tuple[View, View]:
    """For GroupQueryAttention's `seqlens_k` and `total_sequence_length`. Also gives the positions.

    A first prompt may be padded on the right. It counts on from the first of `position_ids`.
    """
    batch, _, queries, _ = (keys.new or keys.present).shape
    if last.shape not in ((batch,), (batch, 1)):
        raise ValueError(f"seqlens_k must have shape [{batch}] or [{batch}, 1], got {last}")
    if bound.size != 1 or (position_ids and not position_ids.size and batch * queries):
        raise ValueError("total_sequence_length needs one element, and position_ids at least one")
    id_stride = -1
    if position_ids and position_ids.shape in ((batch, queries), (1, queries)):
        id_stride = queries if position_ids.shape[0] > 1 else 0
    ids = position_ids and reshape(tape, position_ids, (position_ids.size,))
    extents, positions = tape.empty((batch, 2), INT64), tape.empty((batch, queries), INT64)
    tape.call(
        _counted,
        batch,
        (cache_rows(tape, keys), cache_rows(tape, values), last, last.strides[0], bound),
        (ids, ids.strides[0] if ids else 0, id_stride),
        (tape.length(bias, -1) if bias and bias.shape else None, extents, positions),
        work=positions.size,
        problem="seqlens_k + 1 must be from 1 to total_sequence_length, which must cover the new "
        "tokens; the cache must hold the past tokens that it implies; and attention_bias and "
        "position_ids must cover all of them",
    )
    return extents, positions


@kernel
def _counted(
    lo: int,
    hi: int,
    thread: int,
    keys: CacheRows,
    values: CacheRows,
    last: Int32s,
    stride: int,
    bounds: Int32s,
    ids: Ints,
    id_step: int,
    id_stride: int,  # Negative if there is not an id for each token.
    bias_length: Ints,
    extents: Ints,
    positions: Ints,
) -> bool:
    queries, bound = keys.added, bounds[0]
    if not queries <= bound <= min(keys.capacity[0], values.capacity[0]):
        return True
    if bias_length and bias_length[0] != 1 and bias_length[0] < bound:
        return True
    if ids and id_stride < 0 and queries != bound:
        return True
    for sample in range(lo, hi):
        end = last[sample * stride] + 1
        start = max(0, end - queries)
        if not 1 <= end <= bound or start > min(keys.held[0], values.held[0]):
            return True
        extents[2 * sample], extents[2 * sample + 1] = start, end
        for token in range(queries):
            position = start + token
            if ids and queries == bound:
                position = ids[0] + token
            elif ids:
                position = ids[(sample * id_stride + token) * id_step]
            positions[sample * queries + token] = position
    return False

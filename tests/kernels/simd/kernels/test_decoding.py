"""A decoder's kernels against their NumPy twins."""

import numpy as np
import pytest

from flowrt_kernels.ops.attention.rotary import rotate as rotate_twin
from flowrt_kernels.ops.internal import cached_attention as twin
from flowrt_kernels.ops.microsoft.decoding import group_query_attention
from flowrt_kernels.ops.tensor.scatter import tensor_scatter as scatter_twin
from flowrt_kernels.simd.kernels.decoding.attention import cached_attention
from flowrt_kernels.simd.kernels.decoding.cache import Cache, checked
from flowrt_kernels.simd.kernels.decoding.extents import counted_extents, whole_extents
from flowrt_kernels.simd.kernels.decoding.masks import Scoring
from flowrt_kernels.simd.kernels.decoding.rotary import rotate
from flowrt_kernels.simd.kernels.decoding.scatter import tensor_scatter
from flowrt_kernels.simd.runtime.recording import KernelError
from tests.support import assert_match, normal


def cache(tape, past, new, length=None):
    if past is None:
        return checked(tape, Cache(new))
    shape = (*new.shape[:2], length or past.shape[2] + new.shape[2], new.shape[3])
    return checked(tape, Cache(tape.empty(shape, past.dtype), past, new))


def attend(tape, q, k, v, bias, past_k, past_v, lengths, short_bias=0, **scoring):
    keys, values = cache(tape, past_k, k), cache(tape, past_v, v)
    extents = whole_extents(tape, q.shape[2], keys, values, lengths, bias, short_bias)
    y = cached_attention(tape, q, keys, values, extents, Scoring(**scoring), bias)
    return y, keys.present, values.present


def check(run, *inputs, **options):
    with np.errstate(all="ignore"):
        expected = twin.cached_attention(*inputs, **options)
    assert_match(run(attend, *inputs, **options), expected, 2e-5)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def heads_of(batch, heads, tokens, width, seed):
    """Token by token, with gaps, as a packed projection gives them."""
    return normal(batch, tokens, heads, width + 3, seed=seed)[..., :width].swapaxes(1, 2)


@pytest.mark.parametrize("seed", range(120))
def test_attention_over_sizes_masks_and_types(run, seed):
    rng = np.random.default_rng(seed)
    batch, heads, group = pick(rng, 1, 2), pick(rng, 1, 2, 3), pick(rng, 1, 3, 4)
    queries, held = pick(rng, 1, 1, 1, 2, 4, 5, 37, 110), pick(rng, 0, 1, 17, 64, 300, 1100)
    depth, width = pick(rng, 1, 7, 16, 64, 80), pick(rng, 1, 9, 64, 100, 128)
    dtype, form = pick(rng, np.float32, np.float16), pick(rng, "past", "past", "buffer")
    added = queries if form == "past" else queries + held
    q = heads_of(batch, heads * group, queries, depth, 1)
    k, v = (heads_of(batch, heads, added, size, size + 1) for size in (depth, width))
    past, lengths = (
        [normal(batch, heads, held, n, seed=2).astype(dtype) for n in (depth, width)],
        None,
    )
    if form == "buffer":
        k, v, past = k.astype(dtype), v.astype(dtype), [None, None]
        lengths = rng.integers(-1, added + 3, batch)
    keys, short = queries + held, pick(rng, 0, 1)
    leading = [pick(rng, 1, n) for n in q.shape[:3]][pick(rng, 0, 0, 2, 3) :]
    bias = normal(*leading, pick(rng, keys, keys, 1, keys // 2 if short else keys), seed=3)
    bias[bias < -1] = -np.inf
    options = {"left": pick(rng, -1, -1, 0, 70), "right": pick(rng, -1, 0, 0, 3)}
    options |= {"softcap": pick(rng, 0.0, 0.0, 1.5), "scale": depth**-0.5, "short_bias": short}
    check(run, q, k, v, pick(rng, None, bias), *past, lengths, **options)


@pytest.mark.parametrize("queries", [2, 20])
@pytest.mark.parametrize("guard", [twin.UNGUARDED, twin.GUARD_MASKED, twin.GUARD_ALL])
def test_rows_without_valid_weights(run, guard, queries):
    q, (k, v), past = normal(1, 4, queries, 8), normal(2, 1, 2, queries, 8), normal(2, 1, 2, 300, 8)
    bias = normal(1, 4, queries, 300 + queries)
    bias[0, :2, 0] = -np.inf
    q[0, 1:3, 0, 0] = np.nan
    bias[0, 3, 1, 200] = np.inf
    past[1, 0, 0, 5, 2] = np.nan
    check(run, q, k, v, bias, *past, None, scale=1.0, guard=guard)


def test_scores_that_rise_far_from_span_to_span(run):
    past = normal(2, 1, 1, 2000, 4)
    bias = np.linspace(-3000, 0, 2001, dtype=np.float32)
    check(run, *normal(3, 1, 1, 1, 4), bias, *past, None, scale=1.0)
    check(run, *normal(3, 1, 1, 1, 4), bias[::-1], *past, None, scale=1.0)


def counted(tape, q, k, v, past_k, past_v, last, bound, sinks, length, left):
    keys, values = cache(tape, past_k, k, length), cache(tape, past_v, v, length)
    extents, _ = counted_extents(tape, keys, values, last, bound)
    y = cached_attention(tape, q, keys, values, extents, Scoring(0.3, 0.0, left, 0), None, sinks)
    return y, keys.present, values.present


def merged(x):
    return x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1)


@pytest.mark.parametrize("window", [-1, 40])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    ("queries", "totals", "held"),
    [(1, [1, 200], 199), (1, [3, 150], 400), (50, [20, 50], 0), (60, [60, 190], 250)],
)
def test_samples_of_different_lengths(run, queries, totals, held, dtype, window):
    q, k, v = (heads_of(2, heads, queries, 24, seed) for seed, heads in enumerate((6, 2, 2)))
    past, sinks = normal(2, 2, 2, held, 24).astype(dtype), normal(6)
    lengths = np.int32(totals) - 1, np.array(max(totals), np.int32)
    expected = group_query_attention(
        *map(merged, (q, k, v)),
        *past,
        *lengths,
        *[None] * 4,
        sinks,
        num_heads=6,
        kv_num_heads=2,
        scale=0.3,
        local_window_size=window,
    )
    y, *presents = run(counted, q, k, v, *past, *lengths, sinks, max(held, *totals), window - 1)
    assert_match([merged(y), *presents], expected, 2e-5)


@pytest.mark.parametrize(
    ("last", "bound", "room"), [(-1, 6, 6), (6, 6, 6), (6, 7, 7), (5, 7, 6), (2**31 - 1, 6, 6)]
)
def test_lengths_are_checked_against_the_buffer(run, last, bound, room):
    lengths = np.int32([last]), np.array(bound, np.int32)
    with pytest.raises(KernelError, match="seqlens_k"):
        run(counted, *normal(3, 1, 1, 1, 8), *normal(2, 1, 1, 5, 8), *lengths, None, room, -1)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("features", "pairs"), [(2, 1), (64, 32), (45, 19), (80, 8)])
def test_rotation(run, features, pairs, interleaved):
    x, (cos, sin) = heads_of(2, 3, 5, features, 0), normal(2, 9, pairs + 1)[..., 1:]
    ids = np.random.default_rng(0).integers(9, size=(5, 2)).T
    for given, rows in ((ids, ids), (ids[:1], ids[:1]), (np.array(4), np.arange(4, 9)[None])):
        expected = rotate_twin(x, cos[rows], sin[rows], interleaved=interleaved, width=2 * pairs)
        results = (
            run(rotate, x, cos, sin, given, interleaved),
            run(rotate, x, cos[rows], sin[rows], None, interleaved),
        )
        assert_match(results, [expected, expected], 1e-6)


@pytest.mark.parametrize("first", [-1, 5, 2**63 - 1])
def test_a_position_outside_the_tables_fails(run, first):
    with pytest.raises(KernelError, match="out of range for the 9 rows"):
        run(rotate, normal(1, 1, 5, 4), *normal(2, 9, 2), np.array(first), False)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("axis", [1, 2, -1])
@pytest.mark.parametrize(
    ("mode", "starts"), [("linear", None), ("linear", [4, 1]), ("circular", [-1, 19])]
)
def test_scatter(run, mode, starts, axis, dtype):
    buffer = (9 * normal(2, 7, 7, 7)).astype(dtype)
    update, starts = buffer.take([6, 0, 3], axis)[::-1], starts and np.array(starts)
    result = run(tensor_scatter, buffer, update, starts, axis, mode == "circular", False)
    assert_match([result], [scatter_twin(buffer, update, starts, axis=axis, mode=mode)], 0)


@pytest.mark.parametrize("start", [-1, 5, 2**63 - 1])
def test_a_scatter_outside_the_buffer_fails(run, start):
    with pytest.raises(KernelError, match="do not fit a cache of 7"):
        run(tensor_scatter, normal(2, 7, 3), normal(2, 3, 3), np.array([0, start]), 1, False, False)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e35])
@pytest.mark.parametrize(("queries", "padding"), [(1, 0), (150, 0), (150, 70), (3, 500)])
def test_a_causal_mask_given_as_a_bias(run, queries, padding, hidden):
    """A query whose keys are all padding has no later keys to skip: it attends to them equally."""
    q, (k, v), past = normal(1, 2, queries, 8), normal(2, 1, 1, queries, 8), normal(2, 1, 1, 40, 8)
    keys = np.arange(40 + queries)
    shown = (keys <= keys[40:, None]) & (keys >= padding)
    bias = np.where(shown, np.float32(0), np.float32(hidden))
    check(run, q, k, v, bias, *past, None, scale=1.0, guard=twin.UNGUARDED)

"""The vector kernel of `flowrt.PagedAttention`, against its NumPy one and against Attention."""

import numpy as np
import pytest

import flowrt
from flowrt_kernels.ops.attention import standard
from flowrt_kernels.ops.internal.paged_attention import PAGE, paged_attention
from flowrt_kernels.simd.kernels.decoding import paged
from flowrt_kernels.simd.kernels.decoding.masks import Scoring
from flowrt_kernels.simd.runtime.recording import KernelError
from flowrt_kernels.simd.runtime.tape import Tape
from tests.support import assert_match, normal, options, parse

OFFSET = 48


def vector(*arrays, scale, threads=2, **scoring):
    """It writes to the pages."""
    tape = Tape()
    views = [None if x is None else tape.input(x.shape, x.dtype) for x in arrays]
    y = paged.paged_attention(
        tape, *views[:6], Scoring(scale, **scoring), *views[6:], offset=OFFSET
    )
    return tape.finish([y]).run([x for x in arrays if x is not None], threads)[0]


def operands(starts, added, heads=2, group=3, depth=20, width=72):
    batch = len(starts)
    q, k = normal(batch, heads * group, added, depth), normal(batch, heads, added, depth, seed=1)
    tables = np.random.default_rng(0).permutation(4 * batch).reshape(batch, 4)
    pages = normal(4 * batch, OFFSET + heads * (depth + width) * PAGE)
    return [q, k, normal(batch, heads, added, width, seed=2), pages, tables, np.array(starts)]


@pytest.mark.parametrize("added", [1, 5, 70])
@pytest.mark.parametrize("extra", ["none", "bias", "row bias", "sinks"])
@pytest.mark.parametrize("scoring", [{}, {"right": 0}, {"left": 66, "right": 0, "softcap": 2.0}])
def test_it_matches_numpy(added, extra, scoring):
    given, bias = operands([0, 63, 64, 150], added), None
    if "bias" in extra:
        bias = normal(4, 1, added, 150 + added) if extra == "bias" else normal(6, 1, 1)
        bias[bias < -1] = -np.inf
    given += bias, normal(6) if extra == "sinks" else None
    wanted, pages = paged_attention(*given, offset=OFFSET, scale=0.3, **scoring)
    assert_match([vector(*given, scale=0.3, **scoring)], [wanted], 1e-5)
    np.testing.assert_array_equal(given[3], pages)


def test_chunks_give_causal_attention_to_the_last_bit_and_stale_pages_are_not_read():
    q, k, v, pages, tables, _ = operands([0], 200, depth=64, width=64)
    wanted = standard.attention(q, k, v, is_causal=1, scale=0.1)[0]
    results = []
    for ends in ([200], [1, 2, 63, 65, 66, 199, 200]):
        pages[:], parts = np.nan, []
        for start, end in zip([0, *ends], ends, strict=False):
            chunk = [np.ascontiguousarray(x[:, :, start:end]) for x in (q, k, v)]
            parts.append(vector(*chunk, pages, tables, np.array([start]), scale=0.1, right=0))
        results.append(np.concatenate(parts, axis=2))
    np.testing.assert_array_equal(*results)
    assert_match(results[:1], [wanted], 1e-5)


@pytest.mark.parametrize(("start", "page"), [(-1, 0), (4 * PAGE, 0), (2**62, 0), (0, 4), (0, -1)])
def test_tokens_outside_the_pages_are_refused(start, page):
    given = operands([start], 1)
    given[4][0, 0] = page
    with pytest.raises(KernelError, match="must list pages"):
        vector(*given, scale=1.0)


def test_a_short_bias_is_refused():
    with pytest.raises(KernelError, match="a bias cover them"):
        vector(*operands([9], 1), normal(1, 9), scale=1.0)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("between", "in_place"), [("y = Neg(x)", True), ("y = Neg(half)", False)])
def test_writers_may_pass_one_buffer_on_unless_another_node_reads_it(between, in_place, optimize):
    """As the layers of a decoder do with its pages."""
    model = parse(
        "g (float[1,4,8] cache, float[1,1,8] x, int64[1] a, int64[1] b) => (new, y) {"
        f"half = TensorScatter(cache, x, a) {between} new = TensorScatter(half, x, b) }}",
        24,
    )
    cache = normal(1, 4, 8)
    feeds = {"cache": cache, "x": normal(1, 1, 8), "a": np.array([1]), "b": np.array([3])}
    with flowrt.InferenceSession(model, options(optimize)) as session:
        wanted = session.run(None, feeds)
        results = session._run(None, feeds, None, {"new": cache})
    assert_match(results, wanted)
    assert (results[0] is cache) == in_place

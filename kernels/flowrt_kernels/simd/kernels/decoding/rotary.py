"""Rotary position embedding: pairs of a head's features turn by position-dependent angles."""

from typing import NamedTuple

from flowrt_kernels.simd.compiler.kernel import inline, kernel
from flowrt_kernels.simd.compiler.language import LANES, Floats, Ints, load, store
from flowrt_kernels.simd.kernels.movement.copy import with_dense_rows
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


class _Table(NamedTuple):
    start: Floats
    batch_stride: int
    row_stride: int


class _Positions(NamedTuple):
    """A token's row of a table is its item here, or 0 if this is null, plus `step * token`."""

    start: Ints
    batch_stride: int
    token_stride: int
    step: int
    rows: int


def rotate(
    tape: Tape, x: View, cos: View, sin: View, positions: View | None, interleaved: bool
) -> View:
    """Turn the first features of [batch, heads, tokens, features]: two for each cosine.

    `positions` is [batch or 1, tokens], or a scalar for the first token, and picks rows of `cos`
    and `sin`. Without it they are [batch or 1, tokens, pairs].
    """
    batch, heads, tokens, features = x.shape
    for_tokens = (batch, tokens), (1, tokens)
    if cos.ndim != (2 if positions else 3) or cos.ndim != sin.ndim:
        raise ValueError(f"the cosines and sines have the wrong rank: {cos} and {sin}")
    pairs, rows = cos.shape[-1], min(cos.shape[-2], sin.shape[-2])
    if sin.shape[-1] != pairs or 2 * pairs > features:
        raise ValueError(f"the rotated width must be at most {features}, got {cos} and {sin}")
    shapes = [positions.shape or (1, tokens)] if positions else [cos.shape[:2], sin.shape[:2]]
    if any(shape not in for_tokens for shape in shapes):
        raise ValueError(f"each token of {x} needs an angle, got {positions or cos}")
    tables = [with_dense_rows(tape, t).broadcast_to((batch, *t.shape[-2:])) for t in (cos, sin)]
    strides = positions.broadcast_to((batch, tokens)).strides if positions else (0, 0)
    x, result = with_dense_rows(tape, x), tape.empty(x.shape, order=(0, 2, 1, 3))
    tape.call(
        _rotate,
        batch * tokens,
        (x, x.strides[:3], result, (heads, tokens, features), pairs, interleaved),
        *[(table, table.strides[:2]) for table in tables],
        (positions, strides, int(not (positions and positions.shape)), rows),
        work=x.size,
        problem=f"a position is out of range for the {rows} rows of cos_cache and sin_cache",
    )
    return result


@kernel
def _rotate(
    lo: int,
    hi: int,
    thread: int,
    x: Floats,
    strides: tuple[int, int, int],
    y: Floats,
    sizes: tuple[int, int, int],
    pairs: int,
    interleaved: bool,
    cos: _Table,
    sin: _Table,
    positions: _Positions,
) -> bool:
    heads, tokens, features = sizes
    for job in range(lo, hi):
        sample, token = job // tokens, job % tokens
        row = token * positions.step
        if positions.start:
            row += positions.start[sample * positions.batch_stride + token * positions.token_stride]
        if not 0 <= row < positions.rows:
            return True
        c = cos.start + sample * cos.batch_stride + row * cos.row_stride
        s = sin.start + sample * sin.batch_stride + row * sin.row_stride
        for head in range(heads):
            source = x + sample * strides[0] + head * strides[1] + token * strides[2]
            target = y + (job * heads + head) * features
            if interleaved:
                _turn_neighbours(source, c, s, target, pairs)
            else:
                _turn_halves(source, c, s, target, pairs)
            for at in range(2 * pairs, features, LANES):
                store(target + at, load(source + at, features - at), features - at)
    return False


@inline
def _turn_halves(x: Floats, cos: Floats, sin: Floats, y: Floats, pairs: int) -> None:
    for at in range(0, pairs, LANES):
        count = pairs - at
        a, b = load(x + at, count), load(x + pairs + at, count)
        c, s = load(cos + at, count), load(sin + at, count)
        store(y + at, a * c - b * s, count)
        store(y + pairs + at, a * s + b * c, count)


@inline
def _turn_neighbours(x: Floats, cos: Floats, sin: Floats, y: Floats, pairs: int) -> None:
    """LLVM vectorizes this loop."""
    for i in range(pairs):
        a, b, c, s = x[2 * i], x[2 * i + 1], cos[i], sin[i]
        y[2 * i], y[2 * i + 1] = a * c - b * s, a * s + b * c

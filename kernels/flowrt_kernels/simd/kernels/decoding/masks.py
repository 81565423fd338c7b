"""Which keys a query sees: those in its window that its bias does not hide."""

import math
from typing import NamedTuple

from flowrt_kernels.ops.internal.cached_attention import GUARD_MASKED
from flowrt_kernels.simd.compiler.kernel import inline
from flowrt_kernels.simd.compiler.language import LANES, Floats, Ints, largest, load, select
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.runtime.tape import MAX_BYTES, Argument, Tape
from flowrt_kernels.simd.runtime.view import View

# Models hide a key with minus infinity or the lowest float32. Beside a key with a bias above
# `_SHOWN`, one at or below `_HIDDEN` gets a weight of exactly zero, unless scores near overflow.
_HIDDEN, _SHOWN = -1e38, -1e30


class Scoring(NamedTuple):
    """A query sees `left` keys before its own position and `right` after it. -1 is no bound."""

    scale: float
    softcap: float = 0.0
    left: int = -1
    right: int = -1
    guard: int = GUARD_MASKED


class Bias(NamedTuple):
    """A query's terms, which may be null. Their `length` is 1 or covers the keys."""

    start: Floats
    length: Ints


def bounded(scoring: Scoring) -> Scoring:
    """For kernels, where no bound is a very wide one."""
    left, right = (MAX_BYTES if n < 0 else min(n, MAX_BYTES) for n in (scoring.left, scoring.right))
    return scoring._replace(left=left, right=right)


def bias_rows(tape: Tape, bias: View | None, q: View) -> Argument:
    """A `Bias`, and its strides for sample, head and token. They count rows, which may grow."""
    if bias is None:
        return None, None, (0, 0, 0)
    batch, heads, queries = sizes = (1, 1, 1, *bias.shape[:-1])[-3:]
    if bias.ndim > 4 or any(n not in (1, m) for n, m in zip(sizes, q.shape, strict=False)):
        raise ValueError(f"a mask must broadcast to {list(q.shape[:3])} by the keys, got {bias}")
    strides = heads * queries * (batch > 1), queries * (heads > 1), int(queries > 1)
    dense = contiguous(tape, bias)
    return dense, tape.length(bias, -1) if bias.shape else tape.table([1]), strides


@inline
def bias_row(bias: Bias, row: int) -> Bias:
    return Bias(bias.start + row * bias.length[0], bias.length) if bias.start else bias


@inline
def window(scoring: Scoring, position: int, length: int) -> tuple[int, int]:
    """The first key that a query may see, and the end of those that it may."""
    end = max(0, min(length, position + scoring.right + 1))
    return min(end, max(0, position - scoring.left)), end


@inline
def unhidden_end(bias: Bias, seen: tuple[int, int]) -> int:
    """The end of a query's window, less the last keys if its bias hides them."""
    first, end = seen
    if not bias.start or bias.length[0] == 1:
        return end
    while end - first > LANES:
        terms = load(bias.start + end - LANES)
        if largest(select(terms <= _HIDDEN, 0.0, 1.0)) > 0:
            return end if largest(select(terms > _SHOWN, 1.0, 0.0)) > 0 else seen[1]
        end -= LANES
    shown = load(bias.start + first, end - first, _HIDDEN) > _SHOWN
    return end if largest(select(shown, 1.0, 0.0)) > 0 else seen[1]


@inline
def is_masked(bias: Bias, seen: tuple[int, int]) -> bool:
    """Whether the bias is minus infinity in all of a query's window."""
    if not bias.start:
        return False
    shown = 0
    for key in range(seen[0], seen[1]):
        shown += bias.start[min(key, bias.length[0] - 1)] != -math.inf
    return shown == 0

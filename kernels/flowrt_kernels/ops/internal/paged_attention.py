"""Attention over a cache of pages, which lets sequences of any lengths share one buffer."""

from math import prod

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.attention import core
from flowrt_kernels.ops.internal.portable import internal_op
from flowrt_kernels.registry import Call, Shapes
from flowrt_kernels.specs import Spec

PAGE = 64
"""The tokens in a page. One head's keys and values then take about as much as the L1 cache."""


def keys_and_values(
    pages: Array, offset: int, heads: int, depth: int, width: int
) -> tuple[Array, Array]:
    """Views of one layer's part, as [pages, heads, depth, PAGE] and [pages, heads, PAGE, width]."""
    count, size = len(pages), (depth + width) * PAGE
    own = pages[:, offset : offset + heads * size].reshape(count, heads, size)
    keys, values = np.split(own, [depth * PAGE], axis=2)
    return keys.reshape(count, heads, depth, PAGE), values.reshape(count, heads, PAGE, width)


def _infer(call: Call) -> list[Spec]:
    shape = *core.dims_of(call[0], 4)[:3], core.dims_of(call[2], 4)[3]
    return [Spec(call[0].dtype, shape), Spec(call[3].dtype, call[3].shape)]


def _flops(node: Shapes) -> int:
    """Shapes do not say how many of a table's pages are in use, so all of them count."""
    keys = node.input(4)[-1] * PAGE
    return 2 * prod(node.output[:-1]) * keys * (node.input(0)[-1] + node.output[-1])


@internal_op("PagedAttention", infer=_infer, flops=_flops, in_place={3: 1})
def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    pages: Array,
    tables: Array,
    starts: Array,
    bias: Array | None = None,
    sinks: Array | None = None,
    /,
    *,
    scale: float,
    offset: int = 0,
    left: int = -1,
    right: int = -1,
    softcap: float = 0.0,
    overwrite: tuple[int, ...] = (),
) -> tuple[Array, Array]:
    """Write each sample's new keys and values after its first `starts` tokens, and attend to all.

    q, k and v are [batch, heads, tokens, width]. A row of `tables` lists a sample's pages in order.
    `pages` is [pages, floats]. This node's part of a page starts at `offset`, so that layers can
    share the buffer. `bias` is padded on the left, so its last column is each sample's last token.
    """
    pages = pages if overwrite else pages.copy()
    heads, added, depth = k.shape[1:]
    keys, values = keys_and_values(pages, offset, heads, depth, v.shape[3])
    results = np.empty((*q.shape[:3], v.shape[3]), q.dtype)
    for sample, start in enumerate(starts.tolist()):
        index, place = np.divmod(np.arange(start + added), PAGE)
        page = tables[sample, index]
        if start < 0 or (page < 0).any():
            raise IndexError("a start or a page number is negative")
        keys[page[start:], :, :, place[start:]] = k[sample].swapaxes(0, 1)
        values[page[start:], :, place[start:]] = v[sample].swapaxes(0, 1)
        terms = None
        if bias is not None:
            terms = np.broadcast_to(bias, (*q.shape[:3], bias.shape[-1]))[sample, ..., -len(page) :]
        hidden = core.outside_window(start, added, len(page), left=left, right=right)
        own = [x.swapaxes(0, 1)[None] for x in (keys[page, :, :, place], values[page, :, place])]
        scoring = core.Scoring(scale, softcap, terms, (hidden,), sinks)
        results[sample] = core.attend(q[sample][None], own[0], own[1], scoring)[0][0]
    return results, pages

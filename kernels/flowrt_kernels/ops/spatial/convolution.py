"""Convolutions of any rank, as matrix products over patches that are unfolded a block at a time."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import integers, listed_dims, require_choice, require_shape
from flowrt_kernels.ops.common.precision import widen
from flowrt_kernels.ops.common.row_rules import leading
from flowrt_kernels.ops.common.shape_rules import unknown_shape
from flowrt_kernels.ops.spatial.windows import Ints, Window, WindowGrid, per_axis, tiles
from flowrt_kernels.registry import Call, op
from flowrt_kernels.sizes import Dim, Shape
from flowrt_kernels.specs import Spec

# Elements unfolded at once: 4 MB of float32 stays in a shared L3 cache and keeps BLAS efficient.
_BLOCK = 1 << 20


def blocks(shape: Sequence[int], cost: int) -> Iterator[tuple[slice, ...]]:
    """Tile `shape`, leading axes first, where each element needs `cost` temporary elements."""
    tile: list[int] = []
    for size in reversed(shape):
        tile.insert(0, max(1, min(size, _BLOCK // max(cost, 1))))
        cost *= max(size, 1)
    return tiles(shape, tile)


def check_filters(x: Shape, w: Shape, group: int, *, transposed: bool = False) -> None:
    """Refuse an input and weights that cannot go together. Sizes may be symbolic."""
    if len(x) < 3 or len(x) != len(w):
        raise ValueError(
            f"the input and the weights must have one rank, at least 3; got {len(x)} and {len(w)}"
        )
    if group < 1 or (isinstance(w[0], int) and w[0] % group):
        raise ValueError(f"group must divide the weights' first size, {w[0]}; got {group}")
    channels = w[0] if transposed else w[1] * group
    if isinstance(channels, int) and isinstance(x[1], int) and channels != x[1]:
        raise ValueError(f"the weights need {channels} input channels (group={group}), got {x[1]}")


def kernel_of(w: Array, kernel_shape: Ints | None) -> Ints:
    kernel: Ints = w.shape[2:]
    if kernel_shape and kernel_shape != kernel:
        raise ValueError(f"kernel_shape is {list(kernel_shape)} but the weights' is {list(kernel)}")
    return kernel


def add_bias(y: Array, bias: Array | None) -> Array:
    """Add one value per channel, in place."""
    if bias is not None:
        require_shape(bias, "the bias", y.shape[1:2])
        y += widen(bias).reshape(bias.shape + (1,) * (y.ndim - 2))
    return y


def _operands(call: Call, w: Spec, transposed: bool) -> tuple[Shape, Shape, Window | None] | None:
    """The input's and the weights' shapes if either rank is known, and the window if it is."""
    x_shape = unknown_shape(w.rank) if call[0].shape is None else call[0].shape
    w_shape = unknown_shape(call[0].rank) if w.shape is None else w.shape
    if x_shape is None or w_shape is None:
        return None
    check_filters(x_shape, w_shape, call.attributes["group"], transposed=transposed)
    kernel = Spec(shape=w_shape[2:]).static_shape or call.attributes["kernel_shape"]
    return x_shape, w_shape, Window.from_attributes(call.attributes, kernel) if kernel else None


def conv_shape(call: Call, weights: int = 1) -> Shape | None:
    """The result's shape for any operator with Conv's attributes; `weights` is an input's index."""
    operands = _operands(call, call[weights], transposed=False)
    if operands is None:
        return None
    x, w, window = operands
    spatial = window.output_shape(x[2:]) if window else [sizes.unknown() for _ in x[2:]]
    return (x[0], w[0], *spatial)


def infer_conv(call: Call) -> Spec:
    return Spec(call[0].dtype, conv_shape(call))


@op("Conv", infer=infer_conv, rows=leading(0), flops=flop_rules.conv)
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    check_filters(x.shape, w.shape, group)
    window = Window.of(kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    y = _correlate(widen(x), widen(w), window, group)
    return add_bias(y, bias).astype(x.dtype, copy=False)


def _correlate(x: Array, w: Array, window: Window, group: int) -> Array:
    grid = window.place(x.shape[2:])
    output = grid.output
    if 0 in output and 0 not in x.shape[2:]:
        raise window.too_large_for(x.shape[2:])
    batch, filters, depth, row = len(x), len(w), math.prod(w.shape[1:]), math.prod(output[1:])
    patches = window.unfold(x, grid)
    patches = patches.reshape(batch, group, w.shape[1], *patches.shape[2:])
    matrices = w.reshape(group, filters // group, depth)
    y = np.empty((batch, group, filters // group, output[0] * row), x.dtype)
    whole_filter = (slice(None),) * (w.ndim - 1)
    for images, groups, rows in blocks((batch, group, output[0]), depth * row):
        target = y[images, groups, :, rows.start * row : rows.stop * row]
        # Contiguous, because BLAS cannot read a view whose rows overlap.
        columns = np.ascontiguousarray(patches[(images, groups, *whole_filter, rows)])
        columns = columns.reshape(*target.shape[:2], depth, target.shape[3])
        np.matmul(matrices[groups], columns, out=target)
    return y.reshape(batch, filters, *output)


def spatial_part(output_shape: Ints | None, rank: int) -> Ints | None:
    """Some exporters put the batch and channel sizes in `output_shape` too."""
    return output_shape[2:] if output_shape and len(output_shape) == rank else output_shape


def _infer_conv_transpose(call: Call) -> Spec:
    operands = _operands(call, call[1], transposed=True)
    if operands is None:
        return Spec(call[0].dtype)
    x, w, window = operands
    spatial: Sequence[Dim]
    if given := spatial_part(call.attributes["output_shape"], len(x)):
        spatial = per_axis("output_shape", given, len(x) - 2, least=0)
    elif window:
        spatial = window.transposed_shape(x[2:], call.attributes["output_padding"])
    else:
        spatial = [sizes.unknown() for _ in x[2:]]
    return Spec(call[0].dtype, (x[0], w[1] * call.attributes["group"], *spatial))


@op("ConvTranspose", infer=_infer_conv_transpose, rows=leading(0), flops=flop_rules.conv_transpose)
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    check_filters(x.shape, w.shape, group, transposed=True)
    window = Window.of(kernel_of(w, kernel_shape), strides, dilations, pads, auto_pad)
    wanted = spatial_part(output_shape, x.ndim)
    grid = window.place_transposed(x.shape[2:], output_padding, wanted)
    y = _spread(widen(x), widen(w), window, grid, group)
    return add_bias(y, bias).astype(x.dtype, copy=False)


def _spread(x: Array, w: Array, window: Window, grid: WindowGrid, group: int) -> Array:
    batch, channels, *shape = x.shape
    depth, row = math.prod(w.shape[1:]), math.prod(shape[1:])
    matrices = w.reshape(group, channels // group, depth).swapaxes(1, 2)
    cells = x.reshape(batch, group, channels // group, shape[0] * row)
    total = _Accumulator((batch, group, w.shape[1]), window, shape, grid, x.dtype)
    for images, groups, rows in blocks((batch, group, shape[0]), depth * row):
        part = cells[images, groups, :, rows.start * row : rows.stop * row]
        # With one channel a group the product is an outer one, which matmul does without BLAS.
        columns = matrices[groups] * part if channels == group else matrices[groups] @ part
        patches = columns.reshape(*part.shape[:2], *w.shape[1:], rows.stop - rows.start, *shape[1:])
        total.add(patches, (images, groups), rows.start)
    return np.ascontiguousarray(total.kept).reshape(batch, group * w.shape[1], *grid.output)


class _Accumulator:
    """A padded buffer that patches are added into. `kept` is the part left after cropping."""

    def __init__(
        self, lead: Ints, window: Window, counts: Sequence[int], grid: WindowGrid, dtype: DType
    ) -> None:
        self._window, self._placement = window, grid
        before, _, output = grid
        kept: tuple[slice, ...] = (slice(None),) * len(lead)
        kept += tuple(slice(b, b + size) for b, size in zip(before, output, strict=True))
        shape = window.padded_shape(output, before, counts)
        # Room for every window makes adding quick, unless nearly all of it would be cropped.
        gaps = window.mostly_gaps(output, before, counts)
        self._full = None if gaps else np.zeros(lead + shape, dtype)
        self.kept = np.zeros(lead + output, dtype) if self._full is None else self._full[kept]

    def add(self, patches: Array, lead: tuple[slice, ...] = (), first_row: int = 0) -> None:
        """`patches` are the windows from `first_row` on, of the images that `lead` picks."""
        window, (before, _, output) = self._window, self._placement
        skipped = first_row * window.strides[0]
        if self._full is not None:
            rows = (slice(skipped, None),) + (slice(None),) * (window.rank - 1)
            window.add_patches(self._full[lead][(..., *rows)], patches)
            return
        counts = patches.shape[-window.rank :]
        for places, cells in window.taps(output, (before[0] - skipped, *before[1:]), counts):
            self.kept[lead][cells] += patches[places]


def _infer_col2im(call: Call) -> Spec:
    x, spatial, block = call[0], listed_dims(call[1]), call[2]
    if spatial is None:
        return Spec(x.dtype)
    if x.shape is None or x.rank != 3:
        return Spec(x.dtype, (sizes.unknown(), sizes.unknown(), *spatial))
    taps = 0 if block.constant is None else math.prod(block.constant.ravel().tolist())
    return Spec(x.dtype, (x.shape[0], x.shape[1] // taps if taps else sizes.unknown(), *spatial))


@op("Col2Im", since=18, infer=_infer_col2im, rows=leading(0))
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    /,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    window = Window.of(tuple(integers(block_shape, "block_shape")), strides, dilations, pads)
    image = per_axis(
        "image_shape", tuple(integers(image_shape, "image_shape")), window.rank, least=0
    )
    before, after, counts = window.place(image)
    taps, places = math.prod(window.kernel), math.prod(counts)
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != places:
        raise ValueError(f"the input must have shape [N, C*{taps}, {places}], got {list(x.shape)}")
    lead = (len(x), x.shape[1] // taps)
    patches = widen(x).reshape(lead + window.kernel + counts)
    total = _Accumulator(lead, window, counts, WindowGrid(before, after, image), patches.dtype)
    total.add(patches)
    return total.kept.astype(x.dtype, copy=False)


def _infer_causal_conv(call: Call) -> list[Spec]:
    x, w = call[0], call[1]
    batch, channels, length = (
        x.shape if x.shape and x.rank == 3 else [sizes.unknown() for _ in range(3)]
    )
    taps = w.shape[-1] if w.shape else sizes.unknown()
    history = (taps - 1) * call.attributes["dilation"]
    return [Spec(x.dtype, (batch, channels, size)) for size in (length, history)]


@op(
    "CausalConvWithState",
    since=27,
    infer=_infer_causal_conv,
    rows=leading(0, 3),
    flops=flop_rules.conv,
)
def causal_conv_with_state(
    x: Array,
    w: Array,
    bias: Array | None = None,
    past: Array | None = None,
    /,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    require_choice("activation", activation, ("none", "silu", "swish"))
    if x.ndim != 3 or w.ndim != 3 or w.shape[:2] != (x.shape[1], 1):
        raise ValueError("the input must have shape [B, C, L] and the weights [C, 1, K]")
    window = Window.of(w.shape[2:], None, (dilation,))
    state_shape = (*x.shape[:2], window.spans[0] - 1)
    if past is None:
        past = np.zeros(state_shape, x.dtype)
    require_shape(past, "past_state", state_shape)
    samples = np.concatenate([past, x], axis=2)
    patches = window.patches(widen(samples), x.shape[2:])
    y = add_bias(np.einsum("bckl,ck->bcl", patches, widen(w[:, 0])), bias)
    if activation != "none":
        y /= 1 + np.exp(-y)
    return y.astype(x.dtype, copy=False), samples[:, :, x.shape[2] :].copy()

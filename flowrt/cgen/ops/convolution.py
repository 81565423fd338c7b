"""Convolutions of any rank. Results are stored channels-last, as a strided view."""

from flowrt.cgen.elements import wide
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.formulas import epilogue
from flowrt.cgen.ops.windows import channels_last, patches, scattered, slide
from flowrt.cgen.products import contract
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Tensor, constant
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.ops.spatial.convolution import check_filters, spatial_part
from flowrt_kernels.ops.spatial.windows import Window


def per_channel(values: Tensor, rank: int) -> Tensor:
    """One value, or one for each channel, lined up with an image of this rank."""
    return values.reshape() if values.size == 1 else values.unsqueeze(rank - 2)


def convolve(
    emit: Emitter, op: Op, x: Tensor, w: Tensor, finish: str, /, **operands: Operand
) -> Tensor:
    """`finish` of each window's sum. The operands broadcast to the result."""
    window = Window.from_attributes(op.attributes, w.shape[2:])
    result = emit.empty(op.shape, op.dtype, channels_last(x.rank))
    windows = patches(emit, x, window, 0, channels_last(x.rank))
    _filter(emit, result, windows, w, op["group"], finish, operands)
    return result


def _filter(
    emit: Emitter,
    result: Tensor,
    windows: Tensor,
    w: Tensor,
    groups: int,
    finish: str,
    operands: dict[str, Operand],
) -> None:
    """The product's axes are [batch, *cells, group, filter] and the summed [*kernel, channel]."""
    if not result.size:
        return
    (filters, channels, *kernel), rank = w.shape, w.rank - 2
    each = filters // groups
    a = windows.reshape(windows.shape[0], groups, 1, channels, *windows.shape[2:])
    a = a.move((1, 2, 3), (rank + 1, rank + 2, -1))
    b = w.move(1, -1).reshape(*(1,) * (rank + 1), groups, each, *kernel, channels)
    # With few filters in a group, as when depthwise, vectors run across the groups.
    axes = (rank + 1, rank + 2) if each < min(groups, 4) else (0, 0)

    def arranged(image: Tensor) -> Tensor:
        last = image.broadcast_to(result.shape).move(1, -1)
        return last.reshape(*last.shape[:-1], groups, each).swap(*axes)

    given = {name: arranged(v) if isinstance(v, Tensor) else v for name, v in operands.items()}
    contract(emit, arranged(result), a.swap(*axes), b.swap(*axes), finish, **given)


@lowers("Conv", "flowrt.FusedConv")
def conv(
    emit: Emitter,
    op: Op,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    finish, operands = epilogue(op, bias=bias and per_channel(bias, x.rank), residual=residual)
    return convolve(emit, op, x, w, finish, **operands)


@lowers("CausalConvWithState")
def causal_conv(
    emit: Emitter,
    op: Op,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    past: Tensor | None = None,
) -> list[Tensor]:
    require_choice("activation", op["activation"], ("none", "silu", "swish"))
    window, (batch, channels, length) = Window.of(w.shape[2:], None, (op["dilation"],)), x.shape
    state = (past or constant(0, x.dtype)).broadcast_to((batch, channels, window.spans[0] - 1))
    samples, result = emit.concatenate([state, x], 2), emit.empty(x.shape, x.dtype)
    finish = "total + bias" if op["activation"] == "none" else "swish(total + bias, 1)"
    operands: dict[str, Operand] = {"bias": per_channel(bias, x.rank) if bias else 0}
    _filter(emit, result, slide(samples, window, (length,)), w, channels, finish, operands)
    return [result, samples[:, :, length:]]


@lowers("ConvTranspose")
def conv_transpose(
    emit: Emitter, op: Op, x: Tensor, w: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Each cell's product with the whole kernel, added into the cells that it covers."""
    groups, rank, counts = op["group"], x.rank - 2, x.shape[2:]
    check_filters(x.shape, w.shape, groups, transposed=True)
    window = Window.from_attributes(op.attributes, w.shape[2:])
    wanted = spatial_part(op["output_shape"], x.rank)
    placement = window.place_transposed(counts, op["output_padding"], wanted)
    before, _, output = placement
    gaps = window.mostly_gaps(output, before, counts)
    kept = [slice(n) if gaps else slice(b, b + n) for b, n in zip(before, output, strict=True)]
    spatial = [n + 1 for n in output] if gaps else window.padded_shape(output, before, counts)
    padded = emit.empty((*op.shape[:2], *spatial), wide(op.dtype), channels_last(x.rank))
    emit.assign(padded, "x", x=per_channel(bias, x.rank) if bias else 0.0)
    if x.size and w.size:
        channels, each = w.shape[0] // groups, w.shape[1]
        a = x.move(1, -1).reshape(x.shape[0], *counts, *(1,) * rank, groups, 1, channels)
        b = w.reshape(groups, channels, each, *window.kernel).move((0, 2, 1), (-3, -2, -1))
        partial = emit.empty((x.shape[0], *counts, *window.kernel, groups, each), padded.dtype)
        contract(emit, partial, a, b[*[None] * (rank + 1)], "total")
        lines = window.lines(output, before, counts)
        covered = scattered(padded, lines) if gaps else slide(padded, window, counts)
        partial = partial.reshape(*partial.shape[:-2], groups * each).move(-1, 1)
        emit.assign(covered, "a + b", a=covered, b=partial)
    return emit.cast(padded[:, :, *kept], op.dtype)

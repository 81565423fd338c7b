"""Weights of a few bits with a scale for each block, as language models store them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType
from flowrt_kernels.ops.attention.rotary import rows_at
from flowrt_kernels.ops.common import flop_rules
from flowrt_kernels.ops.common.operands import replaced, require_shape
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import before_last, rank_of
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.linalg.matrices import matmul, matmul_shape
from flowrt_kernels.ops.microsoft.domain import infer_as, microsoft_op, refuse
from flowrt_kernels.ops.microsoft.fused import with_bias
from flowrt_kernels.ops.quantization.packing import split_bytes
from flowrt_kernels.ops.quantization.quantize import centered
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.registry import BatchAxis, Call
from flowrt_kernels.specs import Spec


def _shaped(x: Array, name: str, *shape: int) -> Array:
    """A weight, scale or zero point in its full shape, since older exporters flatten them."""
    if x.size != math.prod(shape):
        require_shape(x, name, shape)
    return x.reshape(shape)


def per_byte(bits: int) -> int:
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, got {bits}")
    return 8 // bits


def check_block_size(block_size: int) -> None:
    if block_size < 16 or block_size.bit_count() != 1:
        raise ValueError(f"block_size must be a power of two from 16 up, got {block_size}")


def decode_rows(
    codes: Array, scales: Array, zeros: Array | None, groups: Array | None, bits: int
) -> Array:
    """From codes [rows, blocks, block size] to floats [rows, blocks * block size]."""
    rows, blocks, block_size = codes.shape
    scales = widen(_shaped(scales, "scales", rows, blocks))
    if zeros is None:
        zeros = np.broadcast_to(np.float32(2 ** (bits - 1)), scales.shape)
    elif zeros.dtype == np.uint8:
        packed = _shaped(zeros, "zero_points", rows, -(-blocks * bits // 8))
        zeros = split_bytes(packed, bits)[:, :blocks]
    else:
        zeros = _shaped(zeros, "zero_points", rows, blocks)
    if groups is None:
        values = centered(codes, zeros[..., None])
        values *= scales[..., None]
        return values.reshape(rows, blocks * block_size)
    codes = codes.reshape(rows, blocks * block_size)[:, : len(groups)]
    values = centered(codes, rows_at(zeros.T, groups, "the blocks").T)
    values *= scales[:, groups]
    return values


def has_int8_rows(accuracy_level: int, block_size: int, zero_type: DType | None) -> bool:
    """Whether MatMulNBits rounds its input, which it does where a block's sum is then an int32."""
    whole_zeros = zero_type is None or zero_type == np.uint8
    return accuracy_level == 4 and whole_zeros and block_size <= 2**16


def round_blocks(x: Array, size: int) -> Array:
    """Round each block of a row to int8 codes times a scale, which makes its largest code 127.

    A block with a NaN or an infinity becomes all NaN.
    """
    depth = x.shape[-1]
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, depth, size), axis=-1)
    peaks = np.where(np.isfinite(peaks), peaks, np.nan)[..., np.arange(depth) // size]
    return np.rint(x / np.where(peaks > 0, peaks, 1) * 127) * (peaks / 127)


def _infer_matmul_nbits(call: Call) -> Spec:
    weights = call.attributes["K"], call.attributes["N"]
    return Spec(call[0].dtype, matmul_shape(call[0].shape, weights))


@microsoft_op(
    "MatMulNBits",
    infer=_infer_matmul_nbits,
    prepared=True,
    rows=before_last,
    flops=flop_rules.matmul,
)
@weights_at(1, 2, 3, 4)
def matmul_nbits(
    once: Once,
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,  # the least precision allowed: 4 is int8, and the rest get float32
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Array:
    def decode() -> Array:
        refuse(weight_prepacked=weight_prepacked)
        check_block_size(block_size)
        blocks = -(-K // block_size)
        require_shape(g_idx, "g_idx", (K,), (blocks * block_size,))
        codes = split_bytes(_shaped(b, "B", N, blocks, block_size // per_byte(bits)), bits)
        return decode_rows(codes, scales, zero_points, g_idx, bits)[:, :K].T

    if b.size:
        x, w = widen(a), once(decode)
        zero_type = None if zero_points is None else zero_points.dtype
        rounds = g_idx is None and has_int8_rows(accuracy_level, block_size, zero_type)
        y = matmul(round_blocks(x, block_size) if rounds and x.ndim else x, w)
    else:  # Empty weights stand for a projection that is left out.
        y = np.zeros((*a.shape[:-1], N), FLOAT32)
    return narrow(with_bias(y, None if bias is None else widen(bias)), a.dtype)


def _infer_gather(call: Call) -> Spec:
    data, bits = call[0], call.attributes["bits"]
    shape = None if data.dtype is None else data.shape
    if shape and data.dtype == np.uint8:
        shape = (*shape[:-1], shape[-1] * per_byte(bits))
    gathered = infer_as("Gather", [Spec(shape=shape), call[1]], axis=call.attributes["gather_axis"])
    return Spec(call[2].dtype, gathered.shape)


def _gather_rows(call: Call) -> Iterator[BatchAxis]:
    first = normalize_axis(call.attributes["gather_axis"], rank_of(call))
    return (BatchAxis({1: axis}, first + axis) for axis in range(rank_of(call, 1)))


@microsoft_op("GatherBlockQuantized", infer=_infer_gather, rows=_gather_rows)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    /,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Only what is gathered gets decoded. An index out of range gives zeros."""
    axis, blocked = normalize_axis(gather_axis, data.ndim), normalize_axis(quantize_axis, data.ndim)
    packed = data.dtype == np.uint8
    shape = (*data.shape[:-1], data.shape[-1] * per_byte(bits)) if packed else data.shape
    if packed and bits < 8 and (axis == data.ndim - 1 or blocked != data.ndim - 1):
        raise ValueError(
            "packed codes must be quantized along the last axis, and not gathered on it"
        )
    block_size = block_size or shape[blocked]
    if block_size < 1:
        raise ValueError(f"block_size must not be negative, got {block_size}")
    block_of = np.arange(shape[blocked]) // block_size
    blocks = replaced(shape, blocked, -(-shape[blocked] // block_size))
    valid = (indices.ravel() >= -shape[axis]) & (indices.ravel() < shape[axis])
    chosen = np.where(valid, indices.ravel(), 0) % shape[axis]

    def lookup(parameter: Array, name: str, in_bytes: bool = False) -> Array:
        if in_bytes:
            require_shape(parameter, name, (*blocks[:-1], -(-blocks[-1] * bits // 8)))
        else:
            parameter = _expanded(parameter, name, blocks, blocked)
        if axis == blocked:
            return parameter[(slice(None),) * axis + (block_of[chosen],)]
        rows = parameter[(slice(None),) * axis + (chosen,)]
        return (split_bytes(rows, bits) if in_bytes else rows).take(block_of, blocked)

    codes = data.take(chosen, axis)
    zeros = np.asarray(2 ** (bits - 1)) if packed else None
    if zero_points is not None:
        zeros = lookup(zero_points, "zero_points", in_bytes=packed and bits < 8)
    values = centered(split_bytes(codes, bits) if packed else codes, zeros)
    values *= widen(lookup(scales, "scales"))
    values[(slice(None),) * axis + (~valid,)] = 0
    return narrow(values.reshape(replaced(shape, axis, *indices.shape)), scales.dtype)


def _expanded(parameter: Array, name: str, blocks: tuple[int, ...], blocked: int) -> Array:
    """A parameter may be shared along any axis but the quantized one."""
    sizes = enumerate(zip(parameter.shape, blocks, strict=False))
    if parameter.ndim != len(blocks) or any(
        size != wanted and (size != 1 or axis == blocked) for axis, (size, wanted) in sizes
    ):
        require_shape(parameter, name, blocks)
    return np.broadcast_to(parameter, blocks)

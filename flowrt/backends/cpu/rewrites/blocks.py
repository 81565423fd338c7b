"""Bring block-quantized weights, however a model stores them, into the one form that is packed."""

import math
from dataclasses import replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from flowrt.backends.cpu.lowerings.registry import Refusal
from flowrt.graph import Graph, Node, Weight
from flowrt.passes import Builder, Declined, Proposal, Replace, rule
from flowrt.passes.matching import all_float32
from flowrt.passes.rules.epilogues import BLOCK_LINEAR
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.microsoft.blocks import has_int8_rows
from flowrt_kernels.ops.microsoft.bnb4 import LEVELS, check_bnb4, decode_bnb4
from flowrt_kernels.ops.quantization.packing import split_bytes
from flowrt_kernels.ops.quantization.quantize import UINT8

NBITS, BNB4 = "com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4"
_INT4, _UINT4 = np.dtype(ml_dtypes.int4), np.dtype(ml_dtypes.uint4)


class BlockWeights(NamedTuple):
    """As BlockLinear takes them. Tied weights have equal keys, and so are packed once."""

    codes: Weight
    scales: Weight
    zeros: Weight | None
    depth: int
    bits: int
    levels: tuple[float, ...] = ()


@rule(NBITS, BNB4)
def make_block_linear(graph: Graph, node: Node) -> Proposal:
    try:
        codes, scales, zeros, depth, bits, levels = product_weights(graph, node)
    except Refusal as refusal:
        return Declined(str(refusal))
    level, size = node.attributes.get("accuracy_level", 0), node.attribute("block_size")
    build = Builder(graph, node)
    fused = build.add(
        BLOCK_LINEAR,
        *(node.inputs[0], build.constant(codes), node.input(5), ""),
        *(build.constant(scales), build.constant(zeros) if zeros else ""),
        K=depth,
        bits=bits,
        int8_rows=int(has_int8_rows(level, size, zeros.dtype if zeros else None)),
        levels=levels,
    )
    return build.replace([node], fused)


@rule(BLOCK_LINEAR)
def round_block_rows(graph: Graph, node: Node) -> Proposal:
    """For `precision="int8"`, which counts as `accuracy_level` 4."""
    if node.attribute("int8_rows") or node.attribute("levels"):
        return None
    size = graph.constants[node.inputs[1]].shape[2] * 8 // node.attribute("bits")
    if not has_int8_rows(4, size, graph.spec(node.input(5)).dtype):
        return None
    return Replace([node], [replace(node, attributes={**node.attributes, "int8_rows": 1})])


@rule(BNB4)
def decode_bnb4_weights(graph: Graph, node: Node) -> Proposal:
    """Weights that `make_block_linear` declines are held in float32, for a plain MatMul."""
    x, *stored = node.inputs
    if not all_float32(graph, [x]) or not all(value in graph.constants for value in stored):
        return None
    layout = {name: node.attribute(name) for name in ("K", "N", "block_size", "quant_type")}
    packed, peaks = (graph.constants[value] for value in stored)
    try:
        check_bnb4(packed.spec, peaks.spec, **layout)
    except ValueError as error:
        return Declined(str(error))
    axes = (1, 0) if node.attribute("transB") else (0, 1)
    matrix = Weight.derived(
        f"bnb4 {layout} {axes}",
        lambda *arrays: decode_bnb4(*arrays, **layout).transpose(axes),
        *(packed, peaks),
        dtype=FLOAT32,
        shape=tuple(layout["NK"[axis]] for axis in axes),
    )
    build = Builder(graph, node)
    return build.replace([node], build.add("MatMul", x, build.constant(matrix)))


def product_weights(graph: Graph, node: Node) -> BlockWeights:
    """It raises `Refusal` if the vector kernels cannot take the node."""
    _require(all_float32(graph, [node.inputs[0], node.input(5)]), "it is not in float32")
    _require(graph.spec(node.inputs[1]).dtype == UINT8, "its weights are not uint8")
    return (_nbits_weights if node.op == NBITS else _bnb4_weights)(graph, node)


def _nbits_weights(graph: Graph, node: Node) -> BlockWeights:
    depth, columns, size, bits = map(node.attribute, ("K", "N", "block_size", "bits"))
    codes, scales, zeros = _constants(graph, node, 1, 2, 3)
    _require(not node.input(4), "it has group indices")
    _require(not node.attribute("weight_prepacked"), "its weights are packed for another runtime")
    bias_fits = not node.input(5) or graph.spec(node.inputs[5]).shape == (columns,)
    _require(bias_fits, "its bias is not a row")
    shape = _block_shape(columns, depth, size, bits)
    fits = (codes.size, scales.size) == (math.prod(shape), columns * shape[1])
    _require(fits, "its weights or scales do not fit K and N")
    zeros = zeros and _zero_points(zeros, shape[:2], bits)
    return BlockWeights(codes.reshaped(shape), scales.reshaped(shape[:2]), zeros, depth, bits)


def _bnb4_weights(graph: Graph, node: Node) -> BlockWeights:
    """Its blocks run on from one column to the next, so they are cut into parts that do not."""
    depth, columns, size, kind = map(node.attribute, ("K", "N", "block_size", "quant_type"))
    stored, peaks, _ = _constants(graph, node, 1, 2, 3)
    _require(node.attribute("transB"), "its transB is 0")
    _require(kind in LEVELS, "its quant_type is not 0 or 1")
    _require(depth % 16 == 0, "its K is not a multiple of 16")
    _require(size > 0 and size.bit_count() == 1, "its block_size is not a power of two")
    part = math.gcd(depth, size)
    shape = _block_shape(columns, depth, part, 4)
    fits = (stored.size, peaks.size) == (math.prod(shape), -(-columns * depth // size))
    _require(fits, "its weights or scales do not fit K and N")
    codes = Weight.derived(
        "swap halves", lambda b: b >> 4 | b << 4, stored.reshaped(shape), dtype=UINT8, shape=shape
    )
    scales = Weight.derived(
        f"repeat {size // part}",
        lambda s: s.ravel()[np.arange(columns * shape[1]) * part // size].reshape(shape[:2]),
        peaks,
        dtype=peaks.dtype,
        shape=shape[:2],
    )
    return BlockWeights(codes, scales, None, depth, 4, tuple(LEVELS[kind].tolist()))


def table_weights(graph: Graph, node: Node) -> BlockWeights:
    """As `product_weights`, for a GatherBlockQuantized, whose rows are a product's columns."""
    size, bits = node.attribute("block_size"), node.attribute("bits")
    table, scales, zeros = _constants(graph, node, 0, 2, 3)
    gathered, quantized = node.attribute("gather_axis"), node.attribute("quantize_axis")
    by_rows = gathered in (0, -2) and quantized in (1, -1)
    _require(len(table.shape) == 2 and by_rows, "it does not take whole rows of a matrix")
    _require(table.dtype in (UINT8, _INT4, _UINT4), f"its table is {table.dtype}")
    _require(not zeros or zeros.dtype == table.dtype, "its zero points are of another type")
    (rows, width), in_bytes = table.shape, table.dtype == UINT8
    bits = bits if in_bytes else 4
    depth = width * 8 // max(bits, 1) if in_bytes else width
    shape = _block_shape(rows, depth, size, bits)
    _require(scales.shape == shape[:2], "it does not have a scale for each block")
    zeros_shape = rows, -(-shape[1] * bits // 8) if in_bytes else shape[1]
    _require(not zeros or zeros.shape == zeros_shape, "its zero points have the wrong shape")
    if in_bytes:
        zeros = zeros and _zero_points(zeros, shape[:2], bits)
    elif zeros:
        zeros = Weight.derived("unsigned", _unsigned, zeros, dtype=UINT8, shape=zeros.shape)
    elif table.dtype == _UINT4:
        zeros = Weight.derived(
            "zeros", lambda: np.zeros(shape[:2], UINT8), dtype=UINT8, shape=shape[:2]
        )

    def in_blocks(given: Array) -> Array:
        length = shape[1] * (shape[2] if in_bytes else size)
        codes = np.pad(given if in_bytes else _unsigned(given), ((0, 0), (0, length - width)))
        return (codes if in_bytes else codes[:, ::2] | codes[:, 1::2] << 4).reshape(shape)

    if in_bytes and depth % size == 0:
        return BlockWeights(table.reshaped(shape), scales, zeros, depth, bits)
    codes = Weight.derived("blocks", in_blocks, table, dtype=UINT8, shape=shape)
    return BlockWeights(codes, scales, zeros, depth, bits)


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def _constants(
    graph: Graph, node: Node, codes: int, scales: int, zeros: int
) -> tuple[Weight, Weight, Weight | None]:
    names = [*map(node.input, (codes, scales, zeros))]
    _require(all(n in graph.constants for n in names if n), "its weights are not constant")
    _require(all_float32(graph, names[1:2]), "its scales are not float32")
    return graph.constants[names[0]], graph.constants[names[1]], graph.constants.get(names[2])


def _block_shape(columns: int, depth: int, size: int, bits: int) -> tuple[int, int, int]:
    _require(bits in (2, 4, 8), f"its weights have {bits} bits, not 2, 4 or 8")
    _require(size >= 16 and size.bit_count() == 1, "its block_size is not 16, 32, 64 or so on")
    _require(min(columns, depth) >= 1, "its weights are empty")
    return columns, -(-depth // size), size * bits // 8


def _zero_points(stored: Weight, shape: tuple[int, int], bits: int) -> Weight:
    """One for each column and block. As uint8, a column's are stored `bits` each."""
    (columns, blocks), in_bytes = shape, stored.dtype == UINT8
    _require(in_bytes or stored.dtype == np.float32, f"its zero points are {stored.dtype}")
    length = -(-blocks * bits // 8) if in_bytes else blocks
    _require(stored.size == columns * length, "its zero points have the wrong size")
    rows = stored.reshaped((columns, length))
    if not in_bytes:
        return rows
    return Weight.derived(
        f"split {bits}", lambda z: split_bytes(z, bits)[:, :blocks], rows, dtype=UINT8, shape=shape
    )


def _unsigned(codes: Array) -> Array:
    """4-bit codes as bytes. Signed ones move up by 8, as their zero points do."""
    return (codes.astype(np.int8) + np.int8(8 if codes.dtype == _INT4 else 0)).view(UINT8)

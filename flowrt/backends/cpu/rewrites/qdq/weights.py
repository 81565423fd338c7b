"""Weights that are quantized while the activations are not stay as small as they are stored."""

import ml_dtypes
import numpy as np

from flowrt.graph import Graph, Node, Weight
from flowrt.graph.weights import Quantized
from flowrt.passes import Builder, Proposal, rule
from flowrt.passes.matching import is_float32
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.ops.quantization.quantize import UINT8

# MatMulNBits has a scale for each block. One for each column is repeated for blocks of this size.
_BLOCK_SIZE = 128


@rule("Gather")
def gather_codes(graph: Graph, node: Node) -> Proposal:
    """Only the rows of an embedding that are looked up are dequantized."""
    table = graph.constants.get(node.inputs[0])
    form = table and table.quantized
    if not form or form.block_size or form.codes.dtype.kind not in "iu" or node.attribute("axis"):
        return None
    build = Builder(graph, node)
    rows = build.add("Gather", build.constant(form.codes), node.inputs[1])
    if form.axis is None:
        parameters = map(build.constant, (form.scale, form.zero))
        return build.replace([node], build.add("DequantizeLinear", rows, *parameters), main=rows)

    def spread(weight: Weight) -> str:
        shape = weight.shape + (1,) * (len(form.codes.shape) - 1 - (form.axis or 0))
        value = build.constant(weight.read().reshape(shape), FLOAT32)
        return value if form.axis else build.add("Gather", value, node.inputs[1])

    centered = build.add("Sub", build.add("Cast", rows, to=1), spread(form.zero))
    return build.replace([node], build.add("Mul", centered, spread(form.scale)), main=rows)


@rule("MatMul", "Gemm")
def make_block_product(graph: Graph, node: Node) -> Proposal:
    get, weight = node.attributes.get, graph.constants.get(node.inputs[1])
    if not (weight and weight.quantized and weight.size and len(weight.shape) == 2):
        return None
    if get("transA") or get("alpha", 1) != 1 or get("beta", 1) != 1:
        return None
    form = (weight if get("transB") else weight.transposed((1, 0))).quantized
    if form is None or not is_float32(graph, node.inputs[0]):
        return None
    (columns, depth), size = form.codes.shape, form.block_size or _BLOCK_SIZE
    if size < 16 or size.bit_count() != 1 or form.axis not in (None, 1 if form.block_size else 0):
        return None
    if node.op == "Gemm" and graph.spec(node.inputs[0]).rank != 2:
        return None
    if node.input(2) and graph.spec(node.inputs[2]).shape != (columns,):
        return None
    build, bits = Builder(graph, node), ml_dtypes.iinfo(form.codes.dtype).bits
    inputs = node.inputs[0], *map(build.constant, _in_blocks(form, size, bits)), "", node.input(2)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": size}
    return build.replace([node], build.add("com.microsoft.MatMulNBits", *inputs, **sizes))


def _in_blocks(form: Quantized, size: int, bits: int) -> list[Weight]:
    """The codes, scales and zero points of a matrix [columns, depth], as MatMulNBits has them."""
    columns, depth = form.codes.shape
    blocks, per_byte = -(-depth // size), 8 // bits

    def packed(codes: Array, length: int) -> Array:
        unsigned = np.zeros((columns, length * per_byte), UINT8)
        unsigned[:, : codes.shape[1]] = codes.astype(np.int16) - ml_dtypes.iinfo(codes.dtype).min
        return unsigned if bits == 8 else unsigned[:, ::2] | unsigned[:, 1::2] << 4

    def per_block(values: Array) -> Array:
        return np.broadcast_to(values.reshape(columns if values.ndim else 1, -1), (columns, blocks))

    stored, zero_bytes = (columns, blocks, size // per_byte), -(-blocks // per_byte)
    return [
        Weight.derived(
            "pack blocks",
            lambda codes: packed(codes, blocks * stored[2]).reshape(stored),
            form.codes,
            dtype=UINT8,
            shape=stored,
        ),
        Weight.derived("per block", per_block, form.scale, dtype=FLOAT32, shape=(columns, blocks)),
        Weight.derived(
            f"pack {blocks} zero points",
            lambda zeros: packed(per_block(zeros), zero_bytes),
            form.zero,
            dtype=UINT8,
            shape=(columns, zero_bytes),
        ),
    ]

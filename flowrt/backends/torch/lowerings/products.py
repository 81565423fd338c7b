"""Matrix products."""

import torch
from torch import Tensor
from torch.nn import functional

from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.run_state import RunState
from flowrt.backends.torch.tensors import as_tensor
from flowrt.graph import Graph, Node
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.microsoft.blocks import decode_rows
from flowrt_kernels.ops.quantization.packing import split_bytes


@lowering("MatMul-1", floats=True)
def matmul(a: Tensor, b: Tensor, /) -> Tensor:
    return a @ b


@lowering("Gemm-1/29", floats=True)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    /,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Tensor:
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if alpha == beta == 1 and c is not None and c.shape == b.shape[1:]:
        return functional.linear(a, b.T, c)
    y = a @ b if alpha == 1 else (a @ b).mul_(alpha)
    return y if c is None or not beta else y.add_(c, alpha=beta)


def _refuse_fed_codes(graph: Graph, node: Node) -> str | None:
    constant = all(name in graph.constants for name in node.inputs[1:5] if name)
    return None if constant and graph.spec(node.inputs[1]).size else "its weights are not constants"


def _decoded(
    codes: Array,
    scales: Array,
    zeros: Array | None,
    groups: Array | None,
    rows: int,
    block_size: int,
    bits: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    blocks = split_bytes(codes.reshape(rows, -1, block_size * bits // 8), bits)
    return as_tensor(decode_rows(blocks, scales, zeros, groups, bits)).to(device, dtype)


@lowering(
    "com.microsoft.MatMulNBits-1",
    host=[1, 2, 3, 4],
    ignores=["accuracy_level"],
    refuses=_refuse_fed_codes,
)
def block_product(
    a: Tensor,
    codes: Array,
    scales: Array,
    zeros: Array | None = None,
    groups: Array | None = None,
    bias: Tensor | None = None,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int,
    run: RunState,
) -> Tensor:
    """torch has no kernel for these blocks, so the first run expands them to the input's type."""
    form = N, block_size, bits, a.dtype, run.device
    weights = run.derived(_decoded, codes, scales, zeros, groups, *form)
    return functional.linear(a, weights[:, :K], bias)


@lowering("Einsum-12", floats=True)
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation, *operands)

"""Pack a constant float32 matrix once, for the products and the embedding that read it."""

from flowrt.backends.cpu.lowerings.registry import Site
from flowrt.graph import Weight
from flowrt.passes.rules.epilogues import LINEAR
from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.kernels.products import bfloat16, gemm, narrow
from flowrt_kernels.simd.kernels.products.large import join_parts
from flowrt_kernels.simd.kernels.products.panel import PANEL


def packed_matrix(site: Site, weight: Weight, transposed: bool, paired: bool) -> gemm.Packed:
    """`weight` is [columns, depth] if `transposed`. `paired` is for products in bfloat16."""
    weight, transposed = _as_stored(weight, transposed)
    depth, columns = weight.shape[:: -1 if transposed else 1]

    def pack_part(piece: Array) -> gemm.Packed:
        w = site.flushed(piece).T if transposed else site.flushed(piece)
        return gemm.pack(bfloat16.pair_weights(w, 0)) if paired else narrow.pack(w)

    def pack() -> gemm.Packed:
        parts = map(pack_part, weight.pieces(PANEL))
        return join_parts(parts, -(-depth // 2) if paired else depth, columns)

    return site.weights.cached(weight, ("panels", transposed, paired), pack)


def tied_table(site: Site) -> gemm.Packed | None:
    """The packed weights of a product, if their columns are the rows of this node's first input."""
    table = site.weight(0)
    if table is None or len(table.shape) != 2 or site.uses_bfloat16:
        return None
    stored, flipped = _as_stored(table, True)
    for node in site.graph:
        if node.op == LINEAR:
            weight = site.graph.constants[node.inputs[1]]
            weight, transposed = _as_stored(weight, bool(node.attribute("transposed")))
            if (weight.key, transposed) == (stored.key, flipped):
                return packed_matrix(site, table, transposed=True, paired=False)
    return None


def _as_stored(weight: Weight, transposed: bool) -> tuple[Weight, bool]:
    """Packing transposes at no cost, so a Transpose of a constant is never computed."""
    while weight.transpose_of is not None:
        weight, transposed = weight.transpose_of, not transposed
    return weight, transposed

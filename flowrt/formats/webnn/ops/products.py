"""Matrix products."""

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.datatypes import FLOATS
from flowrt.formats.webnn.operation import operation
from flowrt.formats.webnn.ops.checks import broadcast_shape, require_broadcasts_to, require_rank
from flowrt_kernels.ops.common.elementwise import differ


@operation(FLOATS)
def matmul(a: Term, b: Term) -> Term:
    if a.rank < 2 or b.rank < 2:
        raise ValueError(f"a and b must have rank 2 or more, got {a} and {b}")
    if differ(a.shape[-1], b.shape[-2]):
        raise _incompatible(a, b)
    broadcast_shape(a.shape[:-2], b.shape[:-2])
    return a.apply("MatMul", b)


@operation(FLOATS)
def gemm(
    a: Term,
    b: Term,
    c: Term | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    a_transpose: bool = False,
    b_transpose: bool = False,
) -> Term:
    require_rank(2, a=a, b=b)
    rows, a_depth = a.shape[::-1] if a_transpose else a.shape
    b_depth, columns = b.shape[::-1] if b_transpose else b.shape
    if differ(a_depth, b_depth):
        raise _incompatible(a, b)
    if c:
        require_broadcasts_to("c", c, (rows, columns))
    flags = {"transA": int(a_transpose), "transB": int(b_transpose)}
    return a.apply("Gemm", b, c, alpha=alpha, beta=beta, **flags)


def _incompatible(a: Term, b: Term) -> ValueError:
    return ValueError(f"Incompatible shapes: the inner dimensions must match, got {a} and {b}")

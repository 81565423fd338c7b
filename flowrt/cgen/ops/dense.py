"""Matrix products."""

from dataclasses import replace

from flowrt.cgen.elements import Unsupported
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers
from flowrt.cgen.ops.formulas import epilogue
from flowrt.cgen.products import contract, matmul
from flowrt.cgen.step import Operand
from flowrt.cgen.tensor import Tensor
from flowrt_kernels.ops.common.precision import is_float
from flowrt_kernels.ops.linalg.einsum import parse_equation


@lowers("MatMul")
def multiply(
    emit: Emitter, op: Op, a: Tensor, b: Tensor, finish: str = "total", /, **operands: Operand
) -> Tensor:
    """As in MatMul, where a vector is one row or one column. Operands see it as a matrix."""
    result = emit.empty(op.shape, op.dtype)
    matrices = result
    if b.rank == 1:
        b, matrices = b[:, None], matrices[..., None]
    if a.rank == 1:
        a, matrices = a[None], matrices[..., None, :]
    matmul(emit, matrices, a, b, finish, **operands)
    return result


@lowers("flowrt.Linear")
def linear(
    emit: Emitter,
    op: Op,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    finish, operands = epilogue(op, bias=bias, residual=residual)
    return multiply(emit, op, x, w.swap() if op["transposed"] else w, finish, **operands)


@lowers("Gemm")
def gemm(emit: Emitter, op: Op, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    factors = {"alpha": float(op["alpha"]), "beta": float(op["beta"])}
    product, addend = "total" + " * alpha" * (op["alpha"] != 1), "beta * c"
    if not is_float(op.dtype):
        if not all(factor.is_integer() and abs(factor) < 2**63 for factor in factors.values()):
            raise Unsupported("on integers, alpha and beta must be whole numbers")
        factors = {name: int(factor) for name, factor in factors.items()}
        addend = "(uint64_t)beta * c"
    finish = f"{product} + {addend}" if c and op["beta"] else product
    a = a.swap() if op["transA"] and a.rank > 1 else a
    return multiply(emit, op, a, b.swap() if op["transB"] else b, finish, c=c or 0, **factors)


@lowers("Einsum")
def einsum(emit: Emitter, op: Op, *inputs: Tensor) -> Tensor:
    terms, output = parse_equation(op["equation"], tuple(x.rank for x in inputs))
    summed = [label for label in dict.fromkeys(sum(terms, ())) if label not in output]
    labels = [*output, *summed]
    operands = [_by_label(x, term, labels) for x, term in zip(inputs, terms, strict=True)]
    if len(operands) == 2 and output:
        result = emit.empty(op.shape, op.dtype)
        contract(emit, result, operands[0], operands[1], "total")
        return result
    named = {f"x{number}": x for number, x in enumerate(operands)}
    term = ("(real)" if is_float(op.dtype) else "(uint64_t)") + " * ".join(named)
    return emit.sum(range(len(output), len(labels)), term, op.dtype, **named).reshape(*op.shape)


def _by_label(x: Tensor, term: tuple[int, ...], labels: list[int]) -> Tensor:
    """With an axis for each label. A label that is repeated walks a diagonal."""
    sizes, strides = dict.fromkeys(labels, 1), dict.fromkeys(labels, 0)
    for label, size, stride in zip(term, x.shape, x.strides, strict=True):
        if size != 1:
            sizes[label] = size
            strides[label] += stride
    return replace(x, shape=tuple(sizes.values()), strides=tuple(strides.values()))

"""Arithmetic and activations, alone or fused into a formula."""

from flowrt.backends.cpu.lowerings.formulas import FORMULA_OPS, as_formula
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.simd.kernels.pointwise import elementwise
from flowrt_kernels.simd.kernels.pointwise.formula import assemble
from flowrt_kernels.specs import MAX_CONTENT

# What `as_formula` asks of the operators that need more than float32 inputs.
_LIMITS = {
    "Cast": "a cast to bool or a float of 16 or 32 bits, from one of the usual types",
    "Clip": "float32 and constant bounds, from opset 11 on",
    "Pow": "float32 and a constant exponent of -1, 0.5, 2, 3 or 4",
    "PRelu": "float32 and a slope that is known to broadcast to the input",
    "Where": "float32 or 8-bit values",
}


@lowering(*FORMULA_OPS)
def formula(site: Site) -> Lowered:
    found = as_formula(site.graph, site.node)
    if found is None:
        if site.node.op not in _LIMITS:
            site.require_float32()
        limit = _LIMITS.get(site.node.op, "other attributes, or fewer inputs")
        raise Refusal(f"the vector kernel needs {limit}")
    types = [site.graph.spec(value).dtype or FLOAT32 for value in found.inputs]
    program = assemble(found.terms, types)
    size = site.graph.spec(site.node.outputs[0]).size
    return Lowered(
        lambda tape, *inputs: elementwise.evaluate(tape, program, inputs),
        found.inputs,
        free=len(found.terms) == 1 and isinstance(size, int) and size <= MAX_CONTENT,
        kind=repr((found.terms, types)),
    )

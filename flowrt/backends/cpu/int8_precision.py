"""Tell the user where `precision="int8"` will not make a model much faster."""

import warnings
from collections.abc import Iterable

from flowrt.backends.cpu.rewrites.quantized import INT8_LINEAR, LARGE_PRODUCT
from flowrt.device.description import StepDescription
from flowrt.graph import Node
from flowrt_kernels.simd.compiler import integers


def warn_if_int8_gains_little(steps: Iterable[StepDescription]) -> None:
    """`steps` are those of a whole model."""
    if not any(_has_int8_product(step.node) for step in steps):
        problem = f"changes nothing in this model: no vector kernel multiplies by {LARGE_PRODUCT}"
    elif not integers.HAS_BYTE_PRODUCTS:
        problem = "saves memory, but little time: this processor has no instruction such as VNNI's"
    else:
        return
    warnings.warn(f"precision='int8' {problem}", RuntimeWarning, stacklevel=4)


def _has_int8_product(node: Node) -> bool:
    inner = (each for body in node.subgraphs.values() for each in body)
    return node.op == INT8_LINEAR or any(map(_has_int8_product, inner))

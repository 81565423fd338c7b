"""Keep a quantized model in integers.

A QDQ model wraps float operators in DequantizeLinear (DQ) and QuantizeLinear (Q). These rules turn
each such group into the integer operator that a model in the QOperator format would have.
"""

from dataclasses import replace

from flowrt.backends.cpu.rewrites.qdq import movement, operators, products, tables, weights
from flowrt.backends.cpu.rewrites.qdq.groups import QUANTIZE
from flowrt.backends.cpu.rewrites.qdq.tables import LOOKUP
from flowrt.passes.rules.folding import fold_constants

TO_CODES = (
    replace(fold_constants, roots=frozenset([*QUANTIZE, LOOKUP])),
    tables.tabulate_activation,
    tables.tabulate,
    products.quantize_conv,
    products.quantize_product,
    operators.quantize_arithmetic,
    operators.quantize_pooling,
    operators.quantize_softmax,
    movement.quantize_earlier,
    movement.dequantize_later,
    movement.measure_codes,
    movement.open_qlinear_choice,
    products.fold_quantized_pad,
    weights.gather_codes,
)
"""The rules for groups that end in codes."""

TO_FLOATS = (products.integer_conv, products.integer_product, weights.make_block_product)
"""The rules for the products that are left, whose results no Q takes."""

AFTER_EPILOGUES = (tables.tabulate_clip, tables.tabulate)
"""A Clip of codes becomes a table only once the product before it has declined to take it in."""

"""WebNN's operations, by family. Importing this package declares them all."""

from flowrt.formats.webnn.ops import (  # noqa: F401
    convolution,
    elementwise,
    indexing,
    layout,
    normalization,
    pooling,
    products,
    quantization,
    recurrent,
    reductions,
)

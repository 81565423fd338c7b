"""Direct convolution of weights kept in float16, apart so that only its users compile it."""

from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Float16s
from flowrt_kernels.simd.kernels.convolution.direct import Layer, convolve_blocks


@kernel
def direct_float16(lo: int, hi: int, thread: int, weights: Float16s, layer: Layer) -> None:
    convolve_blocks(lo, hi, thread, weights, layer, False)

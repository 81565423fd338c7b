"""Direct convolution on pairs of bfloat16 channels, which `products.bfloat16` describes."""

from flowrt_kernels.ops.spatial.windows import Window, WindowGrid
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Floats
from flowrt_kernels.simd.kernels.convolution import direct
from flowrt_kernels.simd.kernels.convolution.windows import CHANNELS_LAST
from flowrt_kernels.simd.kernels.products.bfloat16 import pair_rows
from flowrt_kernels.simd.kernels.products.gemm import EpilogueViews, Packed
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View


def convolve_pairs(
    skips_padding: bool,
    tape: Tape,
    x: View,
    y: View,
    weights: Packed,
    window: Window,
    grid: WindowGrid,
    zeros: View,
    epilogue: EpilogueViews,
) -> None:
    """As `convolve_directly`, without groups."""
    pixels = pair_rows(tape, x.transpose(CHANNELS_LAST[x.ndim]))
    x = pixels.transpose((0, x.ndim - 1, *range(1, x.ndim - 1)))
    direct.convolve_directly(
        skips_padding, tape, x, y, weights, window, grid, zeros, epilogue, _direct_pairs
    )


@kernel
def _direct_pairs(lo: int, hi: int, thread: int, pairs: Floats, layer: direct.Layer) -> None:
    direct.convolve_blocks(lo, hi, thread, pairs, layer, True)

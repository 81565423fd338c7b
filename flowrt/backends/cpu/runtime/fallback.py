"""Where machine code cannot be made or loaded, models run on NumPy, and the user is told once."""

import warnings

from flowrt_kernels.simd.compiler.kernel import NativeCodeError

_warned = False


def warn_no_native_code(error: NativeCodeError) -> str:
    """Returns the reason to give in plans."""
    global _warned
    if not _warned:
        _warned = True
        message = f"flowrt is running on NumPy, which is several times slower: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return f"native code is not available: {error}"

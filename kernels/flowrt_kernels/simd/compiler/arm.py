"""Which dot products this Arm processor has. The system is asked, since LLVM does not say."""

import ctypes
import sys

from flowrt_kernels.cores import sysctl

# From Linux's <asm/hwcap.h> and Windows' <winnt.h>.
_AT_HWCAP, _HWCAP_ASIMDDP = 16, 1 << 20
_AT_HWCAP2, _HWCAP2_I8MM = 26, 1 << 13
_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE = 43


def features() -> dict[str, bool]:
    """By LLVM's names. Every 64-bit Arm processor has NEON."""
    dotprod = i8mm = 0
    if sys.platform == "linux":
        getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(
            ("getauxval", ctypes.CDLL(None))
        )
        dotprod, i8mm = getauxval(_AT_HWCAP) & _HWCAP_ASIMDDP, getauxval(_AT_HWCAP2) & _HWCAP2_I8MM
    elif sys.platform == "darwin":
        dotprod, i8mm = sysctl("hw.optional.arm.FEAT_DotProd"), sysctl("hw.optional.arm.FEAT_I8MM")
    elif sys.platform == "win32":
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        dotprod = is_present(_PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)
    return {"neon": True, "dotprod": bool(dotprod), "i8mm": bool(i8mm)}

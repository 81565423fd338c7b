"""The processor that code is made for, and the one place where machine code is loaded."""

from __future__ import annotations

import os

from flowrt_kernels.simd.compiler import arm
from flowrt_kernels.simd.compiler.families import ARM, FAMILIES, X86, architecture_of, family_of

TRIPLE = CPU = ""
FEATURES: dict[str, bool] = {}
try:
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    TRIPLE, CPU = llvm.get_process_triple(), llvm.get_host_cpu_name()
    FEATURES = llvm.get_host_cpu_features()
    _problem = None
except (ImportError, OSError, RuntimeError) as error:  # Models can still run on NumPy.
    _problem = error

ARCHITECTURE = architecture_of(TRIPLE)
if ARCHITECTURE == ARM:
    FEATURES |= arm.features()
_OWN_FEATURES = {name for name, present in FEATURES.items() if present}

PORTABLE = os.environ.get("FLOWRT_PROCESSOR", "")
"""The family to make code for, in place of this very processor."""
if PORTABLE and TRIPLE:
    if PORTABLE not in FAMILIES:
        raise ValueError(f"FLOWRT_PROCESSOR must be one of {', '.join(FAMILIES)}, got {PORTABLE!r}")
    ARCHITECTURE, CPU, _features = FAMILIES[PORTABLE]
    FEATURES = dict.fromkeys(_features, True)
    if architecture_of(TRIPLE) != ARCHITECTURE:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        TRIPLE = f"{ARCHITECTURE}-{TRIPLE.partition('-')[2]}"
FAMILY = family_of(FEATURES)
IS_X86, IS_ARM = ARCHITECTURE == X86, ARCHITECTURE == ARM


def _lanes() -> int:
    asked = os.environ.get("FLOWRT_LANES")
    if not asked:
        return 16 if FEATURES.get("avx512f") else 8 if FEATURES.get("avx") else 4
    if asked not in ("4", "8", "16"):
        raise ValueError(f"FLOWRT_LANES must be 4, 8 or 16, got {asked!r}")
    return int(asked)


LANES = _lanes()

DISABLED_FEATURES = os.environ.get("FLOWRT_DISABLED_FEATURES", "").split(",")
"""Tests set this, to run the code that other processors would get."""


def has(feature: str) -> bool:
    """Whether kernels may ask for the instructions of this LLVM feature."""
    return bool(FEATURES.get(feature)) and feature not in DISABLED_FEATURES


def require_llvm() -> None:
    """Raise if LLVM is missing, or if the system forbids making memory executable."""
    if _problem is not None:
        raise _problem
    llvm.check_jit_execution()


def target_machine() -> llvm.TargetMachine:
    """LLVM's loader maps code and constants apart, perhaps by more than 2 GiB.

    The small code model cannot span that, and LLVM would abort the process. These are the settings
    that Numba uses. On Windows they also select ELF, the only format that the loader handles well.
    """
    return llvm.Target.from_triple(TRIPLE).create_target_machine(
        cpu=CPU,
        features=",".join(f"{'+' if on else '-'}{name}" for name, on in sorted(FEATURES.items())),
        opt=3,
        reloc="static" if IS_X86 else "default",
        codemodel="jitdefault",
        jit=True,
    )


def link(object_code: bytes, symbol: str) -> int:
    """Load object code for the life of the process, and return the address of `symbol`."""
    if lacking := sorted(name for name in FEATURES.keys() - _OWN_FEATURES if FEATURES[name]):
        raise RuntimeError(f"FLOWRT_PROCESSOR is {PORTABLE}, but this one lacks {lacking[0]}")
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(object_code))
    engine.finalize_object()
    address: int = engine.get_function_address(symbol)
    engine.detach()  # Daemon threads may still be running this code while Python exits.
    if not address:
        raise RuntimeError(f"the object code lacks {symbol!r}")
    return address

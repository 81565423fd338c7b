"""Runs this folder again at the vector widths that are not the machine's own.

Each width also goes without the instructions that its usual processors lack.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from flowrt_kernels.simd.compiler.language import LANES

AVX2_LACKS = "avx512vnni,avxvnni,avx512bf16,avx512vbmi"
LACKING = {4: f"{AVX2_LACKS},f16c,ssse3", 8: AVX2_LACKS, 16: ""}


@pytest.mark.parametrize("lanes", [lanes for lanes in (4, 8, 16) if lanes != LANES])
def test_every_kernel_at_another_width(lanes):
    here = Path(__file__)
    same_at_any_width = [
        here,
        *here.parent.glob("*/test_cache.py"),
        *here.parent.glob("*/test_threads.py"),
    ]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", here.parent]
    command += [f"--ignore={path}" for path in same_at_any_width]
    environment = os.environ | {
        "FLOWRT_LANES": str(lanes),
        "FLOWRT_DISABLED_FEATURES": LACKING[lanes],
    }
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]

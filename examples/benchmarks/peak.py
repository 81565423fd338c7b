"""The machine's float32 peak, measured by a loop of fused multiply-adds that touches no memory."""

import time

import numpy as np

from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import LANES, Floats, fma, load, stack, store
from flowrt_kernels.simd.runtime.tape import Tape

CHAINS = 12  # Enough to hide the latency of two FMA units.
STEPS = 100_000
JOBS_PER_THREAD = 32


@kernel
def _spin(lo: int, hi: int, thread: int, x: Floats, y: Floats) -> None:
    sums, factor = stack(CHAINS), load(x)
    for job in range(lo, hi):
        for i in range(CHAINS):
            sums[i] = load(x + i * LANES)
        for _ in range(STEPS):
            for i in range(CHAINS):
                sums[i] = fma(factor, factor, sums[i])
        for i in range(CHAINS):
            store(y + (job * CHAINS + i) * LANES, sums[i])


def peak_flops(threads: int, tries: int = 30) -> float:
    jobs = JOBS_PER_THREAD * threads
    tape = Tape()
    ones = tape.constant(np.ones(CHAINS * LANES, np.float32))
    tape.call(_spin, jobs, ones, tape.empty((jobs, CHAINS, LANES)), work=2**40)
    recording = tape.finish([])
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        recording.run([], threads)
        times.append(time.perf_counter() - start)
    return 2 * LANES * CHAINS * STEPS * jobs / min(times)


if __name__ == "__main__":
    print(f"{peak_flops(1) / 1e9:.0f} GFLOP/s on one thread")

"""Measure the most that this machine can compute and read, as limits to hold a profile against.

Each figure is the best of many short tries, so another process seldom lowers it.
"""

import time

import numpy as np

from flowrt_kernels.simd.compiler.integers import (
    ByteVector,
    Int32Vector,
    Int32Vectors,
    add_bfloat16_products,
    add_small_byte_products,
    as_floats,
)
from flowrt_kernels.simd.compiler.kernel import Kernel, kernel
from flowrt_kernels.simd.compiler.language import LANES, Floats, fma, load, stack, store
from flowrt_kernels.simd.runtime.tape import Tape

_CHAINS = 12  # Enough to hide the latency of two units that multiply and add.
_STEPS = 5_000
_JOBS_PER_THREAD = 8
_TRIES = 40
_STREAMS = 4  # One core reads faster from several places at once.
_JOB_FLOATS = 2**16  # 256 kB, which a second-level cache holds.
_MEMORY_BYTES = 2**27  # More than the last-level cache that a core can use, on most processors.
_MEMORY_TRIES = 5


def flops_per_second(dtype: str, threads: int) -> float:
    """Of multiply-adds that touch no memory, in "float32", "bfloat16" or "int8"."""
    loop, products = {
        "float32": (_float32_products, 1),
        "bfloat16": (_bfloat16_products, 2),
        "int8": (_int8_products, 4),
    }[dtype]
    jobs, halves = _JOBS_PER_THREAD * threads, np.full(_CHAINS * LANES, 0.5, np.float32)
    seconds = _least_seconds(loop, jobs, threads, _TRIES, halves)
    return 2 * products * LANES * _CHAINS * _STEPS * jobs / seconds


def memory_bytes_per_second(threads: int) -> float:
    data = np.ones(_MEMORY_BYTES // 4, np.float32)
    jobs = data.size // _JOB_FLOATS
    return data.nbytes / _least_seconds(_read, jobs, threads, _MEMORY_TRIES, data, _JOB_FLOATS)


def cache_bytes_per_second(threads: int) -> float:
    data, jobs = np.ones(_JOB_FLOATS, np.float32), 16 * _JOBS_PER_THREAD * threads
    return jobs * data.nbytes / _least_seconds(_read, jobs, threads, _TRIES, data, 0)


def _least_seconds(
    loop: Kernel, jobs: int, threads: int, tries: int, data: np.ndarray, *more: int
) -> float:
    tape = Tape()
    results = tape.empty((jobs, _CHAINS, LANES))
    tape.call(loop, jobs, tape.constant(data), results, *more, work=2**40)
    recording, times = tape.finish([]), []
    for _ in range(tries):
        start = time.perf_counter()
        recording.run([], threads)
        times.append(time.perf_counter() - start)
    return min(times)


@kernel
def _float32_products(lo: int, hi: int, thread: int, x: Floats, y: Floats) -> None:
    sums, factor = stack(_CHAINS), load(x)
    for job in range(lo, hi):
        for i in range(_CHAINS):
            sums[i] = load(x + i * LANES)
        for _ in range(_STEPS):
            for i in range(_CHAINS):
                sums[i] = fma(sums[i], factor, factor)
        for i in range(_CHAINS):
            store(y + (job * _CHAINS + i) * LANES, sums[i])


@kernel
def _bfloat16_products(lo: int, hi: int, thread: int, x: Floats, y: Floats) -> None:
    sums, factor = stack(_CHAINS), ByteVector(load(x))
    for job in range(lo, hi):
        for i in range(_CHAINS):
            sums[i] = load(x + i * LANES)
        for _ in range(_STEPS):
            for i in range(_CHAINS):
                sums[i] = add_bfloat16_products(sums[i], factor, factor)
        for i in range(_CHAINS):
            store(y + (job * _CHAINS + i) * LANES, sums[i])


@kernel
def _int8_products(lo: int, hi: int, thread: int, x: Floats, y: Floats) -> None:
    sums, factor = Int32Vectors(stack(_CHAINS)), ByteVector(load(x))
    for job in range(lo, hi):
        for i in range(_CHAINS):
            sums[i] = Int32Vector(load(x + i * LANES))
        for _ in range(_STEPS):
            for i in range(_CHAINS):
                # A product of constants would be taken out of the loop.
                sums[i] = add_small_byte_products(sums[i], ByteVector(sums[i]), factor)
        for i in range(_CHAINS):
            store(y + (job * _CHAINS + i) * LANES, as_floats(sums[i]))


@kernel
def _read(lo: int, hi: int, thread: int, x: Floats, y: Floats, job_stride: int) -> None:
    sums, length = stack(_STREAMS), _JOB_FLOATS // _STREAMS
    for job in range(lo, hi):
        source = x + job * job_stride
        for i in range(_STREAMS):
            sums[i] = load(source + i * length)
        for at in range(LANES, length, LANES):
            for i in range(_STREAMS):
                sums[i] = sums[i] + load(source + i * length + at)
        for i in range(_STREAMS):
            store(y + (job * _CHAINS + i) * LANES, sums[i])

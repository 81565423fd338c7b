"""The process's one thread pool, whose threads share the jobs of each kernel call.

The caller writes the call into the pool's shared state, with its jobs divided into one queue for
each thread. A thread empties its own queue first, so from call to call it keeps to the rows that
are in its cache. Then it steals from the others. The caller waits only for jobs that a thread has
claimed, so a worker that is asleep or has no core does not hold it up. If another caller is using
the pool, this one does its jobs alone.

Arm may reorder plain reads and writes, so each is fenced by an atomic operation, and all of those
are sequentially consistent:

- The caller writes the call and its inputs before the addition that opens a queue. A worker reads
  them after its swap on that queue. Only `_CLAIMS` is read earlier, and either value of it is safe.
- A worker writes results and `_FAILED` before it adds to `_DONE`. The caller reads them after it
  has loaded the full count, and later calls follow from there.
- The state passes between callers through `_TAKEN`. Until its owner opens them, the queues have no
  jobs, so nobody else writes them.
- A sleeper raises its flag and then loads the queue. A caller opens the queue and then loads the
  flag. These four are in one order for all threads, so at least one of the two sees the other.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable

import numpy as np

from flowrt_kernels.interrupts import uninterrupted
from flowrt_kernels.locks import after_fork
from flowrt_kernels.simd.compiler.kernel import inline, noinline, routine
from flowrt_kernels.simd.compiler.language import (
    Ints,
    atomic_add,
    atomic_load,
    call_address,
    compare_and_swap,
    pause,
)
from flowrt_kernels.simd.runtime import memory

MAX_THREADS = 255

# About a tenth of a millisecond: longer than the gaps inside a run, and short beside a time slice.
_SPINS = 3000

# Writing to a queue moves a cache line, so a larger pool shares this many.
_MOST_QUEUES = 8

# Indices into the shared state. What different threads write lies `_APART`, which is 128 bytes.
_APART = 16
_TAKEN = 0
_FIRST, _JOBS, _CODE, _RECORD, _CLAIMS = range(16, 21)
_DONE, _FAILED = range(32, 34)
_STOP, _TIMED_WAIT_LOCK, _ACQUIRE, _RELEASE, _YIELD = range(48, 53)
_QUEUES = 64
_SLEEP_SLOTS = _QUEUES + _MOST_QUEUES * _APART  # For each thread: if it sleeps, and on which lock.

# A queue is one word, `jobs left * _JOB + threads allowed`, so one swap checks both and claims.
_JOB = MAX_THREADS + 1


@noinline
def share(
    state: Ints, code: int, record: int, first: int, jobs: int, threads: int, at_once: bool
) -> bool:
    """Do a kernel's `jobs`, numbered from `first`, on up to `threads` threads. True if any failed.

    A thread claims half of what is left of its part, or all of it `at_once`.
    """
    if threads < 2 or not compare_and_swap(state + _TAKEN, 0, 1):
        return call_address(code, first, first + jobs, 0, record) != 0
    state[_FIRST], state[_JOBS], state[_CODE], state[_RECORD] = first, jobs, code, record
    state[_CLAIMS] = 1 if at_once else 2
    state[_DONE] = state[_FAILED] = 0
    queues = min(threads, _MOST_QUEUES)
    for queue in range(queues - 1, -1, -1):
        word, count = _queue(state, queue), jobs * (queue + 1) // queues - jobs * queue // queues
        atomic_add(word, count * _JOB + threads - word[0])
    _wake(state, threads)
    _work(state, 0, threads)
    waited = 0
    while atomic_load(state + _DONE) < jobs:
        waited = _spin(state, waited)
        if waited > _SPINS:  # The worker may have lost its core: yield ours to it.
            call_address(state[_ACQUIRE], state[_TIMED_WAIT_LOCK], 50)
    failed = state[_FAILED] != 0
    atomic_add(state + _TAKEN, -1)
    return failed


@inline
def _queue(state: Ints, thread: int) -> Ints:
    return state + _QUEUES + thread % _MOST_QUEUES * _APART


@inline
def _is_open(pending: int, thread: int) -> bool:
    return pending >= _JOB and thread < pending % _JOB


@inline
def _work(state: Ints, thread: int, threads: int) -> None:
    queues = min(threads, _MOST_QUEUES)
    for turn in range(queues):
        if not _drain(state, thread, (thread + turn) % queues):
            return


@inline
def _drain(state: Ints, thread: int, queue: int) -> bool:
    """Claim shrinking runs of jobs. False if the call is over, so that the next starts afresh.

    The call is read only after a claim, since its caller cannot leave while one is unfinished.
    """
    while True:
        pending = atomic_load(_queue(state, queue))
        if not _is_open(pending, thread):
            return True
        left, threads = pending // _JOB, pending % _JOB
        queues = min(threads, _MOST_QUEUES)
        count = max(1, left * queues // (state[_CLAIMS] * threads))
        if compare_and_swap(_queue(state, queue), pending, pending - count * _JOB):
            jobs = state[_JOBS]
            lo = state[_FIRST] + jobs * (queue + 1) // queues - left
            if call_address(state[_CODE], lo, lo + count, thread, state[_RECORD]):
                atomic_add(state + _FAILED, 1)
            if atomic_add(state + _DONE, count) + count == jobs:
                return False


@inline
def _spin(state: Ints, count: int) -> int:
    """Yielding lets a busy machine preempt us between jobs rather than in the middle of one."""
    pause()
    if count % 32 == 31:
        call_address(state[_YIELD])
    return count + 1


@inline
def _wake(state: Ints, threads: int) -> None:
    for thread in range(1, threads):
        sleep_slot = state + _SLEEP_SLOTS + 2 * thread
        if atomic_load(sleep_slot) and compare_and_swap(sleep_slot, 1, 0):
            call_address(state[_RELEASE], sleep_slot[1])


@inline
def _sleep(state: Ints, thread: int) -> None:
    """Mark this thread as asleep, then check for work once more, so that no wake-up is lost."""
    sleep_slot = state + _SLEEP_SLOTS + 2 * thread
    atomic_add(sleep_slot, 1)
    pending = atomic_load(_queue(state, thread))
    wanted = _is_open(pending, thread) or atomic_load(state + _STOP) != 0
    if not (wanted and compare_and_swap(sleep_slot, 1, 0)):
        call_address(state[_ACQUIRE], sleep_slot[1], -1)


@routine
def _serve(state: Ints, thread: int) -> None:
    idle = 0
    while not atomic_load(state + _STOP):
        pending = atomic_load(_queue(state, thread))
        if _is_open(pending, thread):
            _work(state, thread, pending % _JOB)
            idle = 0
        elif idle < _SPINS:
            idle = _spin(state, idle)
        else:
            _sleep(state, thread)
            idle = 0


@routine
def _stop(state: Ints) -> None:
    atomic_add(state + _STOP, 1)
    _wake(state, MAX_THREADS)


def _held_lock() -> int:
    """CPython's own locks exist on every platform and need no GIL."""
    api = ctypes.pythonapi
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(("PyThread_acquire_lock", api))(lock, 0)
    return lock


class _ThreadPool:
    """Starts workers as runs ask for them. A forked child begins again with none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._workers: list[threading.Thread] = []
        self._slots = memory.aligned(_SLEEP_SLOTS + 2 * MAX_THREADS, np.dtype(np.int64))
        self._slots[:] = 0
        self._slots[_TIMED_WAIT_LOCK] = _held_lock()
        system = ctypes.CDLL("kernel32" if os.name == "nt" else None)
        for slot, function in (
            (_ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock_timed),
            (_RELEASE, ctypes.pythonapi.PyThread_release_lock),
            (_YIELD, system.SwitchToThread if os.name == "nt" else system.sched_yield),
        ):
            self._slots[slot] = ctypes.cast(function, ctypes.c_void_p).value
        self._address: int = self._slots.ctypes.data

    def expect(self) -> None:
        """Have the workers' loop compiled with a model's kernels, and not after them."""
        _serve.expect()

    def shared_state(self, threads: int) -> int:
        """Its address, once there are workers enough for a run on `threads`."""
        if len(self._workers) < threads - 1:
            # A worker that started but was not listed would be started twice, on one scratch.
            uninterrupted(self._grow, _serve.call, threads)
        return self._address

    def _grow(self, serve: Callable[..., int], threads: int) -> None:
        for thread in range(len(self._workers) + 1, threads):
            self._slots[_SLEEP_SLOTS + 2 * thread + 1] = _held_lock()
            worker = threading.Thread(
                target=serve, args=(self._address, thread), name=f"flowrt-{thread}", daemon=True
            )
            try:
                worker.start()
            except RuntimeError:  # No more threads are allowed, and the jobs need none.
                return
            self._workers.append(worker)

    def stop(self) -> None:
        """Stop the workers. Later runs still work, on the calling thread alone."""
        if self._workers:
            _stop.call(self._address)
            for worker in self._workers:
                worker.join()


POOL = _ThreadPool()
atexit.register(POOL.stop)
after_fork(POOL.reset)

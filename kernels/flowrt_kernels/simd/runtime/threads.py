"""The process's one team of threads, which share the jobs of a kernel call.

The caller posts the call on a board, with its jobs cut into one queue for each thread. A thread
works through its own queue, so from call to call it keeps to the rows that are in its cache, and
then helps with the others. The caller waits only for jobs already claimed, never for a helper to
arrive, so helpers that are asleep or starved do not hold it up. A caller that finds the board taken
does its jobs alone.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Callable

import numpy as np

from flowrt_kernels.interrupts import uninterrupted
from flowrt_kernels.locks import after_fork
from flowrt_kernels.simd.compiler.kernel import inline, outline, routine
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

# Posting to a queue moves a cache line, so a larger team shares this many.
_MOST_QUEUES = 8

# Slots of the board. Those that different threads write lie `_APART`, which is 128 bytes.
_APART = 16
_TAKEN = 0
_FIRST, _JOBS, _CODE, _RECORD, _CLAIMS = range(16, 21)
_DONE, _FAILED = range(32, 34)
_STOP, _NAP_LOCK, _ACQUIRE, _RELEASE, _YIELD = range(48, 53)
_OFFERS = 64  # For each queue.
_BEDS = _OFFERS + _MOST_QUEUES * _APART  # For each thread, whether it sleeps, and on which lock.

# An offer is `jobs left * _JOB + threads allowed`, so that one swap claims jobs and checks both.
_JOB = MAX_THREADS + 1


@outline
def share(
    board: Ints, code: int, record: int, first: int, jobs: int, threads: int, at_once: bool
) -> bool:
    """Do a kernel's `jobs`, numbered from `first`, on up to `threads` threads. True if any failed.

    A thread claims half of what is left of its part, or all of it `at_once`.
    """
    if threads < 2 or not compare_and_swap(board + _TAKEN, 0, 1):
        return call_address(code, first, first + jobs, 0, record) != 0
    board[_FIRST], board[_JOBS], board[_CODE], board[_RECORD] = first, jobs, code, record
    board[_CLAIMS] = 1 if at_once else 2
    board[_DONE] = board[_FAILED] = 0
    queues = min(threads, _MOST_QUEUES)
    for queue in range(queues - 1, -1, -1):
        offer, count = _offer(board, queue), jobs * (queue + 1) // queues - jobs * queue // queues
        atomic_add(offer, count * _JOB + threads - offer[0])
    _wake(board, threads)
    _work(board, 0, threads)
    waited = 0
    while atomic_load(board + _DONE) < jobs:
        waited = _spin(board, waited)
        if waited > _SPINS:  # The helper may have lost its core: offer it ours.
            call_address(board[_ACQUIRE], board[_NAP_LOCK], 50)
    failed = board[_FAILED] != 0
    atomic_add(board + _TAKEN, -1)
    return failed


@inline
def _offer(board: Ints, thread: int) -> Ints:
    return board + _OFFERS + thread % _MOST_QUEUES * _APART


@inline
def _is_open(offer: int, thread: int) -> bool:
    return offer >= _JOB and thread < offer % _JOB


@inline
def _work(board: Ints, thread: int, threads: int) -> None:
    queues = min(threads, _MOST_QUEUES)
    for turn in range(queues):
        if not _drain(board, thread, (thread + turn) % queues):
            return


@inline
def _drain(board: Ints, thread: int, queue: int) -> bool:
    """Claim shrinking runs of jobs. False if the call is over, so that the next starts afresh.

    The posting is read after a claim, which holds it in place.
    """
    while True:
        offer = atomic_load(_offer(board, queue))
        if not _is_open(offer, thread):
            return True
        left, threads = offer // _JOB, offer % _JOB
        queues = min(threads, _MOST_QUEUES)
        count = max(1, left * queues // (board[_CLAIMS] * threads))
        if compare_and_swap(_offer(board, queue), offer, offer - count * _JOB):
            jobs = board[_JOBS]
            lo = board[_FIRST] + jobs * (queue + 1) // queues - left
            if call_address(board[_CODE], lo, lo + count, thread, board[_RECORD]):
                atomic_add(board + _FAILED, 1)
            if atomic_add(board + _DONE, count) + count == jobs:
                return False


@inline
def _spin(board: Ints, count: int) -> int:
    """Yielding lets a busy machine preempt us between jobs rather than in the middle of one."""
    pause()
    if count % 32 == 31:
        call_address(board[_YIELD])
    return count + 1


@inline
def _wake(board: Ints, threads: int) -> None:
    for thread in range(1, threads):
        bed = board + _BEDS + 2 * thread
        if atomic_load(bed) and compare_and_swap(bed, 1, 0):
            call_address(board[_RELEASE], bed[1])


@inline
def _sleep(board: Ints, thread: int) -> None:
    """Announce it, look again, and sleep unless the announcement can be taken back."""
    bed = board + _BEDS + 2 * thread
    atomic_add(bed, 1)
    offer = atomic_load(_offer(board, thread))
    wanted = _is_open(offer, thread) or atomic_load(board + _STOP) != 0
    if not (wanted and compare_and_swap(bed, 1, 0)):
        call_address(board[_ACQUIRE], bed[1], -1)


@routine
def _serve(board: Ints, thread: int) -> None:
    idle = 0
    while not atomic_load(board + _STOP):
        offer = atomic_load(_offer(board, thread))
        if _is_open(offer, thread):
            _work(board, thread, offer % _JOB)
            idle = 0
        elif idle < _SPINS:
            idle = _spin(board, idle)
        else:
            _sleep(board, thread)
            idle = 0


@routine
def _dismiss(board: Ints) -> None:
    atomic_add(board + _STOP, 1)
    _wake(board, MAX_THREADS)


def _held_lock() -> int:
    """CPython's own locks exist on every platform and need no GIL."""
    api = ctypes.pythonapi
    lock: int = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))()
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(("PyThread_acquire_lock", api))(lock, 0)
    return lock


class _Team:
    """Starts helpers as runs ask for them. A forked child begins again with none."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._helpers: list[threading.Thread] = []
        self._slots = memory.aligned(_BEDS + 2 * MAX_THREADS, np.dtype(np.int64))
        self._slots[:] = 0
        self._slots[_NAP_LOCK] = _held_lock()
        system = ctypes.CDLL("kernel32" if os.name == "nt" else None)
        for slot, function in (
            (_ACQUIRE, ctypes.pythonapi.PyThread_acquire_lock_timed),
            (_RELEASE, ctypes.pythonapi.PyThread_release_lock),
            (_YIELD, system.SwitchToThread if os.name == "nt" else system.sched_yield),
        ):
            self._slots[slot] = ctypes.cast(function, ctypes.c_void_p).value
        self._board: int = self._slots.ctypes.data

    def board(self, threads: int) -> int:
        """The board's address, once there are helpers enough for a run on `threads`."""
        if len(self._helpers) < threads - 1:
            # A helper that started but was not listed would get a twin, with the same scratch.
            uninterrupted(self._grow, _serve.call, threads)
        return self._board

    def _grow(self, serve: Callable[..., int], threads: int) -> None:
        for thread in range(len(self._helpers) + 1, threads):
            self._slots[_BEDS + 2 * thread + 1] = _held_lock()
            helper = threading.Thread(
                target=serve, args=(self._board, thread), name=f"flowrt-{thread}", daemon=True
            )
            try:
                helper.start()
            except RuntimeError:  # No more threads are allowed, and the jobs need none.
                return
            self._helpers.append(helper)

    def dismiss(self) -> None:
        """Stop the helpers. Later runs still work, on the calling thread alone."""
        if self._helpers:
            _dismiss.call(self._board)
            for helper in self._helpers:
                helper.join()


TEAM = _Team()
atexit.register(TEAM.dismiss)
after_fork(TEAM.reset)

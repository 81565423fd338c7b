"""A finished tape, and the native loop that plays it with no Python between the calls.

The script is one array of 64-bit words:

    header   where the calls start, where the links start, where the links end
    records  each call's arguments and tables
    calls    kernel address, record position, jobs, rounds, most threads worth using
    links    position of a word, and which of the run's arrays it is an offset into; `~array`
             means that array's list of sizes

A run copies the records to the front of its arena and adds the addresses in, so any number of
threads can run one recording at once.
"""

from __future__ import annotations

import ctypes
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from flowrt_kernels.dtypes import Array, DType
from flowrt_kernels.simd.compiler.kernel import inline, routine
from flowrt_kernels.simd.compiler.language import Ints, address_of, call_address, copy_bytes
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.growth import Extension
from flowrt_kernels.simd.runtime.threads import MAX_THREADS, POOL, share
from flowrt_kernels.simd.runtime.view import Shape, View

HEADER_WORDS, CALL_WORDS = 3, 5

# A run's arrays are its arena, then its inputs, then its outputs.
ARENA = 0

ANY_LENGTH = -1  # In an input's shape.

_BYTES_PER_ITEM = 128  # Of a small Python object, with what it refers to.

# Reading addresses out of the objects saves a microsecond for each array. Both layouts are ABI.
_TUPLE_ITEMS = tuple.__basicsize__ // 8
_ARRAY_DATA = object.__basicsize__ // 8
_ARRAY_SIZES = _ARRAY_DATA + 2


_CLOCK_RETURNS = sys.version_info < (3, 13)


def address_of_data(values: Array) -> int:
    return ctypes.c_int64.from_address(id(values) + 8 * _ARRAY_DATA).value


class KernelError(ValueError):
    """A kernel met a value that it cannot work with. `step` is the label of the mark before it."""

    def __init__(self, problem: str, step: object = None) -> None:
        super().__init__(problem)
        self.step: Any = step


@cache
def _clock() -> int:
    """The C function behind `time.perf_counter_ns`, which needs no GIL."""
    name = "_PyTime_GetPerfCounter" if _CLOCK_RETURNS else "PyTime_PerfCounterRaw"
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@inline
def _read_clock(times: Ints, index: int) -> None:
    """`times[0]` is the clock. It returns the time or, since Python 3.13, stores it."""
    returned = call_address(times[0], address_of(times + index))
    if _CLOCK_RETURNS:
        times[index] = returned


@routine
def _play(
    script: Ints, arrays: Ints, shared_state: Ints, threads: int, first: int, end: int, times: Ints
) -> int:
    """Make calls `first` to `end - 1`. Returns the number of the one that failed, or -1.

    Given `times`, the end of call `n` is noted in `times[n + 2]`.
    """
    calls, links, length = script[0], script[1], script[2]
    objects = arrays + _TUPLE_ITEMS
    records = Ints(Ints(objects[ARENA])[_ARRAY_DATA])
    if first == 0:
        copy_bytes(script, records, 8 * calls)
        for link in range(links, length, 2):
            base = script[link + 1]
            field = _ARRAY_DATA if base >= 0 else _ARRAY_SIZES
            records[script[link]] += Ints(objects[max(base, ~base)])[field]
    for number in range(first, end):
        call = script + calls + CALL_WORDS * number
        record, jobs, rounds = address_of(records + call[1]), call[2], call[3]
        for turn in range(rounds):
            if share(
                shared_state, call[0], record, turn * jobs, jobs, min(threads, call[4]), rounds > 1
            ):
                return number
        if times:
            _read_clock(times, number + 2)
    return -1


@dataclass(slots=True)
class Recording:
    """Kernel calls bound to shapes. Made by `Tape.finish`.

    It holds tuples of plain values, which the garbage collector need not visit.
    """

    script: array[int]
    calls: int
    inputs: Sequence[tuple[Shape, DType]]
    extensions: Sequence[Extension]  # The first outputs, which each run sizes for itself.
    allocations: Sequence[tuple[Shape, DType]]
    outputs: Sequence[int | View]  # One of the run's arrays as it is, or a view.
    constants: Sequence[Array]  # The script holds their addresses.
    own_constant_bytes: int
    arena_bytes: int
    scratch_bytes: int  # For each thread, after the arena.
    most_threads: int
    marks: Sequence[tuple[object, int]]  # A label and the number of its first call.
    problems: dict[int, str]
    pauses: Sequence[int]  # The calls before which a run can be stopped.

    def __post_init__(self) -> None:
        _play.load()

    @property
    def nbytes(self) -> int:
        """About how much memory it keeps for itself."""
        items = len(self.marks) + len(self.inputs) + len(self.outputs) + len(self.constants)
        return 8 * len(self.script) + self.own_constant_bytes + _BYTES_PER_ITEM * (items + 8)

    def run(
        self,
        arrays: Sequence[Array],
        threads: int = 1,
        check: Callable[[], None] | None = None,
        times: int = 0,
    ) -> list[Array]:
        """Outputs are new arrays, perhaps strided, or else views of an input or a constant.

        `check` is called every few milliseconds, and may raise to stop the run.
        """
        threads = max(1, min(threads, self.most_threads, MAX_THREADS))
        memories, first = self._memories(arrays, threads), 0
        if check is not None:
            for end in self.pauses:
                self._make_calls(memories, threads, first, end, times)
                first = end
                check()
        self._make_calls(memories, threads, first, self.calls, times)
        return self._results(memories)

    def profile(
        self, arrays: Sequence[Array], threads: int = 1, check: Callable[[], None] | None = None
    ) -> tuple[list[Array], list[tuple[Any, int, int]]]:
        """Also gives each mark's label, start and end, by `perf_counter_ns`."""
        times = array("q", [_clock(), time.perf_counter_ns(), *[0] * self.calls])
        outputs = self.run(arrays, threads, check, times.buffer_info()[0])
        ends = [first for _, first in self.marks[1:]] + [self.calls]
        marks = zip(self.marks, ends, strict=False)
        return outputs, [(label, times[first + 1], times[end + 1]) for (label, first), end in marks]

    def _memories(self, arrays: Sequence[Array], threads: int) -> tuple[Array, ...]:
        if len(arrays) != len(self.inputs):
            raise ValueError(f"expected {len(self.inputs)} inputs, got {len(arrays)}")
        memories: list[Array] = []
        for given, (shape, dtype) in zip(arrays, self.inputs, strict=False):
            if given.dtype != dtype or (given.shape != shape and not _fits(given.shape, shape)):
                raise ValueError(
                    f"input {len(memories)} must be {dtype}{list(shape)}, "
                    f"got {given.dtype}{list(given.shape)}"
                )
            memories.append(np.asarray(given, order="C"))
        for extension in self.extensions:
            memories.append(extension.allocate(memories))
        for shape, dtype in self.allocations:
            memories.append(np.empty(shape, dtype))
        return memory.borrow_arena(self.arena_bytes + threads * self.scratch_bytes), *memories

    def _make_calls(
        self, memories: tuple[Array, ...], threads: int, first: int, end: int, times: int
    ) -> None:
        if first == end:
            return
        script = self.script.buffer_info()[0]
        failed = _play.call(
            script, id(memories), POOL.shared_state(threads), threads, first, end, times
        )
        if failed >= 0:
            memory.return_arena(memories[ARENA])
            labels = [label for label, start in self.marks if start <= failed]
            raise KernelError(self.problems.get(failed, "a kernel failed"), *labels[-1:])

    def _results(self, memories: tuple[Array, ...]) -> list[Array]:
        memory.return_arena(memories[ARENA])
        return [
            memories[output] if isinstance(output, int) else _as_array(output, memories)
            for output in self.outputs
        ]


def _fits(given: Shape, shape: Shape) -> bool:
    if ANY_LENGTH not in shape or len(given) != len(shape):
        return False
    axis = shape.index(ANY_LENGTH)
    return given[:axis] == shape[:axis] and given[axis + 1 :] == shape[axis + 1 :]


def _as_array(view: View, memories: tuple[Array, ...]) -> Array:
    if 0 in view.shape:
        return np.empty(view.shape, view.dtype)
    buffer, itemsize = view.buffer, view.dtype.itemsize
    owner = memories[buffer.base] if buffer.array is None else buffer.array
    strides = [stride * itemsize for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, owner, view.offset * itemsize, strides)

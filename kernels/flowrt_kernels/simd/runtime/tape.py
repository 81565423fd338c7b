"""Records kernel calls for one set of shapes, and plans the memory that they work in."""

from __future__ import annotations

import math
import operator
import struct
from array import array
from collections.abc import Container, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from flowrt_kernels.dtypes import FLOAT32, INT64, Array, DType
from flowrt_kernels.simd.compiler.kernel import Kernel, inline
from flowrt_kernels.simd.compiler.language import Bytes, Floats, Pointer
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.growth import Extension, Recycler
from flowrt_kernels.simd.runtime.recording import (
    ANY_LENGTH,
    ARENA,
    CALL_WORDS,
    HEADER_WORDS,
    Recording,
    address_of_data,
)
from flowrt_kernels.simd.runtime.view import Buffer, Shape, View, dense_strides

Argument: TypeAlias = "View | float | tuple[Argument, ...] | None"

# Handing work to another core costs about a microsecond, and moves its data between caches.
# A thread is worth it for this much work, which is about four microseconds' worth.
WORK_PER_THREAD = 16_384

# A run that may be stopped checks for that after this much work, which takes some milliseconds.
_WORK_PER_PAUSE = 2**24

MAX_BYTES = 2**48
"""No tensor is larger, so sizes and offsets cannot overflow a kernel's integers."""

ABSOLUTE = -1  # The base of a constant, whose address is known already.
_DTYPES: dict[type, DType] = {
    kind: np.dtype(kind.item)
    for kind in Pointer.__subclasses__()
    if not kind.item.lower().endswith("vector")
}
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")


class Scratch(NamedTuple):
    """The parameter type for what `Tape.scratch` gives."""

    start: Floats
    stride: int


@inline
def thread_scratch(scratch: Scratch, thread: int) -> Floats:
    """This thread's part of the scratch memory."""
    return scratch.start + thread * scratch.stride


class Tape:
    """What launchers write to. Its views belong to it alone, and it is finished once."""

    def __init__(self, planned: Container[Hashable] = ()) -> None:
        self._words = [0] * HEADER_WORDS
        self._calls: list[Any] = []  # Each starts with its kernel, until `finish` has loaded that.
        self._links: list[tuple[int, Buffer, int]] = []  # A word, its buffer and its call.
        self._inputs: list[tuple[Shape, DType]] = []
        self._growing: dict[View, int] = {}  # The axis whose length may change between runs.
        self._extensions: dict[Buffer, Extension] = {}
        self._shapes: dict[Buffer, Buffer] = {}  # An array's sizes, as NumPy holds them in a run.
        self._constants: list[Array] = []
        self._own_bytes = 0  # Of the constants that were made for this tape.
        self._temporaries: list[Buffer] = []  # In order of first use.
        self._records = Buffer(0, ARENA)
        self._scratch = Buffer(0, ARENA)
        self._records.first_use = self._scratch.first_use = 0
        self._marks: list[tuple[object, int]] = []
        self._problems: dict[int, str] = {}
        self._works: list[int] = []
        self.reserved: dict[Hashable, View] = {}
        """Tensors that several launches fill, by keys of their choosing."""
        self.planned = planned
        """The names of the launches that this tape is to get, where the caller knows them."""

    def input(self, shape: Shape, dtype: DType = FLOAT32, growing: int | None = None) -> View:
        """The next of the arrays that each run is given. Kernels may write only to state.

        Runs may give the `growing` axis any length. A launcher must then pass its kernels `length`,
        and rely on neither that size of the view nor the strides before it.
        """
        buffer = Buffer(_size_in_bytes(shape, dtype), ARENA + 1 + len(self._inputs))
        view = View(buffer, 0, shape, dense_strides(shape), dtype)
        if growing is not None:
            self._growing[view] = axis = view.axis(growing)
            shape = (*shape[:axis], ANY_LENGTH, *shape[axis + 1 :])
        self._inputs.append((shape, dtype))
        return view

    def extended(
        self,
        source: View,
        axis: int,
        added: int,
        least: View | None,
        in_place: bool,
        recycler: Recycler,
    ) -> View:
        """An output like the growing input `source`, `added` longer and no shorter than `least`.

        That is one integer, in an input or a constant. Where the length stays the same and the
        caller allows it `in_place`, the output is `source` itself.
        """
        bound: int | Array | None = None
        if least is not None:
            if least.buffer.base == ARENA or least.buffer.size != least.dtype.itemsize:
                raise ValueError(f"a length must be one integer, known before the run, got {least}")
            is_input = least.buffer.array is None
            bound = least.buffer.base - ARENA - 1 if is_input else least.buffer.array
        if self._growing.get(source) != axis:
            raise ValueError(f"{source} is not an input that grows along axis {axis}")
        buffer = Buffer(0, ABSOLUTE)  # `finish` gives it a base.
        view = View(buffer, 0, source.shape, source.strides, source.dtype)
        number = source.buffer.base - ARENA - 1
        self._growing[view] = axis
        self._extensions[buffer] = Extension(number, axis, added, bound, in_place, recycler)
        return view

    def length(self, view: View, axis: int) -> View:
        """For an `Ints` parameter: the size that this axis has in the run."""
        axis = view.axis(axis)
        if self._growing.get(view) != axis:
            return self.table([view.shape[axis]])
        sizes = self._shapes.setdefault(view.buffer, Buffer(0, ABSOLUTE))
        return View(sizes, axis, (), (), INT64)

    def own_constant(self, values: Array) -> View:
        """A constant that was made for these shapes, and so counts in the recording's size."""
        self._own_bytes += values.nbytes
        return self.constant(values)

    def constant(self, values: Array) -> View:
        """An array that recordings share, such as weights. It is copied only if it has gaps."""
        shape, dtype = values.shape, values.dtype
        order = None
        if not values.flags.c_contiguous:
            order = sorted(range(values.ndim), key=lambda axis: -values.strides[axis])
            values = np.ascontiguousarray(values.transpose(order))
        self._constants.append(values)
        buffer = Buffer(_size_in_bytes(shape, dtype), ABSOLUTE, address_of_data(values), values)
        return View(buffer, 0, shape, dense_strides(shape, order), dtype)

    def empty(
        self, shape: Shape, dtype: DType = FLOAT32, order: Sequence[int] | None = None
    ) -> View:
        """Memory that lives from the first call given it to the last, starting on a cache line.

        `order` lists the axes from the outermost in memory: (0, 2, 3, 1) is channels-last.
        """
        buffer = Buffer(_size_in_bytes(shape, dtype), ARENA)
        return View(buffer, 0, shape, dense_strides(shape, order), dtype)

    def may_overwrite(self, result: View, operand: View | None, *others: View | None) -> None:
        """Let `result`, if it is new, take the memory of `operand`, if no later call reads that.

        The next call must read each item of `operand` just before it writes the same item of
        `result`. It may read the `others` at any time.
        """
        if operand is None or any(other and other.buffer is operand.buffer for other in others):
            return
        if result.layout == operand.layout:
            result.buffer.replaces = operand.buffer

    def scratch(self, floats: int) -> tuple[View, int]:
        """Memory for each thread during one call. A call takes one, and divides it as it likes."""
        stride = memory.round_up(floats, memory.ALIGNMENT // 4)
        self._scratch.size = max(self._scratch.size, _size_in_bytes((stride,), FLOAT32))
        return View(self._scratch, 0, (floats,), (1,), FLOAT32), stride

    def table(self, items: Iterable[int | View]) -> View:
        """A list for an `Ints` parameter of the next call. A view becomes its address."""
        start = len(self._words)
        for item in items:
            self._words.append(
                self._point_to(item, len(self._words)) if isinstance(item, View) else item
            )
        return View(self._records, start, (len(self._words) - start,), (1,), INT64)

    def mark(self, label: object) -> None:
        """Begin a step. Profiles and failures name it by `label`."""
        self._marks.append((label, len(self._works)))

    def call(
        self,
        kernel: Kernel,
        jobs: int,
        *arguments: Argument,
        work: int,
        rounds: int = 1,
        problem: str = "",
    ) -> None:
        """Record `kernel(0, jobs, thread, *arguments)`, which threads may share.

        A pointer is given as a view or None, and a NamedTuple as any tuple. `work` is roughly how
        many items a simple loop would get through in the same time. `problem` is the message if
        the kernel returns True.

        With several `rounds`, each of that many `jobs` and that much `work`, a round begins when
        the last has ended. The jobs are numbered through all of them, and a thread with a queue
        to itself takes its part of a round in one run.
        """
        kernel.expect()
        if jobs <= 0:
            return
        record = len(self._words)
        self._write_record(kernel, _flatten(arguments, []))
        self._append_call(kernel, record, jobs, rounds, work, problem)

    def _append_call(
        self, kernel: Kernel, record: int, jobs: int, rounds: int, work: int, problem: str
    ) -> None:
        if problem:
            self._problems[len(self._works)] = problem
        self._calls += kernel, record, jobs, rounds, max(1, min(jobs, work // WORK_PER_THREAD))
        self._works.append(work)

    def finish(self, outputs: Sequence[View]) -> Recording:
        for number, buffer in enumerate(self._extensions, len(self._inputs)):
            buffer.base = ARENA + 1 + number
        for buffer, sizes in self._shapes.items():
            sizes.base = ~buffer.base
        allocations: list[tuple[Shape, DType]] = []
        results = [self._as_output(view, allocations) for view in outputs]
        arena_bytes = self._place_temporaries()
        words, calls = self._words, self._calls
        calls[::CALL_WORDS] = map(Kernel.load, calls[::CALL_WORDS])
        links: list[int] = []
        for position, buffer, _ in self._links:
            words[position] += buffer.start
            if buffer.base != ABSOLUTE:
                links += position, buffer.base
        links_start = len(words) + len(calls)
        words[:HEADER_WORDS] = len(words), links_start, links_start + len(links)
        return Recording(
            script=array("q", words + calls + links),
            calls=len(calls) // CALL_WORDS,
            inputs=tuple(self._inputs),
            extensions=tuple(self._extensions.values()),
            allocations=tuple(allocations),
            outputs=tuple(results),
            constants=tuple(self._constants),
            own_constant_bytes=self._own_bytes,
            arena_bytes=arena_bytes,
            scratch_bytes=self._scratch.size,
            most_threads=max(calls[CALL_WORDS - 1 :: CALL_WORDS], default=1),
            marks=tuple(self._marks),
            problems=self._problems,
            pauses=_pauses(map(operator.mul, self._works, calls[CALL_WORDS - 2 :: CALL_WORDS])),
        )

    def _write_record(self, kernel: Kernel, values: list[Any]) -> None:
        """Integers go in as they are, so only the other parameters need a look."""
        count, floats, pointers = _layout(kernel)
        if len(values) != count:
            raise TypeError(f"{kernel.name} takes {count} values, got {len(values)}")
        for index in floats:
            values[index] = _WORD.unpack(_DOUBLE.pack(values[index]))[0]
        start = len(self._words)
        for index, dtype in pointers:
            view = values[index]
            if view is None:
                values[index] = 0
            elif dtype is None or view.dtype == dtype:
                values[index] = self._point_to(view, start + index)
            else:
                raise ValueError(f"{kernel.name} needs {dtype}, got {view}")
        self._words += values

    def _point_to(self, view: View, position: int) -> int:
        """The word for this position, to which the address of the view's buffer is added."""
        self._link(position, view.buffer)
        return view.offset * view.dtype.itemsize

    def _link(self, position: int, buffer: Buffer) -> None:
        call = len(self._works)
        self._links.append((position, buffer, call))
        if buffer.base != ARENA:
            return
        if buffer is self._scratch and buffer.last_use == call:
            raise TypeError("a call takes one scratch: two would be the same memory")
        buffer.last_use = call
        if buffer.first_use < 0:
            buffer.first_use = call
            self._temporaries.append(buffer)

    def _as_output(self, view: View, allocations: list[tuple[Shape, DType]]) -> int | View:
        """Move the view's buffer out of the arena, into an array that each run allocates."""
        buffer, itemsize = view.buffer, view.dtype.itemsize
        if buffer.base != ARENA:
            return buffer.base if buffer in self._extensions else view
        buffer.base = ARENA + 1 + len(self._inputs) + len(self._extensions) + len(allocations)
        whole = view.size * itemsize == buffer.size and view.is_contiguous
        allocations.append((view.shape if whole else (buffer.size // itemsize,), view.dtype))
        return buffer.base if whole else view

    def _place_temporaries(self) -> int:
        """The arena holds the records, then the temporaries, then each thread's scratch."""
        start = memory.round_up(8 * len(self._words), memory.ALIGNMENT)
        blocks: list[tuple[int, int, int]] = []
        block_of: dict[Buffer | None, int] = {}
        buffers = [buffer for buffer in self._temporaries if buffer.base == ARENA]
        for buffer in buffers:
            block = block_of.get(buffer.replaces)
            # A buffer that an earlier call began to fill, such as a Concat, never passes this test.
            if block is not None and blocks[block][1] == buffer.first_use:
                first_use, _, size = blocks[block]
                blocks[block] = first_use, buffer.last_use, max(size, buffer.size)
            else:
                block = len(blocks)
                blocks.append((buffer.first_use, buffer.last_use, buffer.size))
            block_of[buffer] = block
        offsets, extent = memory.place(blocks)
        for buffer in buffers:
            buffer.start = start + offsets[block_of[buffer]]
        self._scratch.start = start + extent
        return start + extent


def _pauses(works: Iterable[int]) -> tuple[int, ...]:
    pauses, since = [], 0
    for number, work in enumerate(works, 1):
        since += work
        if since > _WORK_PER_PAUSE:
            pauses.append(number)
            since = 0
    return tuple(pauses)


@cache
def _layout(kernel: Kernel) -> tuple[int, list[int], list[tuple[int, DType | None]]]:
    """How many words a record has, which are floats, and which are pointers to what."""
    kinds = list(enumerate(kernel.parameters))
    pointers = [
        (i, None if kind is Bytes else _DTYPES[kind]) for i, kind in kinds if kind in _DTYPES
    ]
    return len(kinds), [i for i, kind in kinds if kind is float], pointers


def _flatten(arguments: tuple[Argument, ...], values: list[Any]) -> list[Any]:
    for argument in arguments:
        if isinstance(argument, tuple):
            _flatten(argument, values)
        else:
            values.append(argument)
    return values


def _size_in_bytes(shape: Shape, dtype: DType) -> int:
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject:
        raise ValueError("vector kernels cannot hold strings")
    if size > MAX_BYTES or (shape and min(shape) < 0):
        raise ValueError(f"cannot allocate a tensor of shape {list(shape)}")
    return size

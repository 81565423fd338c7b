"""The `run` fixture, which puts guard bytes round every buffer that a kernel can touch."""

import math

import numpy as np
import pytest

from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.tape import Tape

GUARD = 512
THREADS = 3
POISON = 0xFF  # As floats these bytes are NaN, so a stray or early read spoils the result.


class Guards:
    def __init__(self):
        self.blocks = []

    def allocate(self, count, dtype=FLOAT32):
        size = count * dtype.itemsize
        room = np.full(size + 2 * GUARD + memory.ALIGNMENT, POISON, np.uint8)
        start = GUARD + -room.ctypes.data % memory.ALIGNMENT
        self.watch(room[:start])
        self.watch(room[start + size :])
        return room[start : start + size].view(dtype)

    def watch(self, array):
        self.blocks.append((array, array.tobytes()))

    def check(self):
        for array, before in self.blocks:
            assert array.tobytes() == before, "a kernel wrote to an input or outside its buffers"


class StridedTape(Tape):
    """An ordinary tape, but that its constants are guarded and keep their strides."""

    def __init__(self, guards):
        super().__init__()
        self.guards = guards

    def constant(self, values):
        strides = tuple(stride // values.itemsize for stride in values.strides)
        reach = [(size - 1) * stride for size, stride in zip(values.shape, strides, strict=True)]
        if values.size == 0:
            return super().constant(values)
        flat = self.guards.allocate(sum(map(abs, reach)) + 1, values.dtype)
        offset = -sum(step for step in reach if step < 0)
        np.lib.stride_tricks.as_strided(flat[offset:], values.shape, values.strides)[...] = values
        self.guards.watch(flat)
        return super().constant(flat).restrided(values.shape, strides, offset)


class GuardedTape(StridedTape):
    """Gives each buffer memory of its own, and shares even the smallest call among threads."""

    def empty(self, shape, dtype=FLOAT32, order=None):
        view = super().empty(shape, dtype, order)
        view.buffer = Tape.constant(self, self.guards.allocate(math.prod(shape), dtype)).buffer
        return view

    def scratch(self, floats):
        stride = memory.round_up(floats, 16) + GUARD
        parts = self.guards.allocate(THREADS * stride).reshape(THREADS, stride)
        self.guards.watch(parts[:, floats:])
        return Tape.constant(self, parts), stride

    def call(self, kernel, jobs, *arguments, work, **options):
        super().call(kernel, jobs, *arguments, work=2**40, **options)


@pytest.fixture
def guards(monkeypatch):
    """Also guards whatever `memory.aligned` gives during the test, such as packed weights."""
    guards = Guards()
    monkeypatch.setattr(memory, "aligned", guards.allocate)
    yield guards
    memory.release_arenas()
    guards.check()


@pytest.fixture
def run(guards):
    """`run(launcher, *args, **kwargs)` gives the result of `launcher(tape, *args, **kwargs)`.

    Arrays among the arguments become views with the same strides. The launcher runs twice: guarded
    on several threads, and on one thread in a planned arena. The bits must be the same.
    """

    def play(tape, threads, launcher, args, kwargs):
        def view(value):
            if isinstance(value, list):
                return [view(item) for item in value]
            return tape.constant(value) if isinstance(value, np.ndarray) else value

        result = launcher(tape, *map(view, args), **{k: view(v) for k, v in kwargs.items()})
        several = isinstance(result, list | tuple)
        arrays = tape.finish(result if several else [result]).run([], threads)
        return arrays, several

    def run(launcher, *args, **kwargs):
        local = Guards()
        arrays, several = play(GuardedTape(local), THREADS, launcher, args, kwargs)
        again, _ = play(StridedTape(local), 1, launcher, args, kwargs)
        local.check()
        for guarded, plain in zip(arrays, again, strict=True):
            np.testing.assert_array_equal(guarded, plain, strict=True)
        return arrays if several else arrays[0]

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.dtypes import INT64, STRING
from flowrt_kernels.simd.compiler.kernel import kernel
from flowrt_kernels.simd.compiler.language import Ints
from flowrt_kernels.simd.kernels.movement.copy import contiguous
from flowrt_kernels.simd.kernels.products.gemm import matmul, pack
from flowrt_kernels.simd.runtime import memory
from flowrt_kernels.simd.runtime.recording import KernelError
from flowrt_kernels.simd.runtime.repeats import RepeatingTape
from flowrt_kernels.simd.runtime.tape import Scratch, Tape


@kernel
def _halve(lo: int, hi: int, thread: int, x: Ints, y: Ints) -> bool:
    for i in range(lo, hi):
        if x[i] % 2:
            return True
        y[i] = x[i] // 2
    return False


@kernel
def _two_scratches(lo: int, hi: int, thread: int, one: Scratch, other: Scratch) -> None:
    pass


def halvings(size, steps):
    tape = Tape()
    x = tape.input((size,), INT64)
    for step in range(steps):
        tape.mark(f"step {step}")
        y = tape.empty(x.shape, INT64)
        tape.call(_halve, size, x, y, work=2**30, problem=f"odd after {step}")
        x = y
    return tape.finish([x])


def test_a_chain_lives_in_two_buffers():
    recording = halvings(10_000, 9)
    assert_array_equal(recording.run([np.arange(10_000) * 512], 2)[0], np.arange(10_000))
    assert 160_000 <= recording.arena_bytes < 161_000


def test_values_survive_until_their_last_use(guards, rng):
    tape, x = Tape(), rng.standard_normal((9, 8), np.float32)
    views, expected = [tape.input(x.shape)], [x]
    for _ in range(60):
        source = int(rng.integers(len(views)))
        shape = expected[source].shape[1], int(rng.choice([3, 8, 40]))
        w = rng.standard_normal(shape, np.float32) / 4
        views.append(matmul(tape, views[source], pack(w)))
        expected.append(expected[source] @ w)
    for y, twin in zip(tape.finish(views[-20:]).run([x]), expected[-20:], strict=True):
        assert_allclose(y, twin, atol=1e-4)


@pytest.mark.parametrize("repeating", [False, True])
@pytest.mark.parametrize("read_later", [False, True])
def test_a_residual_is_overwritten_only_by_its_last_reader(rng, repeating, read_later):
    x, w = rng.standard_normal((1000, 16), np.float32), rng.standard_normal((16, 16), np.float32)
    tape, packed = RepeatingTape(), pack(w)
    source = tape.input(x.shape)

    def add_product(tape, total):
        return matmul(tape, source, packed, residual=total)

    totals = [matmul(tape, source, packed)]
    for step in range(4):
        totals.append(tape.launch(add_product, totals[-1:], "all" if repeating else step))
    other = totals[2] if read_later else source
    recording = tape.finish([matmul(tape, other, packed, residual=totals[-1])])
    expected = (3 * x @ w if read_later else x) @ w + 5 * x @ w
    assert_allclose(recording.run([x], 2)[0], expected, atol=1e-3)
    assert recording.arena_bytes // x.nbytes == 1 + read_later


@kernel
def _add_neighbours(lo: int, hi: int, thread: int, rows: Ints, width: int) -> None:
    for job in range(lo, hi):
        above = rows + job // width * width
        rows[job + width] = above[job % width] + above[(job + width // 2) % width]


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_round_sees_all_of_the_last(threads):
    rows = np.zeros((41, 64), np.int64)
    rows[0] = np.arange(64)
    tape = Tape()
    tape.call(_add_neighbours, 64, tape.constant(rows), 64, work=2**30, rounds=40)
    tape.finish([]).run([], threads)
    assert_array_equal(rows[-1], (rows[0] + np.roll(rows[0], 32)) * 2**39)


def test_blocks_that_are_live_together_never_overlap(rng):
    firsts = np.sort(rng.integers(0, 100, 200))
    blocks = [(f, f + rng.integers(20), rng.integers(1000)) for f in firsts]
    offsets, extent = memory.place(blocks)
    for moment in range(120):
        used = np.zeros(extent, int)
        for (first, last, size), offset in zip(blocks, offsets, strict=True):
            used[offset : offset + size] += first <= moment <= last
            assert offset % memory.ALIGNMENT == 0 and offset + size <= extent
        assert used.max() <= 1


def test_outputs_are_new_arrays_or_views_of_what_they_are():
    tape, x, table = Tape(), np.arange(6, dtype="f4").reshape(2, 3), np.arange(4)
    given = tape.input(x.shape)
    y = contiguous(tape, given.transpose((1, 0)))
    outputs = [y, y.slice(0, None, None, -2), given.slice(1, 1, 3), tape.constant(table)]
    recording = tape.finish(outputs)
    first, second = recording.run([x]), recording.run([np.asfortranarray(x + 1)])
    for result, expected in zip(first, [x.T, x.T[::-2], x[:, 1:], table], strict=True):
        assert_array_equal(result, expected, strict=True)
    assert_array_equal(second[0], x.T + 1)
    assert first[0].flags.owndata and np.shares_memory(first[2], x)


@pytest.fixture
def no_arenas():
    gc.collect()  # An earlier test's session would release the arenas whenever it was collected.
    memory.release_arenas()


def test_recordings_share_one_arena(no_arenas):
    for size in (100_000, 200_000, 100_000):
        halvings(size, 3).run([np.zeros(size, INT64)])
    assert [len(arena) // 3_200_000 for idle in memory._idle_arenas for arena in idle] == [1]


def test_small_runs_leave_a_large_arena_for_the_next_large_run(no_arenas):
    memory.return_arena(large := memory.borrow_arena(2**27))
    assert all(len(memory.borrow_arena(2**20)) < 2**23 for _ in range(8))
    assert memory.borrow_arena(2**27) is large


@pytest.mark.parametrize("threads", [1, 3])
def test_a_failure_names_its_step_and_the_next_run_works(threads):
    recording, x = halvings(500, 4), np.full(500, 16)
    x[377] = 4
    with pytest.raises(KernelError, match="odd after 2") as failure:
        recording.run([x], threads)
    assert failure.value.step == "step 2"
    assert_array_equal(recording.run([x * 4], threads)[0], x // 4)


def test_a_profile_gives_the_result_and_each_step_in_order():
    [y], spans = halvings(5, 3).profile([np.arange(5) * 8])
    assert y.tolist() == [0, 1, 2, 3, 4]
    assert [label for label, _, _ in spans] == ["step 0", "step 1", "step 2"]
    times = [time for _, *span in spans for time in span]
    assert times == sorted(times)


def test_mistakes_are_named():
    recording, tape = halvings(3, 1), Tape()
    with pytest.raises(ValueError, match=r"input 0 must be int64\[3\], got int64\[4\]"):
        recording.run([np.arange(4)])
    with pytest.raises(ValueError, match=r"got float64\[3\]"):
        recording.run([np.zeros(3)])
    with pytest.raises(ValueError, match="expected 1 inputs, got 0"):
        recording.run([])
    with pytest.raises(ValueError, match="cannot hold strings"):
        tape.input((1,), STRING)
    for shape in [(2**40, 2**40), (-1, -1)]:
        with pytest.raises(ValueError, match="cannot allocate"):
            tape.empty(shape)
    with pytest.raises(TypeError, match="takes 2 values, got 1"):
        tape.call(_halve, 1, None, work=0)
    with pytest.raises(TypeError, match="one scratch"):
        tape.call(_two_scratches, 1, tape.scratch(1), tape.scratch(1), work=0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x.transpose((0, 0)), "not a permutation"),
        (lambda x: x.reshaped((5,)), "cannot reshape"),
        (lambda x: x.reshaped((-2, -3)), "cannot reshape"),
        (lambda x: x.broadcast_to((3,)), "does not broadcast"),
        (lambda x: x.broadcast_to((4, 3)), "does not broadcast"),
        (lambda x: x.split(1, [4, -1]), "cannot split"),
        (lambda x: x.slice(2, 0, 1), "has no axis 2"),
        (lambda x: x.restrided((2, 3), (3, 1), 1), "reaches outside"),
        (lambda x: x.restrided((2,), (-1,)), "reaches outside"),
        (lambda x: x.restrided((-2,), (-9,)), "reaches outside"),
    ],
)
def test_a_view_cannot_leave_its_buffer(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(Tape().input((2, 3)))

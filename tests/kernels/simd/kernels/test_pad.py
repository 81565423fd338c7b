import numpy as np
import pytest

from flowrt_kernels.simd.kernels.movement.pad import pad
from flowrt_kernels.simd.runtime.tape import Tape


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_any_borders_even_wider_than_the_tensor(run, rng, mode):
    for _ in range(80):
        shape = rng.integers(1, [3, 6, 34][rng.integers(3)], rng.integers(1, 4))
        x = rng.standard_normal(shape, np.float32).T
        borders = [tuple(rng.choice([0, 0, 1, 2, 11], 2).tolist()) for _ in shape]
        fill = {"constant_values": 7} if mode == "constant" else {}
        got = run(pad, x, borders, mode, np.array(7, np.float32))
        np.testing.assert_array_equal(got, np.pad(x, borders, mode, **fill), strict=True)


def test_an_empty_tensor_takes_only_a_constant(run):
    x, fill = np.zeros((0, 2), np.float32), np.array(7, np.float32)
    assert run(pad, x, [(1, 0), (0, 1)], "constant", fill).tolist() == [[7, 7, 7]]
    with pytest.raises(ValueError, match="empty axis"):
        run(pad, x, [(1, 0), (0, 1)], "edge", fill)


@pytest.mark.parametrize("mode", ["wrap", "reflect"])
def test_a_wide_border_takes_few_copies(mode):
    tape, x = Tape(), np.float32([1, 2, 3])
    y = pad(tape, tape.constant(x), [(7, 10**5)], mode, tape.constant(np.float32(0)[...]))
    recording = tape.finish([y])
    assert recording.calls < 30
    np.testing.assert_array_equal(recording.run([])[0], np.pad(x, (7, 10**5), mode))

import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.ops.spatial.interpolation import Taps
from flowrt_kernels.ops.spatial.resize import Method, passes, plan_axes, resize
from flowrt_kernels.simd.kernels.spatial.resize import resample
from tests.kernels.simd.images import images, normal, small_sizes, spoil


def check(run, x, sizes, mode, transform="half_pixel", antialias=False):
    sizes, method = np.array(sizes), Method(mode, transform, "floor", antialias=antialias)

    def launch(tape, x):
        plan = plan_axes(x.shape, None, None, sizes, None, "stretch", method)
        for axis, taps in passes(x.shape, plan, method):
            x = resample(tape, x, axis, taps)
        return x

    attributes = {"coordinate_transformation_mode": transform, "antialias": antialias}
    with np.errstate(invalid="ignore"):
        expected = resize(x, None, None, sizes, mode=mode, nearest_mode="floor", **attributes)
    assert_allclose(run(launch, x), expected, rtol=0, atol=2e-6 * (mode != "nearest"), strict=True)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_every_size_with_nan_and_infinities(run, rng, mode):
    for channels, *sizes in [*small_sizes(rng, 5), (70, 20, 30, 80, 120), (1, 1, 9000, 1, 20_000)]:
        x = spoil(rng, images(rng, 2, channels, *sizes[:2]))
        transform = str(rng.choice(["half_pixel", "align_corners", "asymmetric"]))
        new = (2, channels if rng.integers(4) else 5, *sizes[2:])
        check(run, x, new, mode, transform, antialias=bool(rng.integers(2)))


def test_empty_results(run, rng):
    check(run, normal(rng, 0, 2, 3), (0, 2, 6), "linear")
    check(run, normal(rng, 1, 2, 3), (1, 4, 0), "nearest")
    check(run, normal(rng, 1, 0, 3), (1, 4, 0), "nearest")


@pytest.mark.parametrize("cell", [-1, 3])
def test_taps_outside_the_axis_are_refused(run, rng, cell):
    taps = Taps(np.array([[0, cell]]), np.ones((1, 2)))
    with pytest.raises(ValueError, match=r"do not suit axis 1 of float32\[2,3\]"):
        run(lambda tape, x: resample(tape, x, 1, taps), normal(rng, 2, 3))

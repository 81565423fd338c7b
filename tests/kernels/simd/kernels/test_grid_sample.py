import numpy as np
import pytest
from numpy.testing import assert_allclose

from flowrt_kernels.ops.spatial import warping
from flowrt_kernels.simd.kernels.spatial.grid_sample import grid_sample
from tests.kernels.simd.images import images, normal, small_sizes, spoil


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("aligned", [False, True])
def test_points_inside_outside_and_nowhere(run, rng, padding, aligned):
    empty = [(0, 3, 3, 2), (3, 0, 3, 2), (3, 3, 3, 0)]
    for channels, height, width, points in small_sizes(rng, 4) + empty:
        x = spoil(rng, images(rng, 2, channels, height, width))
        grid = spoil(rng, normal(rng, 2, 2, 3, points).transpose(0, 2, 3, 1))
        grid[0, 0, :1] = 1e30, -1e30
        with np.errstate(invalid="ignore"):
            expected = warping.grid_sample(x, grid, align_corners=aligned, padding_mode=padding)
        y = run(grid_sample, x, grid, align_corners=aligned, border=padding == "border")
        assert_allclose(y, expected, rtol=0, atol=3e-5, strict=True)


def test_a_grid_for_another_batch_is_refused(run, rng):
    x, grid = normal(rng, 2, 3, 4, 4), normal(rng, 1, 4, 4, 2)
    with pytest.raises(ValueError, match=r"need a grid .* got float32\[2,3,4,4\] and"):
        run(grid_sample, x, grid, align_corners=False, border=False)

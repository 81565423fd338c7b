import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from flowrt_kernels.ops.spatial import pooling
from flowrt_kernels.ops.spatial.windows import Window
from flowrt_kernels.ops.statistics import normalization
from flowrt_kernels.simd.kernels.spatial.pool import average_pool, max_pool
from flowrt_kernels.simd.kernels.statistics.group_norm import group_norm
from flowrt_kernels.simd.kernels.statistics.reduction import (
    LARGEST,
    SMALLEST,
    global_average,
    mean,
    reduce,
)
from tests.kernels.simd.images import images, normal, small_sizes, spoil, window_attributes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LARGE = [(2, 70, 41, 39), (1, 3, 150, 150), (1, 1, 600_000), (1, 4200, 3)]
EMPTY = [(0, 3, 4, 4), (2, 0, 4, 4), (2, 3, 0, 4)]


def shapes(rng):
    for channels, *size in small_sizes(rng, 3):
        yield rng.integers(1, 4), channels, *size[: rng.integers(1, 3)]


def check_pools(run, x, **attributes):
    window = Window.from_attributes(attributes)
    assert_array_equal(run(max_pool, x, window), pooling.max_pool(x, **attributes), strict=True)
    for padding in (False, True):
        expected = pooling.average_pool(x, count_include_pad=padding, **attributes)
        assert_allclose(run(average_pool, x, window, padding), expected, atol=2e-6, strict=True)


def test_windows_at_every_size_with_nan_and_infinities(run, rng):
    for shape in [*shapes(rng), *LARGE]:
        kernel, attributes = window_attributes(rng, shape[2:])
        x = spoil(rng, images(rng, *shape))
        check_pools(run, x, kernel_shape=kernel, ceil_mode=int(rng.integers(2)), **attributes)


def test_a_window_of_more_taps_than_a_table_usually_holds(run, rng):
    check_pools(run, images(rng, 1, 5, 60, 60), kernel_shape=(50, 50), strides=(3, 3))


@pytest.mark.parametrize("shape", EMPTY)
def test_windows_over_nothing(run, rng, shape):
    check_pools(run, normal(rng, *shape), kernel_shape=(2, 2), pads=(1, 1, 1, 1))


def test_global_average(run, rng):
    for shape in [*shapes(rng), *LARGE, *EMPTY, (3, 5), (2, 9, 3, 4, 5)]:
        x = spoil(rng, images(rng, *shape))
        assert_allclose(
            run(global_average, x), pooling.global_average_pool(x), atol=1e-6, strict=True
        )


def test_mean_over_any_axes(run, rng):
    for shape in [*shapes(rng), *LARGE, *EMPTY]:
        x, axes = images(rng, *shape), tuple(np.flatnonzero(rng.integers(2, size=len(shape))))
        expected = np.nan_to_num(x.mean(axes, np.float64, keepdims=True)).astype("f4")
        assert_allclose(run(mean, x, axes), expected, atol=1e-6, strict=True)
    assert run(mean, np.array(3, "f4"), ()) == 3


@pytest.mark.parametrize("channels", [1, 2])
def test_long_means_do_not_drift(run, channels):
    x = np.full((2_000_000, channels), 0.1, "f4")
    assert_allclose(run(mean, x, (0,)), 0.1, rtol=5e-6)


def test_instance_norm_far_from_zero(run, rng):
    for shape in [*shapes(rng), *LARGE, *EMPTY, (3, 5), (2, 9, 3, 4, 5)]:
        x = spoil(rng, images(rng, *shape))
        x += 100
        scale, bias = normal(rng, 2, shape[1])
        expected = normalization.instance_normalization(x.astype("f8"), scale, bias, epsilon=0.5)
        assert_allclose(run(group_norm, x, scale, bias, epsilon=0.5), expected, atol=2e-4)


@pytest.mark.parametrize("groups", [1, 3])
def test_group_norm(run, rng, groups):
    for batch, width, *size in [*shapes(rng), *LARGE[:2], *EMPTY, (3, 5)]:
        x = images(rng, batch, groups * width, *size)
        x += 10 * rng.random(x.shape[:2] + (1,) * len(size), np.float32)
        spoil(rng, x[1:])
        scale, bias = normal(rng, 2, groups * width)
        expected = normalization.group_normalization(
            x.astype("f8"), scale, bias, num_groups=groups, epsilon=0.5, stash_type=11
        )
        y = run(group_norm, x, scale, bias, epsilon=0.5, groups=groups)
        assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "twin", "empty"), [(LARGEST, np.max, -np.inf), (SMALLEST, np.min, np.inf)]
)
def test_extremes_over_any_axes(run, rng, kind, twin, empty):
    for shape in [*shapes(rng), *LARGE, *EMPTY]:
        x = spoil(rng, images(rng, *shape))
        x += rng.choice([-9, 9])
        axes = tuple(np.flatnonzero(rng.integers(2, size=x.ndim)).tolist())
        expected = twin(x, axes, keepdims=True, initial=empty)
        assert_array_equal(run(reduce, x, axes, kind), expected, strict=True)


def test_mistakes_are_named(run, rng):
    x = normal(rng, 1, 2, 3, 3)
    with pytest.raises(ValueError, match=r"window of \[5, 5\] must fit"):
        run(max_pool, x, Window.of((5, 5)))
    with pytest.raises(ValueError, match="and 1 more, got 2 more"):
        run(average_pool, x, Window.of((2,)))
    with pytest.raises(ValueError, match="a channel axis, got rank 1"):
        run(global_average, x[0, 0, 0])
    with pytest.raises(ValueError, match="has no axis 4"):
        run(mean, x, (4,))
    with pytest.raises(ValueError, match=r"scale must have shape \[2\], got \[3\]"):
        run(group_norm, x, *x[0, 0, :2], epsilon=0)
    with pytest.raises(ValueError, match="must divide the 2 channels, got 3"):
        run(group_norm, x, *x[0, :, 0, :2], epsilon=0, groups=3)

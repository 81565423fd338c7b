import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute, floats
from tests.support import assert_match, normal


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "rank"), [("linear", 2), ("nearest", 2), ("cubic", 2), ("linear", 3), ("nearest", 3)]
)
def test_grid_sample(mode, rank, padding_mode, align_corners):
    x, grid = normal(2, 3, *(4, 5, 3)[:rank]), 2 * normal(2, *(6, 7, 2)[:rank], rank)
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    Node("GridSample", x, grid, **attributes).matches()


def test_grid_sample_names_its_modes_differently_in_opset_16():
    Node("GridSample", normal(1, 2, 4, 4), normal(1, 3, 3, 2), opset=16, mode="bicubic").matches()


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0]), ("border", [np.inf, 2])])
def test_far_points_read_only_the_padding(padding, expected):
    grid = floats([[-1e30], [np.inf]])
    (y,) = compute("GridSample", floats([[np.inf, 2]]), grid, padding_mode=padding, mode="nearest")
    assert y.ravel().tolist() == expected


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 3, 4, 5)])
def test_affine_grid(size, align_corners):
    rank = len(size) - 2
    Node("AffineGrid", normal(2, rank, rank + 1), size, align_corners=align_corners).matches()
    identity = np.tile(np.eye(rank, rank + 1, dtype=np.float32), (2, 1, 1))
    (grid,) = compute("AffineGrid", identity, size, align_corners=align_corners)
    x = normal(*size)
    assert_match(compute("GridSample", x, grid, align_corners=align_corners), [x])


def test_mismatched_shapes_are_refused():
    with pytest.raises(ValueError, match="needs a grid"):
        compute("GridSample", normal(2, 1, 3, 3), normal(1, 3, 3, 2))
    with pytest.raises(ValueError, match="theta must be"):
        compute("AffineGrid", normal(1, 2, 3), (2, 1, 3, 3))
    with pytest.raises(ValueError, match="offset must have shape"):
        compute("DeformConv", normal(1, 1, 3, 3), normal(1, 1, 2, 2), normal(1, 4, 2, 2))


def test_a_single_cell_lies_in_the_middle():
    (grid,) = compute("AffineGrid", floats([[1, 0, 0], [0, 1, 0]]), (1, 1, 1, 2), align_corners=1)
    assert grid.tolist() == [[[[-1, 0], [1, 0]]]]

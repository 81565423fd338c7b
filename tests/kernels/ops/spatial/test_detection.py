import numpy as np
import pytest

from tests.kernels.ops.nodes import Node, compute, floats
from tests.support import normal

# Inside, across the edges, tiny, of no size, and wholly outside.
BOXES = floats([1, 2, 13, 11], [-5, -3, 30, 9], [4.2, 4.1, 4.6, 5], [3, 3, 3, 3], [40, 40, 50, 50])
IMAGES = np.array([1, 0, 0, 1, 1])


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
def test_roi_align(mode, sampling_ratio, opset):
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "mode": mode}
    inputs = (normal(2, 3, 8, 9), BOXES, IMAGES)
    Node("RoiAlign", *inputs, opset=opset, sampling_ratio=sampling_ratio, **attributes).matches()


@pytest.mark.parametrize("scale", [0.5, 1.0])
def test_max_roi_pool(scale):
    inputs = (normal(2, 3, 8, 9), np.column_stack([IMAGES, BOXES]).astype(np.float32))
    Node("MaxRoiPool", *inputs, opset=21, pooled_shape=(2, 4), spatial_scale=scale).matches()


def test_no_boxes():
    assert compute("RoiAlign", normal(2, 3, 4, 4), BOXES[:0], IMAGES[:0])[0].shape == (0, 3, 1, 1)
    assert compute("NonMaxSuppression", normal(1, 0, 4), normal(1, 2, 0), 5)[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("box", "image", "error", "message"),
    [
        ([0, 0, 1, 1], -1, IndexError, "batch index -1"),
        ([0, 0, np.nan, 1], 0, ValueError, "finite"),
        ([0, 0, 1e9, 1e9], 0, ValueError, "a box may take"),
    ],
)
def test_bad_boxes_are_refused(box, image, error, message):
    with pytest.raises(error, match=message):
        compute("RoiAlign", normal(1, 1, 4, 4), floats(box), [image])


@pytest.mark.parametrize("center_point_box", [0, 1])
@pytest.mark.parametrize("limit", [0, 3, 2**63 - 1])
@pytest.mark.parametrize("overlap", [0, 0.3, 1])
def test_non_max_suppression(center_point_box, limit, overlap):
    boxes, scores = np.abs(normal(2, 40, 4)), np.round(3 * normal(2, 3, 40))  # rounded, for ties
    boxes[:, :4] = 1
    inputs = (boxes, scores, [limit], floats(overlap), floats(-1.5))
    Node("NonMaxSuppression", *inputs, center_point_box=center_point_box).matches()


@pytest.mark.parametrize(("least_score", "kept"), [(0.4, [0, 1]), (0.5, [0])])
def test_an_overlap_may_equal_its_threshold_but_a_score_may_not(least_score, kept):
    boxes, scores = floats([[0, 0, 1, 2], [0, 0, 1, 1]]), floats([[0.9, 0.5]])
    thresholds = floats(0.5), floats(least_score)
    (selected,) = Node("NonMaxSuppression", boxes, scores, [9], *thresholds).matches()
    assert selected[:, 2].tolist() == kept

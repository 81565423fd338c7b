import numpy as np
import pytest

from flowrt_kernels.sizes import symbol
from flowrt_kernels.specs import Spec
from tests.kernels.ops.nodes import Node, compute, floats, infer
from tests.support import normal

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]
METHODS = [
    *({"nearest_mode": m} for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "linear", "antialias": 1, "exclude_outside": 1},
    {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
]


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_every_method(method, transform):
    x, attributes = normal(2, 2, 7, 10), {"coordinate_transformation_mode": transform, **method}
    for scales in [(2, 0.5), (0.62, 1.7), (3, 0.7)]:
        Node("Resize", x, None, floats(1, 1, *scales), **attributes).matches()
    Node("Resize", x, None, None, (2, 2, 12, 3), **attributes).matches()


@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_axes_and_aspect_ratio(policy):
    attributes = {"axes": (3, 2), "keep_aspect_ratio_policy": policy, "mode": "linear"}
    Node("Resize", normal(1, 2, 5, 8), None, None, (11, 4), **attributes).matches()


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("size", [(1, 4), (4, 7)])
def test_crop(mode, size):
    roi, crop = floats(0, 0, 0.12, -0.3, 1, 1, 0.85, 1.23), "tf_crop_and_resize"
    attributes = {"coordinate_transformation_mode": crop, "extrapolation_value": 9.0, "mode": mode}
    Node("Resize", normal(1, 2, 5, 6), roi, None, (1, 2, *size), **attributes).matches()


def test_a_crop_to_the_same_size_still_crops():
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    (y,) = compute("Resize", floats(0, 2, 4), floats(1, 0.5), None, (3,), **attributes)
    assert y.tolist() == [4, 3, 2]


@pytest.mark.parametrize(
    ("mode", "cells"), [("round_prefer_floor", [0, 2, 4, 5]), ("round_prefer_ceil", [1, 2, 4, 6])]
)
def test_ties_survive_a_scale_that_is_not_stored_exactly(mode, cells):
    attributes = {"coordinate_transformation_mode": "half_pixel_symmetric", "nearest_mode": mode}
    assert compute("Resize", np.arange(7), None, floats(0.6), **attributes)[0].tolist() == cells


def test_a_crop_by_scales_is_sized_by_its_region():
    attributes = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    (y,) = compute("Resize", floats(0, 1, 2, 3), floats(0, 0.5), floats(2), **attributes)
    assert y.tolist() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_versions(mode):
    x, up = normal(1, 2, 5, 6), floats(1, 1, 2, 1.5)
    Node("Upsample", x, opset=7, scales=tuple(up.tolist()), mode=mode).matches()
    Node("Upsample", x, up, opset=9, mode=mode).matches()
    Node("Resize", x, floats(1, 1, 0.6, 2.5), opset=10, mode=mode).matches()
    Node("Resize", x, floats(), floats(), (1, 2, 3, 9), opset=11, mode=mode).matches()


@pytest.mark.parametrize(("length", "scale"), [(30, 300), (9000, 1 / 300)])
def test_long_signals(length, scale):
    Node("Resize", normal(1, 2, length), None, floats(1, 1, scale), mode="linear").matches()


def test_nearest_by_sizes_is_exact_on_cell_boundaries():
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for old, new in [(14, 46), (26, 22), (6, 74)]:
        (y,) = compute("Resize", np.arange(old), None, None, (new,), **attributes)
        assert y.tolist() == [cell * old // new for cell in range(new)]


def test_an_infinity_with_no_weight_does_not_spread():
    attributes = {"coordinate_transformation_mode": "align_corners", "mode": "linear"}
    (y,) = compute("Resize", floats(1, np.inf), None, None, (3,), **attributes)
    assert y.tolist() == [1, np.inf, np.inf]


def test_integers_saturate_where_a_cubic_overshoots():
    x = np.uint8([0, 0, 255, 255])
    (y,) = compute("Resize", x, None, floats(2), mode="cubic")
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


def test_strings_and_empty_tensors():
    assert compute("Resize", np.array(["a", "b"], object), None, floats(2))[0].tolist() == [*"aabb"]
    assert compute("Resize", normal(0, 2), None, floats(1, 2))[0].shape == (0, 4)
    assert compute("Resize", normal(0, 2), None, None, (0, 3))[0].shape == (0, 3)


def test_whole_scales_keep_sizes_symbolic():
    n, h = symbol("n"), symbol("h")
    (spec,) = infer("Resize", Spec(shape=(n, h)), None, Spec.of(floats(1, 2)))
    assert spec.shape == (n, 2 * h)


@pytest.mark.parametrize(
    ("inputs", "attributes", "message"),
    [
        ((), {}, "got neither"),
        ((floats(1, 2), (2, 2)), {}, "got both"),
        ((floats(2),), {}, "scales must have 2 values"),
        ((floats(1, 0),), {}, "positive"),
        ((None, (2, -1)), {}, "negative"),
        ((floats(1, 2),), {"mode": "area"}, "mode must be one of"),
        ((floats(1, 2),), {"axes": (1, -1)}, "distinct"),
        ((floats(1, 2),), {"coordinate_transformation_mode": "tf_crop_and_resize"}, "roi must"),
    ],
)
def test_bad_input_is_refused(inputs, attributes, message):
    with pytest.raises(ValueError, match=message):
        compute("Resize", normal(2, 2), None, *inputs, **attributes)


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
def test_integers_round_as_in_onnxruntime(dtype, antialias):
    x = np.array([[[[0, 3, 10], [100, 7, 7]]]], dtype)
    x = x if dtype == np.uint8 or antialias else -x
    Node("Resize", x, None, floats(1, 1, 1, 4), mode="linear", antialias=antialias).matches()


def test_a_flat_integer_image_stays_flat():
    flat = np.full((1, 1, 7, 7), 255, np.uint8)
    assert (compute("Resize", flat, None, floats(1, 1, 3.3, 1.7), mode="linear")[0] == 255).all()

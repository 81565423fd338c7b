import ml_dtypes
import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes
from tests.support import normal

f32 = np.float32


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((), {}),
        ((1,), {}),
        ((7,), {}),
        ((3,), {"axis": 0}),
        ((5,), {"axis": -1}),
        ((3, 3, 5), {"block_size": 3}),
        ((3, 7, 1), {"block_size": 8, "axis": -1}),
    ],
)
def test_both_directions_are_bit_equal_with_onnxruntime(dtype, shape, attributes):
    scale, zero = np.abs(normal(*shape)) / f32(50), codes(dtype, *shape)
    (y,) = Node("QuantizeLinear", normal(3, 7, 5), scale, zero, opset=21, **attributes).matches(0)
    Node("DequantizeLinear", y, scale, zero, opset=21, **attributes).matches(0)


def test_ties_round_to_even_before_an_odd_zero_point_and_large_values_saturate():
    x = f32([0.5, 1.5, 2.5, -0.5, 3e9, -3e9, np.inf, -np.inf])
    (y,) = Node("QuantizeLinear", x, f32(1), np.int8(1), opset=13).run()
    assert y.tolist() == [1, 3, 3, 1, 127, -128, 127, -128]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (ml_dtypes.int4, [-8, 2, 7]),
        (ml_dtypes.uint2, [0, 2, 3]),
        (ml_dtypes.float4_e2m1fn, [-6, 2, 6]),
        (ml_dtypes.float8_e4m3fn, [-448, 2, 448]),
        (ml_dtypes.float8_e5m2, [-57344, 2, 57344]),
    ],
)
def test_small_types_saturate(dtype, expected):
    zero = np.zeros((), dtype)
    (y,) = Node("QuantizeLinear", f32([-1e9, 4, np.inf]), f32(2), zero, opset=25).run()
    (back,) = Node("DequantizeLinear", y, f32(2), zero, opset=25).run()
    assert y.dtype == dtype
    assert (back / 2).tolist() == expected


def test_the_scale_sets_the_precision_from_opset_23():
    x, scale, zero = np.float16([1000]), np.float16(0.125 + 2**-10), np.int16(0)

    def quantized(**options):
        return Node("QuantizeLinear", x, scale, zero, **options).run()[0].item()

    assert quantized(opset=21) == quantized(opset=23, precision=1) == 7938
    assert quantized(opset=23) == 7936


@pytest.mark.parametrize(
    "x", [normal(9, 31), np.abs(normal(40)), -np.abs(normal(40)), np.zeros(3, f32), f32(2)]
)
def test_dynamic_quantization_is_bit_equal_with_onnxruntime(x):
    Node("DynamicQuantizeLinear", x, outputs=3).matches(0)


def test_dynamic_quantization_of_nothing():
    y, scale, zero = Node("DynamicQuantizeLinear", normal(0, 3), outputs=3).run()
    assert (y.shape, scale, zero) == ((0, 3), 1, 0)


@pytest.mark.parametrize(
    ("scale", "attributes", "message"),
    [
        (np.ones(4, f32), {}, r"axis 1 must have shape \[6\]"),
        (np.ones((4, 2), f32), {"block_size": 2}, r"block of 2 .* \[4, 3\]"),
        (np.ones(4, f32), {"axis": 2}, "out of range"),
        (f32(1), {"output_dtype": 1}, "not a type that values are quantized to"),
    ],
)
def test_parameters_that_do_not_fit_are_refused(scale, attributes, message):
    with pytest.raises(FlowrtError, match=message):
        Node("QuantizeLinear", normal(4, 6), scale, **attributes).run()

import ml_dtypes
import numpy as np
import pytest

from flowrt.errors import FlowrtError
from flowrt_kernels.dtypes import STRING, from_code, to_code
from flowrt_kernels.ops.pointwise.casts import convert
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate

CASTABLE = [from_code(code) for code in range(1, 29) if code not in (14, 15)]


def cast(x, dtype, opset=28, **attributes):
    return evaluate("Cast", x, to=to_code(np.dtype(dtype)), opset=opset, **attributes)


@pytest.mark.parametrize("source", CASTABLE, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 2), (2,)])
def test_one_survives_every_pair_of_types(source, shape):
    ones = np.ones(shape, np.float32)
    for target in CASTABLE:
        converted = convert(convert(ones, source), target)
        assert (type(converted), converted.dtype) == (np.ndarray, target)
        assert_exactly(convert(converted, ones.dtype), ones)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_floats_are_formatted_as_in_onnxruntime(dtype):
    x = dtype([0, -0.0, 1, 0.1, -314.15926, 1e-7, 60000, np.inf, -np.inf, np.nan])
    Node("Cast", x, to=to_code(STRING)).matches_each()


@pytest.mark.parametrize("x", [[True, False], [-(2**63), 2**63 - 1], np.uint8([200])])
def test_integers_are_formatted_as_in_onnxruntime(x):
    Node("Cast", x, to=to_code(STRING)).matches_each()


def test_strings_are_read():
    texts = np.array(["1E2", "+inf", "-INF", "nan", "0.5"], object)
    assert_exactly(cast(texts, np.float32), np.float32([100, np.inf, -np.inf, np.nan, 0.5]))
    texts = np.array(["9007199254740993", "-100.5"], object)
    assert_exactly(cast(texts, np.int64), [9007199254740993, -100])
    with pytest.raises(FlowrtError, match="cannot read 'hello' as float32"):
        cast(np.array(["hello"], object), np.float32)


def test_wrapping_and_rounding_to_integers():
    assert_exactly(cast(np.int16([200, -200]), np.int8), np.int8([-56, 56]))
    assert_exactly(cast([9, -9], ml_dtypes.int4), np.array([-7, 7], ml_dtypes.int4))
    assert_exactly(cast(np.float32([1.9, -1.9]), np.int32), np.int32([1, -1]))
    assert_exactly(cast([1.9, -2.5], ml_dtypes.int4), np.array([2, -2], ml_dtypes.int4))
    assert_exactly(cast(np.float32([-0.0, 0.1, np.nan]), bool), [False, True, True])


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.float16])
def test_doubles_are_rounded_once(dtype):
    step = float(ml_dtypes.finfo(dtype).eps)
    near_ties = [1 + step / 2 + 1e-12, 1 + step / 2, -1 - 1.5 * step + 1e-12]
    assert_exactly(cast(near_ties, dtype), np.array([1 + step, 1, -1 - step], dtype))


def test_large_integers_are_rounded_once():
    result = cast(np.int32([2**30 + 2**22 + 1]), ml_dtypes.bfloat16)
    assert float(result[0]) == 2**30 + 2**23


@pytest.mark.parametrize(
    ("dtype", "settings", "expected"),
    [
        (ml_dtypes.float8_e4m3fn, {}, [448, -448]),
        (ml_dtypes.float8_e4m3fn, {"saturate": 0}, [np.nan, np.nan]),
        (ml_dtypes.float8_e5m2, {"saturate": 0}, [np.inf, -np.inf]),
        (ml_dtypes.float8_e4m3fnuz, {}, [240, -240]),
        (ml_dtypes.float8_e4m3fnuz, {"opset": 23}, [240, np.nan]),
        (ml_dtypes.float4_e2m1fn, {}, [6, -6]),
        (ml_dtypes.bfloat16, {}, [np.inf, -np.inf]),
    ],
)
def test_overflow(dtype, settings, expected):
    assert_exactly(cast([1e300, -np.inf], dtype, **settings), np.array(expected, dtype))


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, [1, 2, 2, 2.0**-127, 2.0**127]),
        ({"round_mode": "down"}, [1, 1, 1, 2.0**-127, 2.0**127]),
        ({"round_mode": "nearest", "saturate": 0}, [1, 1, 2, np.nan, np.nan]),
    ],
)
def test_powers_of_two(attributes, expected):
    result = cast(np.float32([1, 1.25, 1.5, 0, np.inf]), ml_dtypes.float8_e8m0fnu, **attributes)
    assert_exactly(result.astype(np.float64), expected)


def test_bit_casts_need_equal_widths():
    unsigned = to_code(np.dtype(ml_dtypes.uint4))
    result = evaluate("BitCast", np.array([-1], ml_dtypes.int4), to=unsigned, opset=26)
    assert_exactly(result, np.array([15], ml_dtypes.uint4))
    with pytest.raises(FlowrtError, match="same number of bits"):
        evaluate("BitCast", np.int8([1]), to=unsigned, opset=26)

"""Without VNNI, ONNX Runtime's uint8 by int8 product saturates unless the weights fit 7 bits."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import flowrt
from flowrt_kernels.ops.quantization import products
from tests.kernels.ops.nodes import Node, codes
from tests.support import assert_match, normal, run, run_onnxruntime

f32, u8, i8 = np.float32, np.uint8, np.int8


@pytest.mark.parametrize("inner", [0, 1, 258, 259, 3001, 40001])
def test_extreme_sums_are_exact_and_wrap_at_32_bits(inner):
    a, b = np.full((2, inner), 255, u8), np.full((inner, 3), 127, i8)
    a[1], b[:, 1] = codes(u8, inner), codes(i8, inner)
    (y,) = Node("MatMulInteger", a, b, None, i8(-128)).run()
    assert_match([y], [(a.astype(np.int64) @ (b.astype(np.int64) + 128)).astype(np.int32)])


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        ((4, 4), (4, 4), (4, 1), (4,)),
        ((2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4)),
        ((2, 3, 5), (5, 4), (), (4,)),
        ((5,), (2, 5, 4), (), ()),
        ((3, 5), (5,), (3, 1), ()),
    ],
)
def test_zero_points_for_rows_and_columns(a, b, a_zero, b_zero):
    a, b, a_zero, b_zero = codes(u8, *a), codes(i8, *b), codes(u8, *a_zero), codes(i8, *b_zero)
    expected = (a.astype(np.int32) - a_zero) @ (b.astype(np.int32) - b_zero)
    for rows in (a_zero, a_zero.ravel()) if a.ndim == 2 else (a_zero,):
        assert_match(Node("MatMulInteger", a, b, rows, b_zero).run(), [expected])


@pytest.mark.parametrize(("constant", "decodings"), [((1, 3), 1), ((1,), 2), ((3,), 2)])
def test_weights_are_kept_only_if_they_and_their_zero_point_are_constant(
    constant, decodings, monkeypatch
):
    seen, decode = [], products.matrix_weights
    monkeypatch.setattr(products, "matrix_weights", lambda *x: seen.append(1) or decode(*x))
    node = Node("MatMulInteger", codes(u8, 20, 9), codes(u8, 9, 20), None, u8(3), constant=constant)
    with flowrt.InferenceSession(node.model) as session:
        for feeds in (node.feeds, {name: np.asarray(x // 2) for name, x in node.feeds.items()}):
            assert_match(session.run(None, feeds), run_onnxruntime(node.model, feeds))
    assert len(seen) == decodings


@pytest.mark.parametrize(("left", "right"), [(u8, u8), (u8, i8), (i8, i8)])
@pytest.mark.parametrize("columns", [(), (9,)])
def test_qlinear_matmul(left, right, columns):
    a = codes(left, 2, 7, 33), f32(0.02), left(5)
    b_scale = np.abs(normal(*columns)) / f32(40)
    b = codes(right, 33, 9, limit=63), b_scale, codes(right, *columns, limit=9)
    Node("QLinearMatMul", *a, *b, f32(0.3), left(41), opset=20, constant=range(1, 8)).matches()


def test_qlinear_matmul_scales_rows_of_a_product_with_a_vector():
    a, b = (u8([[1, 2], [3, 4]]), f32([1, 2]), u8([0, 1])), (u8([1, 1]), f32(1), u8(0))
    assert Node("QLinearMatMul", *a, *b, f32(1), u8(0)).run()[0].tolist() == [3, 10]


def test_qlinear_matmul_of_float8():
    f8 = ml_dtypes.float8_e4m3fn
    a, b = np.array([[0.5, 1.5], [448, 448]], f8), np.array([[2], [0.25]], f8)
    one, zero = f32(1), np.zeros((), f8)
    (y,) = Node("QLinearMatMul", a, one, zero, b, one, zero, one, zero).run()
    assert y.astype(f32).tolist() == [[1.375], [448]]


WINDOWS = [
    ((2, 4, 9, 8), (6, 4, 3, 3), {"pads": (1, 0, 2, 1)}),
    ((1, 4, 9, 8), (6, 2, 2, 3), {"group": 2, "strides": (2, 1), "auto_pad": "SAME_UPPER"}),
    ((2, 6, 17), (6, 1, 3), {"group": 6, "dilations": (2,), "pads": (2, 2)}),
    ((1, 300, 3, 3), (6, 300, 3, 3), {}),
]


@pytest.mark.parametrize(("x", "w", "attributes"), WINDOWS)
def test_conv_integer(x, w, attributes):
    Node("ConvInteger", codes(u8, *x), codes(u8, *w), u8(77), u8(3), **attributes).matches()


def test_conv_integer_takes_a_zero_point_for_each_filter():
    x, w = np.ones((1, 1, 2), u8), np.full((2, 1, 2), 5, u8)
    assert Node("ConvInteger", x, w, None, u8([1, 4])).run()[0].tolist() == [[[8], [2]]]


@pytest.mark.parametrize(("x", "w", "attributes"), WINDOWS)
@pytest.mark.parametrize("dtype", [u8, i8])
def test_qlinear_conv(x, w, attributes, dtype):
    x = codes(dtype, *x), f32(0.02), dtype(77)
    w = codes(i8, *w, limit=63), np.abs(normal(6)) / f32(90), np.zeros(6, i8)
    bias = codes(np.int32, 6, limit=3000)
    Node("QLinearConv", *x, *w, f32(0.11), dtype(60), bias, **attributes).matches()


def test_operands_wider_than_a_byte_are_refused():
    with pytest.raises(ValueError, match="8 bits"):
        products.matrix_weights(codes(np.int16, 2, 2), None)


@pytest.mark.minilm
def test_quantized_minilm_is_bit_equal_with_onnxruntime_node_by_node():
    from huggingface_hub import hf_hub_download

    model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    ids = codes(np.int64, 2, 37, limit=9000) + 10000
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    pooled, wanted = (runner(model, feeds)[0].mean(1) for runner in (run, run_onnxruntime))
    cosines = (pooled * wanted).sum(1) / np.linalg.norm(pooled, axis=1)
    assert (cosines / np.linalg.norm(wanted, axis=1)).min() > 0.985

    kinds = ("DynamicQuantizeLinear", "MatMulInteger", "DequantizeLinear")
    nodes = [node for node in model.graph.node if node.op_type in kinds]
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    inner = sorted({name for node in nodes for name in (*node.input, *node.output)} - set(values))
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, inner))
    values.update(zip(inner, run_onnxruntime(model, feeds), strict=True))
    assert {node.op_type for node in nodes} == set(kinds)
    for node in nodes:
        single = Node(node.op_type, *map(values.get, node.input), outputs=len(node.output))
        assert_match(single.run(), [values[name] for name in node.output], 0)

import ml_dtypes
import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes
from tests.support import assert_match, normal

u8 = np.uint8


def nbits(*extra, bits=4, inner=80, dtype=np.float32, flat=False, **options):
    blocks = -(-inner // 32)
    scales = normal(6, blocks).astype(dtype)
    inputs = normal(2, 3, inner).astype(dtype), codes(u8, 6, blocks, 4 * bits)
    options.update(K=inner, N=6, bits=bits, block_size=32, constant=range(1, 6))
    scales = scales.ravel() if flat else scales
    return Node("com.microsoft.MatMulNBits", *inputs, scales, *extra, **options)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("inner", [80, 96])
def test_matmul_nbits(bits, inner):
    zeros = codes(u8, 6, -(-3 * bits // 8))
    nbits(bits=bits, inner=inner).matches()
    nbits(zeros, None, normal(6), bits=bits, inner=inner).matches()
    nbits(zeros.ravel(), bits=bits, inner=inner, flat=True).matches()


def test_matmul_nbits_variants():
    nbits(normal(6, 3) + 8).matches()
    nbits(normal(6, 3) + 8, codes(u8, 96, limit=2).astype(np.int32), inner=96).matches()
    nbits(dtype=np.float16).matches(3e-3)


def test_accuracy_level_4_rounds_each_block_of_a_row_to_int8():
    x = np.zeros((2, 32), np.float32)
    x[:, [0, 1, 16, 17]] = [[127, 1.4, 254, 3.2], [12.7, 0.14, 0, 0]]
    ones = np.full((1, 2, 8), 0x99, u8), np.ones((1, 2), np.float32)
    for level, sums in ((4, [[386], [12.8]]), (1, [[385.6], [12.84]])):
        options = {"K": 32, "N": 1, "block_size": 16, "accuracy_level": level}
        node = Node("com.microsoft.MatMulNBits", x, *ones, **options)
        assert_match(node.run(), [np.float32(sums)], 1e-6)


def test_groups_in_their_natural_order_change_nothing():
    zeros, groups = codes(u8, 6, 2), np.arange(80, dtype=np.int32) // 32
    assert_match(nbits(zeros, groups).run(), nbits(zeros).reference(), 1e-5)


def test_empty_weights_leave_the_bias():
    inputs = normal(2, 32), np.zeros((0, 1, 16), u8), normal(0), None, None, normal(6)
    Node("com.microsoft.MatMulNBits", *inputs, K=32, N=6, block_size=32, constant=[5]).matches(0)


def test_weights_in_a_gpu_layout_are_refused():
    with pytest.raises(FlowrtError, match="weight_prepacked"):
        nbits(weight_prepacked=1).run()


INDICES = np.int64([[0, -1], [3, 2]])


def gather(*inputs, **options):
    name = "com.microsoft.GatherBlockQuantized"
    return Node(name, *inputs, constant=(0, 2, 3), **{"block_size": 16, **options})


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", [False, True])
def test_gather_from_bytes(bits, zeros):
    extra = [codes(u8, 5, -(-3 * bits // 8))] if zeros else []
    gather(codes(u8, 5, 6 * bits), INDICES, normal(5, 3), *extra, bits=bits).matches(0)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize(("axis", "blocked"), [(0, 1), (1, 1), (-1, 1), (1, 2)])
def test_gather_from_four_bit_types(dtype, axis, blocked):
    blocks = (4, 2, 18) if blocked == 1 else (4, 20, 2)
    data, zeros = (codes(u8, *shape).astype(dtype) for shape in ((4, 20, 18), blocks))
    gather(data, INDICES, normal(*blocks), zeros, gather_axis=axis, quantize_axis=blocked).matches(
        0
    )


def test_gather_from_float8_with_one_scale_and_an_index_out_of_range():
    data, scale = normal(5, 20).astype(ml_dtypes.float8_e4m3fn), np.float32([[3]])
    expected = data[[4, 0]].astype(np.float32) * np.float32([[3], [0]])
    assert_match(gather(data, np.int32([4, 5]), scale, block_size=0).run(), [expected], 0)

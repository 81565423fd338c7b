import numpy as np
import pytest

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes
from tests.support import assert_match, normal


def bnb4(a, K, N, block_size=16, constant=(1, 2), **options):
    weights = codes(np.uint8, -(-K * N // 2)), normal(-(-K * N // block_size)).astype(a.dtype)
    options = {"K": K, "N": N, "block_size": block_size, "quant_type": 1, **options}
    return Node("com.microsoft.MatMulBnb4", a, *weights, constant=constant, **options)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("K", "N", "block_size"), [(32, 6, 16), (21, 7, 64), (3, 3, 256)])
@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_product(quant_type, K, N, block_size, constant):
    bnb4(normal(2, 3, K), K, N, block_size, constant, quant_type=quant_type).matches()


@pytest.mark.parametrize("constant", [(), (1, 2)])
def test_weights_that_are_not_transposed(constant):
    """ONNX Runtime's CPU transposes them whatever `transB` says, against its own schema."""
    (transposed,) = bnb4(np.eye(21, dtype=np.float32), 21, 7).reference()
    a = normal(3, 7)
    assert_match(bnb4(a, 21, 7, constant=constant, transB=0).run(), [a @ transposed.T], 1e-5)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_every_level_is_onnxruntimes(quant_type):
    inputs = np.eye(16, dtype=np.float32), np.arange(1, 256, 34, np.uint8), np.float32([1])
    options = {"K": 16, "N": 1, "block_size": 16, "quant_type": quant_type}
    Node("com.microsoft.MatMulBnb4", *inputs, **options).matches(0)


def test_half_precision():
    half = bnb4(normal(3, 32).astype(np.float16), 32, 6).run()
    assert half[0].dtype == np.float16
    assert_match([half[0].astype(np.float32)], bnb4(normal(3, 32), 32, 6).reference(), 3e-3)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"quant_type": 2}, "quant_type must"),
        ({"block_size": 24}, "power of two"),
        ({"block_size": 32}, "absmax must hold 6"),
        ({"N": 7}, "B must hold 112"),
    ],
)
def test_refusals(changed, message):
    node = bnb4(normal(3, 32), 32, 6)
    node.attributes |= changed
    with pytest.raises(FlowrtError, match=message):
        node.run()

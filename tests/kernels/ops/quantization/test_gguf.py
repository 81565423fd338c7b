import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from flowrt.errors import FlowrtError
from tests.kernels.ops.nodes import Node, codes

BYTES_FOR_256 = {
    "q1_0": 36,
    "q2_0": 72,
    "q4_0": 144,
    "q4_1": 160,
    "q5_0": 176,
    "q5_1": 192,
    "q8_0": 272,
    "q8_1": 288,
    "q2_k": 84,
    "q3_k": 110,
    "q4_k": 144,
    "q5_k": 176,
    "q6_k": 210,
    "q8_k": 292,
    "iq4_nl": 144,
    "iq4_xs": 136,
    "tq1_0": 54,
    "tq2_0": 66,
    "mxfp4": 136,
    "nvfp4": 144,
}


@pytest.mark.parametrize(("kind", "length"), BYTES_FOR_256.items())
def test_any_bytes_decode_as_in_the_reference(kind, length):
    payload = codes(np.uint8, 64 * length)
    node = Node("DequantizePacked", payload, opset=29, format=f"gguf:{kind}", shape=(32, 512))
    with np.errstate(all="ignore"):
        (expected,) = ReferenceEvaluator(node.model).run(None, node.feeds)
    np.testing.assert_array_equal(node.run()[0], expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "shape", "message"),
    [
        ("iq2_xxs", (256,), "'gguf:iq2_xxs' is not supported"),
        ("q4_0", (2, 16), "multiple of 32"),
        ("q4_0", (2**40, 32), r"uint8\[\d+\]"),
    ],
)
def test_refusals(kind, shape, message):
    payload = codes(np.uint8, 18)
    with pytest.raises(FlowrtError, match=message):
        Node("DequantizePacked", payload, opset=29, format=f"gguf:{kind}", shape=shape).run()

"""The newest versions of ONNX that flowrt implements, whichever onnx package is installed.

A later opset may change what an operator means, so raise these only with the kernels.
"""

from collections.abc import Mapping

NEWEST_IR_VERSION = 14
NEWEST_OPSETS: Mapping[str, int] = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "ai.onnx.training": 1,
}

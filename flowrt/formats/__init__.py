"""Load model files as graphs. No other package works with protobuf messages."""

from flowrt.formats.load import ModelSource, load_model
from flowrt.formats.onnx.constraints import check_types

__all__ = ["ModelSource", "check_types", "load_model"]

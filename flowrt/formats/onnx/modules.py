"""The PyTorch module that a node came from, which the dynamo exporter keeps out of its name."""

import re

from onnx import NodeProto

from flowrt.formats.onnx.declarations import text

# Its value is a list in Python's notation: the modules from the outside in, then the operation.
_KEY = "pkg.torch.onnx.name_scopes"
_NO_MODULE = "_empty_nn_module_stack"
_LONGEST_PATH = 400


def module_scope(node: NodeProto) -> str:
    """``/encoder/layer.0`` for ``encoder.layer.0``, as PyTorch's older exporter writes it."""
    for entry in node.metadata_props:
        if entry.key == _KEY:
            modules = re.findall(r"'([^']*)'", text(entry.value))[:-1]
            if modules and modules[-1] and not modules[-1].startswith(_NO_MODULE):
                return "/" + re.sub(r"\.(?!\d)", "/", modules[-1][:_LONGEST_PATH])
    return ""

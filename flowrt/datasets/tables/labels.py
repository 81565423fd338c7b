"""The labels of a classifier's probabilities, where the model gives these as a plain tensor."""

from typing import Any

from flowrt.graph.model import Model
from flowrt.graph.node import Node

_KEEP_THE_ORDER = ("Identity", "Cast", "Softmax", "ai.onnx.ml.Normalizer")
_LABEL_ATTRIBUTES = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")


def class_labels(model: Model) -> dict[str, list[Any]]:
    """The labels along the last axis of each output that has some."""
    graph, labels = model.graph, {}
    for name, value in zip(model.outputs, graph.outputs, strict=True):
        while (node := graph.producer(value)) and _keeps_the_order(model, node):
            value = node.inputs[0]
        if node is None:
            continue
        found = next(filter(None, map(node.attributes.get, _LABEL_ATTRIBUTES)), None)
        if found and node.op == "ai.onnx.ml.ZipMap":
            labels[name] = sorted(set(found))
        elif found and node.outputs[1:] == (value,):
            labels[name] = list(found)
    return labels


def _keeps_the_order(model: Model, node: Node) -> bool:
    # A converter may scale the probabilities by a constant.
    is_scaling = node.op in ("Mul", "Div") and node.inputs[1] in model.graph.constants
    return is_scaling or node.op in _KEEP_THE_ORDER

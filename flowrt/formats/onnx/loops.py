"""A Loop's body may declare its counter and condition with shape [1], as TensorFlow's exports do.

ONNX Runtime then passes them so. Here the body reshapes them itself, so that every back end can
pass scalars.
"""

from collections.abc import Callable

import numpy as np
from onnx import GraphProto

from flowrt.graph import Graph, Node, Weight
from flowrt_kernels.registry import require_operator


def reshape_loop_scalars(body: Graph, proto: GraphProto, claim: Callable[[str], str]) -> None:
    """Add those reshapes to `body`. `claim` makes a name unique in the model."""
    ranks = [len(value.type.tensor_type.shape.dim) for value in proto.input[:2]]
    for index, (value, rank) in enumerate(zip(body.inputs, ranks, strict=False)):
        if rank:
            scalar, shape, name = (
                claim(f"{value}/{end}") for end in ("scalar", "shape", "Reshape")
            )
            body.inputs[index] = scalar
            body.constants[shape] = Weight.of(np.array([1], np.int64))
            body.add(
                Node(name, require_operator("Reshape"), (scalar, shape), (value,), origins=(name,))
            )

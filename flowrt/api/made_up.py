"""Values for an input that nobody has given, so that a model can be timed or warmed up."""

import math

import numpy as np

from flowrt.errors import InvalidArgument
from flowrt.graph import Graph
from flowrt_kernels.dtypes import STRING, Array, DType

_MOST_ELEMENTS = 2**48


def make_up(
    dtype: DType | None,
    shape: tuple[int, ...],
    random: np.random.Generator,
    category: int | str | None = None,
) -> Array:
    if math.prod(shape) > _MOST_ELEMENTS:
        raise InvalidArgument(f"an input of shape {list(shape)} is too large to make up")
    if category is not None and isinstance(category, str) == (dtype == STRING):
        return np.full(shape, category, dtype)
    if dtype == STRING:
        return np.full(shape, "text", STRING)
    if dtype is not None and dtype.kind in "biu":
        # Ones are valid as token ids, as masks and as most indices.
        return np.ones(shape, dtype)
    return np.asarray(random.standard_normal(shape), dtype)


def first_category(graph: Graph, name: str) -> int | str | None:
    """Of a one-hot encoder that reads this input, since it may refuse any other value."""
    reached = [name]
    for value in reached:
        for node in graph.consumers(value):
            if node.op == "ai.onnx.ml.OneHotEncoder":
                known = [*(node.attribute("cats_strings") or node.attribute("cats_int64s") or ())]
                return known[0] if known else None
            if (node.operator.moves_data or node.op == "Cast") and node.inputs[0] == value:
                reached += node.writes
    return None

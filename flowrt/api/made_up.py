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


def known_category(graph: Graph, name: str) -> int | str | None:
    """A value that every one-hot encoder of this input knows, since they may refuse any other."""
    reached, lists = [name], []
    for value in reached:
        for node in graph.consumers(value):
            if node.op == "ai.onnx.ml.OneHotEncoder":
                lists.append(node.attribute("cats_strings") or node.attribute("cats_int64s") or ())
            elif (node.operator.moves_data or node.op == "Cast") and node.inputs[0] == value:
                reached += node.writes
    candidates = [1, *lists[0]] if lists else []
    return next((each for each in candidates if all(each in known for known in lists)), None)

"""Run a model on made-up inputs, so that its first request waits for no compiler."""

import math

import numpy as np

from flowrt.api.made_up import known_category, make_up
from flowrt.api.session import InferenceSession
from flowrt.errors import ClusterUnavailable, FlowrtError
from flowrt_kernels import sizes
from flowrt_kernels.specs import Spec, Value

# Rows, and the other free sizes. One row, a few and many each have kernels of their own.
_USUAL = ((1, 128), (1, 1), (2, 16))
_MANY_ROWS, _SMALL_ROW_VALUES = (32, 16), 4096
# Tried in turn for a model that takes none of those, such as one that halves an image often.
_OTHERS = ((1, 256), (1, 224), (1, 512), (1, 3))


def warm_up(session: InferenceSession) -> None:
    """Raises the first error if no run passes."""
    errors: list[FlowrtError] = []

    def passes(rows: int, size: int) -> bool:
        try:
            session.run(None, made_up_feeds(session, rows, size))
        except ClusterUnavailable:
            raise
        except FlowrtError as error:
            errors.append(error)
            return False
        return True

    row = made_up_feeds(session, 1, _MANY_ROWS[1]).values()
    is_small = sum(math.prod(getattr(value, "shape", ())) for value in row) <= _SMALL_ROW_VALUES
    usual = [passes(*each) for each in ([*_USUAL, _MANY_ROWS] if is_small else _USUAL)]
    if not any(usual) and not any(passes(*each) for each in _OTHERS):
        raise errors[0]


def made_up_feeds(session: InferenceSession, rows: int, size: int) -> dict[str, Value]:
    random, chosen = np.random.default_rng(0), dict[sizes.Dim, int]()

    def length(axis: int, dim: sizes.Dim) -> int:
        if isinstance(dim, int):
            return dim
        # A decoder's mask spans its cache and its new tokens, which adds up if the cache is empty.
        is_cache = repr(dim).startswith("past") and repr(dim).isidentifier()
        return chosen.setdefault(dim, 0 if is_cache else size if axis else rows)

    def value(spec: Spec, category: int | str | None = None) -> Value:
        if spec.kind == "tensor":
            shape = (rows,) if spec.shape is None else [length(*d) for d in enumerate(spec.shape)]
            return make_up(spec.dtype, tuple(shape), random, category)
        if spec.kind == "sequence":
            return [value(spec.element or Spec())]
        return {} if spec.kind == "map" else None

    model = session._engine.model
    needed = {name: spec for name, spec in model.inputs.items() if name not in model.defaults}
    return {name: value(spec, known_category(model.graph, name)) for name, spec in needed.items()}

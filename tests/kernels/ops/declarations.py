"""Hold what an operator declares, its shapes and its batch axes, to what its kernel gave."""

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.registry import Call
from flowrt_kernels.specs import Spec


def call_of(operator, specs, attributes, outputs):
    return Call(specs, {**operator.defaults, **attributes}, outputs)


def inferred(operator, specs, attributes, outputs):
    claims = operator.infer(call_of(operator, specs, attributes, outputs))
    return [claims] if isinstance(claims, Spec) else list(claims)


def _symbolic(x):
    return Spec(x.dtype, tuple(sizes.symbol(f"n{size}") for size in x.shape))


def _typed(x):
    return Spec(x.dtype)


def _unknown(x):
    return Spec()


# What is known of the first input, and of the others.
_KNOWLEDGE = [
    *((first, rest) for first in (Spec.of, _symbolic, _typed) for rest in (Spec.of, _typed)),
    (_symbolic, _symbolic),
    (_unknown, _unknown),
]


def check_shapes(operator, inputs, attributes, results):
    """However little is known of the inputs, whatever the rule claims must be so."""
    values = {f"n{size}": size for x in inputs if x is not None for size in x.shape}
    for first, rest in _KNOWLEDGE:
        specs = [None if x is None else (rest if at else first)(x) for at, x in enumerate(inputs)]
        claims = inferred(operator, specs, attributes, len(results))
        for claim, result in zip(claims[: len(results)], results, strict=True):
            if claim.kind != "tensor":
                continue
            assert claim.dtype == result.dtype or (claim.dtype is None and first is _unknown)
            assert claim.shape is not None or (first, rest) != (Spec.of, Spec.of)
            if claim.shape is not None:
                for dim, size in zip(claim.shape, result.shape, strict=True):
                    assert sizes.is_unknown(dim) or sizes.substitute(dim, values) == size


def check_batch_axes(operator, inputs, attributes, results):
    """Run the node on two parts of each batch axis. Returns how many were long enough."""
    if not callable(operator.rows) or not all(isinstance(y, np.ndarray) for y in results):
        return 0
    specs = [None if x is None else Spec.of(x) for x in inputs]
    batch_axes = operator.rows(call_of(operator, specs, attributes, len(results)))
    long = [
        (batch_axis, n)
        for batch_axis in batch_axes
        if (n := _length(batch_axis, inputs, results)) > 1
    ]
    for batch_axis, length in long:
        for rows in (range(1), range(1, length)):
            parts = _cut(batch_axis, inputs, rows, length)
            for index, got in enumerate(run_kernel(operator, parts, attributes, len(results))):
                _assert_part(got, results[index], rows, batch_axis.output_axis(index))
    return len(long)


def run_kernel(operator, inputs, attributes, outputs):
    with np.errstate(all="ignore"):
        result = operator.bind(attributes, outputs, lambda: [None] * len(inputs))(*inputs)
    results = result[:outputs] if isinstance(result, tuple) else [result]
    return [np.asarray(y) if isinstance(y, np.generic) else y for y in results]


def _length(batch_axis, inputs, results):
    """The length of the batch axis, or 0 if it is not the same throughout."""
    lengths = {y.shape[batch_axis.output_axis(index)] for index, y in enumerate(results)}
    for index, axis in batch_axis.inputs.items():
        if inputs[index].shape[axis] != 1 or index not in batch_axis.broadcast:
            lengths.add(inputs[index].shape[axis])
    return lengths.pop() if len(lengths) == 1 else 0


def _cut(batch_axis, inputs, rows, length):
    parts = list(inputs)
    for index, axis in batch_axis.inputs.items():
        if inputs[index].shape[axis] == length:
            parts[index] = inputs[index].take(rows, axis)
    for index, element in batch_axis.stated:
        stated = inputs[index] if index < len(inputs) else None
        if stated is not None and 0 <= element < stated.size and stated[element] == length:
            parts[index] = stated.copy()
            parts[index][element] = len(rows)
    return parts


def _assert_part(got, whole, rows, axis):
    wanted = whole.take(rows, axis)
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if wanted.dtype.kind in "Obiu":
        np.testing.assert_array_equal(got, wanted)
    else:
        got, wanted, whole = (x.astype(np.float64) for x in (got, wanted, whole))
        largest = np.abs(whole[np.isfinite(whole)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-3 * largest)

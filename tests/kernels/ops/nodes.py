"""Run one node, check what its operator declares, and compare with ONNX Runtime."""

from functools import cached_property

import numpy as np
from onnx import helper, numpy_helper

from flowrt_kernels.registry import all_operators, require_operator
from tests.kernels.ops.declarations import check_batch_axes, check_shapes, inferred, run_kernel
from tests.support import assert_match, run, run_onnxruntime

# Recent, and complete in ONNX Runtime.
USUAL_OPSETS = {"": 23, "com.microsoft": 1, "ai.onnx.ml": 5}


class Node:
    """`name` may start with a domain. An input of None is left out.

    Inputs are read-only, with their memory in reverse axis order. Those at the positions in
    `constant` are initializers.
    """

    def __init__(self, name, *inputs, outputs=1, opset=None, constant=(), attributes=(), **named):
        domain, _, name = name.rpartition(".")
        self.opset = opset or max(USUAL_OPSETS.get(domain, 1), min(all_operators()[domain, name]))
        self.operator = require_operator(name, domain, self.opset)
        self.inputs = [None if x is None else _awkward(x) for x in inputs]
        self.attributes = {k: v for k, v in dict(attributes, **named).items() if v is not None}
        self.outputs = outputs
        given = {at: x for at, x in enumerate(self.inputs) if x is not None}
        self.feeds = {f"x{at}": x for at, x in given.items() if at not in constant}
        self.weights = {f"x{at}": x for at, x in given.items() if at in constant}

    @cached_property
    def model(self):
        name, domain = self.operator.name, self.operator.domain
        sources = ["" if x is None else f"x{at}" for at, x in enumerate(self.inputs)]
        results = [f"y{at}" for at in range(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(name, sources, results, domain=domain, **self.attributes)],
            name,
            [_declared(source, x) for source, x in self.feeds.items()],
            [helper.make_empty_tensor_value_info(result) for result in results],
            [numpy_helper.from_array(x, source) for source, x in self.weights.items()],
        )
        opsets = {**USUAL_OPSETS, domain: self.opset}
        imports = [helper.make_opsetid(*opset) for opset in opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def compute(self):
        """The outputs of the bare kernel, whose errors are its own."""
        self.operator.check([x is not None for x in self.inputs], list(self.attributes))
        return self._checked(run_kernel(self.operator, self.inputs, self.attributes, self.outputs))

    def run(self):
        """The outputs of a session."""
        return self._checked(run(self.model, self.feeds, optimize=False))

    def reference(self):
        return run_onnxruntime(self.model, self.feeds)

    def matches(self, tolerance=1e-5):
        """Floats may differ from ONNX Runtime's by `tolerance` of the largest."""
        results = self.run()
        assert_match(results, self.reference(), tolerance)
        return results

    def matches_each(self, rtol=1e-5, atol=1e-6):
        """Floats may differ from ONNX Runtime's by `rtol` of themselves, and `atol`."""
        for got, wanted in zip(self.run(), self.reference(), strict=True):
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(got, wanted, rtol, atol, strict=True)
            else:
                assert_exactly(got, wanted)

    def matches_within_a_code(self):
        """Formulas that are equal on paper may round a near tie differently."""
        (got,), (wanted,) = self.run(), self.reference()
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        difference = np.abs(got.astype(int) - wanted)
        assert difference.max() <= 1
        assert difference.mean() < 0.05

    def _checked(self, results):
        check_shapes(self.operator, self.inputs, self.attributes, results)
        check_batch_axes(self.operator, self.inputs, self.attributes, results)
        return results


def _awkward(x):
    array = np.array(x, order="F")
    array.flags.writeable = False
    return array


def _declared(name, x):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)


def compute(*node, **settings):
    return Node(*node, **settings).compute()


def evaluate(*node, **settings):
    """The node's output, or a list of several."""
    results = Node(*node, **settings).run()
    return results[0] if len(results) == 1 else results


def infer(name, *specs, opset=None, outputs=1, **attributes):
    return inferred(require_operator(name, opset=opset), specs, attributes, outputs)


def assert_exactly(actual, expected):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind not in "Obiu":  # NumPy finds NaN only in its own float types
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)


def codes(dtype, *shape, limit=None):
    """Seeded integers over the type's range, or those of them no larger than `limit`."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if limit is not None:
        low, high = max(low, -limit), min(high, limit)
    return np.random.default_rng([7, *shape]).integers(low, high + 1, shape).astype(dtype)


def draw(rng, low, high, count):
    """`count` whole numbers from `low` to `high` inclusive."""
    return tuple(rng.integers(low, high + 1, count).tolist())


def floats(*values):
    return np.array(values, np.float32)

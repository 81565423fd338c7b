"""The small models that runtimes get wrong, run every way. See tests/data/cases/README.md."""

import itertools
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

import flowrt
from tests.support import options

CASES = sorted((Path(__file__).parent / "data" / "cases").glob("*.onnxtxt"))
LEVELS = list(flowrt.GraphOptimizationLevel)
WAYS = [*((level, "vector") for level in LEVELS), (LEVELS[0], "numpy"), (LEVELS[-1], "numpy")]


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
@pytest.mark.parametrize(("level", "kernels"), WAYS, ids=lambda way: getattr(way, "name", way))
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, level, kernels, scheduler, stages):
    feeds, expected = stored(path, "in:"), stored(path, "out:")
    tolerance = stored(path, "").get("tolerance", (1e-5, 1e-6))
    chosen = options(graph_optimization_level=level, scheduler=scheduler, stages=stages)
    chosen.kernels = kernels
    with flowrt.InferenceSession(onnx.parser.parse_model(path.read_text()), chosen) as session:
        names = [output.name for output in session.get_outputs()]

        def run():
            return dict(zip(names, session.run(None, feeds), strict=True))

        first, second = run(), run()
        assert_equal(first, expected, *tolerance)
        everything = [*first.values(), *second.values(), *feeds.values()]
        for one, other in itertools.combinations(everything, 2):
            assert not np.shares_memory(one, other)
        for output in first.values():
            output[...] = 77
        assert_equal(second, expected, *tolerance)
        assert_equal(run(), expected, *tolerance)
    for name, original in stored(path, "in:").items():
        assert feeds[name].tobytes() == original.tobytes()


def stored(path, prefix):
    with np.load(path.with_suffix(".npz")) as arrays:
        return {key.removeprefix(prefix): arrays[key] for key in arrays if key.startswith(prefix)}


def assert_equal(actual, expected, rtol, atol):
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual[name], wanted, rtol, atol, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name, strict=True)

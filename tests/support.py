"""Build small models from ONNX text, run them, and compare results."""

import numpy as np
import onnx
import onnx.parser

import flowrt


def parse(text, opset=18, **weights):
    """A model from the text of one graph. Keyword arrays become its initializers."""
    imports = f'"": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def options(optimize=True, **fields):
    """`optimize=False` is the oracle: the model as written, on the plain NumPy operators."""
    chosen = flowrt.SessionOptions()
    if not optimize:
        chosen.graph_optimization_level = flowrt.GraphOptimizationLevel.ORT_DISABLE_ALL
        chosen.kernels = "numpy"
    for name, value in fields.items():
        setattr(chosen, name, value)
    return chosen


def run(model, feeds, **fields):
    with flowrt.InferenceSession(model, options(**fields)) as session:
        return session.run(None, feeds)


def run_onnxruntime(model, feeds):
    import onnxruntime

    quiet = onnxruntime.SessionOptions()
    quiet.log_severity_level = 4
    quiet.intra_op_num_threads = 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, quiet).run(None, feeds)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_match(actual, expected, tolerance=1e-4):
    """Floats may differ by `tolerance` of each output's largest finite value; the rest is exact."""
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, list):
            assert_match(got, wanted, tolerance)
        elif isinstance(wanted, dict):
            assert got.keys() == wanted.keys()
            values = np.array([got[key] for key in wanted])
            assert_match([values], [np.array(list(wanted.values()))], tolerance)
        else:
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind == "f":
                largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
                np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)
            else:
                np.testing.assert_array_equal(got, wanted)

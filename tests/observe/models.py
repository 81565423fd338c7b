"""Small named models for the tests of pictures, traces and reports."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import flowrt
from tests.support import normal, options

AWKWARD_NAMES = [
    'say "hi"',
    "</script><script>window.injected=1</script>",
    "<!--<script>",
    "<img src=x onerror=window.injected=1>",
    "two\nlines",
    "back\\slash\\N\\",
    "=1+1",
    "[bold red]x[not closed",
    "\x1b[31mred",
    "&amp; &#65; ${title} $data",
    "名前 🙂 é",
]


def spelled(name):
    return name.replace("\n", "\\n").replace("\x1b", "\\x1b")


def model_of(nodes, outputs, width=8, **weights):
    def declared(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", width])

    held = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "g", [declared("x")], [*map(declared, outputs)], held)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])


def chain(names, ops=("Asinh",)):
    values = ["x", *(f"v{index}" for index in range(len(names)))]
    nodes = [
        helper.make_node(ops[index % len(ops)], [values[index]], [values[index + 1]], name)
        for index, name in enumerate(names)
    ]
    return model_of(nodes, values[-1:])


def layers(count, width=8):
    """Each layer is /net/layer.N/{dense/MatMul, dense/Add, Relu, Sin}. The first three fuse."""
    nodes, weights, value = [], {}, "x"
    for index in range(count):
        weights |= {f"w{index}": normal(width, width, seed=index) / np.float32(width**0.5)}
        weights |= {f"b{index}": normal(width, seed=index)}
        parts = {"dense/MatMul": [f"w{index}"], "dense/Add": [f"b{index}"], "Relu": [], "Sin": []}
        for part, more in parts.items():
            name = f"/net/layer.{index}/{part}"
            op = part.rpartition("/")[2]
            nodes.append(helper.make_node(op, [value, *more], [f"{name}_output_0"], name))
            value = f"{name}_output_0"
    return model_of(nodes, [value], width, **weights)


def session_of(model, **fields):
    return flowrt.InferenceSession(model, options(**{"num_threads": 1, **fields}))


def trace_of(model, rows=2, runs=3, **fields):
    with session_of(model, **fields) as session:
        return session.profile({"x": normal(rows, session.get_inputs()[0].shape[1])}, runs)

"""A small model for each family of vector kernels, to hold against the NumPy operators."""

from dataclasses import dataclass

import numpy as np
import onnx.parser
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error, worst_element
from flowrt_kernels.dtypes import Array

_HEADER = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1, "ai.onnx.ml": 3]>'
# More than one even on a single core, so that the thread pool is checked too.
_THREADS = 2

# Inputs whose names start with "w" become weights. Sizes are odd, to reach the ends of rows.
MODELS = {
    "products": """
        g (float[67,203] x, float[203,301] w, float[301] wb, float[1,203] row, float[3,29,45] a,
           float[3,45,37] b) => (y, v, z) {
            p = MatMul(x, w)  s = Add(p, wb)  y = Relu(s)  v = MatMul(row, w)  z = MatMul(a, b)
        }""",
    "convolutions": """
        g (float[1,3,61,59] x, float[48,3,5,5] w1, float[48,48,3,3] w2, float[48,1,3,3] w3,
           float[48,19,2,2] w4) => (y) {
            a = Conv <strides = [2, 2]> (x, w1)
            b = Conv <pads = [1, 1, 1, 1]> (a, w2)
            c = Conv <group = 48> (b, w3)
            y = ConvTranspose <strides = [2, 2]> (c, w4)
        }""",
    "attention": """
        g (float[2,3,41,24] q, float[2,3,53,24] k, float[2,3,53,24] v) => (y) {
            y = Attention(q, k, v)
        }""",
    "decoding": """
        g (float[1,4,3,32] q, float[1,2,3,32] k, float[1,2,3,32] v, float[1,2,45,32] past_k,
           float[1,2,45,32] past_v) => (y, keys, values) {
            y, keys, values = Attention <is_causal = 1> (q, k, v, "", past_k, past_v)
        }""",
    "recurrent": """
        g (float[7,2,21] x, float[1,76,21] w, float[1,76,19] wr) => (y) {
            y = LSTM <hidden_size = 19> (x, w, wr)
        }""",
    "integers": """
        g (uint8[1,35,17,19] x, int8[41,35,3,3] w, uint8[23,131] a, int8[131,77] wm) => (y, z)
        <float one = {1}, float step = {4096}, uint8 middle = {128}, int8 zero = {0}> {
            y = QLinearConv(x, one, middle, w, one, zero, step, middle)
            z = MatMulInteger(a, wm, middle)
        }""",
    "4-bit weights": """
        g (float[5,96] x, uint8[53,3,16] w, float[159] ws) => (y) {
            y = com.microsoft.MatMulNBits <K = 96, N = 53, bits = 4, block_size = 32> (x, w, ws)
        }""",
    "pointwise": """
        g (float[301,203] x, float[203] b) => (y, z) {
            s = Add(x, b)  t = Tanh(s)  e = Erf(x)  y = Mul(t, e)  z = Sin(x)
        }""",
    "statistics": """
        g (float[37,203] x, float[203] w, float[203] wb) => (y, z, m) <int64[1] last = {1}> {
            y = LayerNormalization(x, w, wb)  z = Softmax(x)  m = ReduceMean(x, last)
        }""",
    "pools and resizing": """
        g (float[1,21,23,25] x) => (y, z) <float[4] scales = {1, 1, 2, 2}> {
            y = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (x)
            z = Resize <mode = "linear"> (x, "", scales)
        }""",
    "movement": """
        g (float[237,43] x, float[43,221] b) => (y) <int64[3] rows = {42, 0, 7}> {
            t = Transpose(x)  c = Concat <axis = 1> (t, b)  r = Gather(c, rows)  y = Neg(r)
        }""",
    "trees": """
        g (float[301,2] x) => (y) {
            y = ai.onnx.ml.TreeEnsembleRegressor <
                n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
                nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_featureids = [1, 0, 0],
                nodes_values = [0.25, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
                nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
                target_ids = [0, 0], target_weights = [3.0, 5.0]
            > (x)
        }""",
}


@dataclass(frozen=True)
class Check:
    family: str
    error: float | None
    """The largest difference, as a share of the largest value."""
    problem: str | None


def check(family: str) -> Check:
    model, feeds = _build(MODELS[family])
    with InferenceSession(model, SessionOptions(kernels="numpy")) as plain:
        wanted = plain.run(None, feeds)
    with InferenceSession(model, SessionOptions(num_threads=_THREADS)) as session:
        got = session.run(None, feeds)
        nodes = session.plan(feeds).graph.nodes.values()
    # A node that ran in NumPy would agree with NumPy, and prove nothing.
    if reasons := [node["kernel_reason"] for node in nodes if node.get("kernel") == "numpy"]:
        return Check(family, None, f"it ran in NumPy: {reasons[0]}")
    error, ours, theirs = max(
        ((largest_error(*pair), *pair) for pair in zip(got, wanted, strict=True)),
        key=lambda compared: compared[0],
    )
    return Check(family, error, None if error <= MATCH_TOLERANCE else worst_element(ours, theirs))


def _build(text: str) -> tuple[ModelProto, dict[str, Array]]:
    model, random = onnx.parser.parse_model(_HEADER + text), np.random.default_rng(0)
    feeds = {}
    for declared in list(model.graph.input):
        values = _random_values(declared, random)
        if declared.name.startswith("w"):
            model.graph.initializer.append(numpy_helper.from_array(values, declared.name))
            model.graph.input.remove(declared)
        else:
            feeds[declared.name] = values
    return model, feeds


def _random_values(declared: ValueInfoProto, random: np.random.Generator) -> Array:
    tensor = declared.type.tensor_type
    shape = [size.dim_value for size in tensor.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    values = (
        random.standard_normal(shape) if dtype.kind == "f" else random.integers(256, size=shape)
    )
    return values.astype(dtype)

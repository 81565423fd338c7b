"""Small named models for the tests of pictures, traces and reports."""

import random
from dataclasses import replace
from itertools import accumulate

import numpy as np
import onnx
import onnx.parser
from onnx import helper, numpy_helper

import flowrt
from flowrt.observe.trace import Trace
from flowrt.schedule.timeline import Timeline
from tests.support import normal, options

MS = 1_000_000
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


def as_dynamo_exports(model):
    """The model with its nodes' modules moved from their names to their metadata."""
    for index, node in enumerate(model.graph.node):
        modules = ["", *accumulate(node.name.split("/")[1:-1], "{}.{}".format)]
        node.name = f"node_{node.op_type}_{index}"
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr([*modules, "op"]))
    return model


def parsed(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')


def control_flow():
    """For a positive input, the If's loop runs five times. Its other branch never runs."""
    return parsed("""g (float[N,8] x) => (float[N,8] y) <int64 five = {5}, float zero = {0}> {
        [size] a = Abs(x)
        [total] sum = ReduceSum <keepdims = 0> (a)
        [positive] go = Greater(sum, zero)
        [choose] y = If(go) <
            then_branch = yes () => (float[N,8] looped) {
                [repeat] looped = Loop(five, , x) <
                    body = body (int64 i, bool more, float[N,8] v) => (bool again, float[N,8] w) {
                        [keep] again = Identity(more)
                        ["/cell/Softmax"] s = Softmax(v)
                        ["/cell/Atan"] w = Atan(s)
                    }>
            },
            else_branch = no () => (float[N,8] n) { [never] n = Cos(x) }>
    }""")


def attention():
    """It fuses into one step, to which a rewrite adds a Transpose. Three nodes are removed."""
    return parsed("""g (float[2,8] x) => (float[1,2,2,4] y)
        <int64[4] heads = {1, -1, 2, 4}, int64[4] columns = {1, 2, 4, -1}, float one = {1}> {
        ["/attn/Identity"] same = Identity(x)
        ["/attn/Sqrt"] scale = Sqrt(one)
        ["/unused/Cos"] unused = Cos(x)
        ["/attn/Reshape"] split = Reshape(same, heads)
        ["/attn/Transpose_q"] q = Transpose <perm = [0, 2, 1, 3]> (split)
        ["/attn/Reshape_k"] k = Reshape(same, columns)
        ["/attn/scores"] scores = MatMul(q, k)
        ["/attn/Div"] scaled = Div(scores, scale)
        ["/attn/Softmax"] weights = Softmax(scaled)
        ["/attn/context"] y = MatMul(weights, q)
    }""")


def session_of(model, **fields):
    return flowrt.InferenceSession(model, options(**{"num_threads": 1, **fields}))


def trace_of(model, rows=2, runs=3, **fields):
    with session_of(model, **fields) as session:
        return session.profile({"x": normal(rows, session.get_inputs()[0].shape[1])}, runs)


def retimed(trace, ms=1.0, gap=0.0, slowdowns=(1, 1, 1), worker="", uneven=False):
    """Each step takes `ms`, one after another, and `gap` passes before each task.

    If `uneven`, the steps take up to twice that, but the same in every test. A shard keeps to one
    thread, since each thread that the real run used would take room from the report's graph.
    """

    def run(slowdown):
        now, tasks, length = 0, [], ms * slowdown * MS
        chance = random.Random(0)
        for task in trace._runs[0].tasks:
            start = now = now + round(gap * MS)
            steps = []
            for step in task.steps:
                took = round(length * (1 + uneven * chance.random()))
                steps.append(step._replace(start_ns=now, end_ns=(now := now + took)))
            place = {"worker": worker.format(task.device[-1]), "thread": task.shard}
            tasks.append(replace(task, start_ns=start, end_ns=now, steps=steps, **place))
        return Timeline(0, now, tasks=tasks)

    return Trace([*map(run, slowdowns)], trace.plan)

"""`options.kernels` chooses the kernels, and the optimization level only the rewrites."""

import json
import pickle

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu.lowerings import registry
from flowrt.backends.cpu.runtime import fallback
from flowrt.backends.cpu.runtime.segment import Segment
from flowrt_kernels.registry import all_operators
from flowrt_kernels.simd.compiler.kernel import NativeCodeError
from flowrt_kernels.simd.kernels.convolution import winograd
from flowrt_kernels.simd.kernels.products import gemm
from tests.support import assert_match, normal, options, parse, run

AS_WRITTEN = {"optimize": False, "kernels": "vector"}
CONV = parse(
    "g (float[1,64,28,28] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=normal(64, 64, 3, 3)
)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("kernels", ["vector", "numpy"])
def test_the_kernels_do_not_follow_the_level_and_survive_a_pickle(optimize, kernels):
    session = flowrt.InferenceSession(CONV, options(optimize, kernels=kernels))
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert each._engine.usual.tasks[0].program.uses_thread_pool == (kernels == "vector")


def test_winograd_is_off_without_rewrites(monkeypatch):
    asked, feeds = [], {"x": normal(1, 64, 28, 28)}
    monkeypatch.setattr(winograd, "suits", lambda w: asked.append(w) or True)
    results = run(CONV, feeds, **AS_WRITTEN)
    assert not asked
    assert np.array_equal(results, run(CONV, feeds, strict_math=True))
    assert_match(results, run(CONV, feeds))
    assert asked


def kernels_of(model, **fields):
    nodes = flowrt.InferenceSession(model, options(**fields)).plan().graph.nodes.values()
    return [(node["op"], node["kernel"], node["kernel_reason"]) for node in nodes]


def small(body, opset=18):
    weights = {"w": normal(40, 24), "c": normal(24), "f": normal(5, 3, 1), "one": normal(1)}
    weights |= {"m": normal(3), "v": np.abs(normal(3, seed=1)), "shape": np.array([-1, 40])}
    return parse(f"g (float[N,3,40] x) => (y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = MatMul(x, w)", 18),
        ("u = Identity(w)\n y = MatMul(x, u)", 18),
        ("u = Identity(f)\n y = Conv(x, u)", 18),
        ("r = Reshape(x, shape)\n y = Gemm(r, w)", 18),
        ("r = Reshape(x, shape)\n y = Gemm(r, w, one)", 18),
        ("r = Reshape(x, shape)\n t = Transpose(w)\n y = Gemm<transB=1>(r, t, c)", 18),
        ("y = BatchNormalization(x, m, v, m, v)", 18),
        ("y = Softmax(x)", 11),
        ("y = Softmax<axis=0>(x)", 11),
        ("y = Softmax<axis=-1>(x)", 11),
        ("s = Shape(x)\n e = Exp(x)\n f2 = Flatten(e)\n y = Reshape(f2, s)", 18),
        ("p = MatMul(x, w)\n y = com.microsoft.BiasGelu(p, c)", 18),
    ],
)
def test_a_model_as_written_has_vector_kernels(body, opset):
    model = small(body, opset)
    assert {row[1:] for row in kernels_of(model, **AS_WRITTEN)} == {("vector", "")}
    for feeds in ({"x": normal(rows, 3, 40)} for rows in (0, 1, 7)):
        assert_match(run(model, feeds, **AS_WRITTEN), run(model, feeds, optimize=False), 1e-5)


def test_a_matrix_is_packed_once_without_rewrites(monkeypatch):
    packed, pack = [], gemm.pack
    monkeypatch.setattr(gemm, "pack", lambda w: packed.append(w) or pack(w))
    model = small("a = MatMul(x, w)\n e = Exp(x)\n b = MatMul(e, w)\n y = Add(a, b)")
    trace = flowrt.InferenceSession(model, options(**AS_WRITTEN)).profile({"x": normal(2, 3, 40)})
    assert len(packed) == 1
    assert sorted(row.op for row in trace.node_times()) == ["Add", "Exp", "MatMul", "MatMul"]


@pytest.mark.parametrize(
    ("body", "op", "reason"),
    [
        ("y = Conv(x, x)", "Conv", "its weights are not constant"),
        ("d = Cast<to=11>(x)\n y = Softmax(d)", "Softmax", "an input is float64, where"),
        ("y = Pow(x, x)", "Pow", "a constant exponent of -1, 0.5, 2"),
        ("y = Hardmax(x)", "Hardmax", "Hardmax has no vector kernel"),
        ("y = Transpose(x)", "Transpose", "not worth a native call"),
        ("y, i = MaxPool<kernel_shape=[2]>(x)\n", "MaxPool", "it also gives indices"),
    ],
)
def test_a_node_in_numpy_has_a_reason(body, op, reason):
    (row,) = (row for row in kernels_of(small(body), **AS_WRITTEN) if row[0] == op)
    assert row[1] == "numpy"
    assert reason in row[2]


FUSED = small("p = MatMul(x, w)\n s = Add(p, c)\n r = Relu(s)\n y = Hardmax(r)")


def test_fused_nodes_have_the_kernel_of_their_step():
    assert [row[1] for row in kernels_of(FUSED)] == ["vector", "vector", "vector", "numpy"]
    (task,) = flowrt.InferenceSession(FUSED)._engine.usual.tasks
    steps = [[node.op for node in step.stands_for] for step in task.program.describe_steps()]
    assert steps == [["MatMul", "Add", "Relu"], ["Hardmax"]]
    chosen = {row[1:] for row in kernels_of(FUSED, kernels="numpy")}
    assert chosen == {("numpy", "options.kernels is 'numpy'")}


def test_control_flow_counts_the_numpy_nodes_of_its_subgraphs():
    branches = "then_branch = t () => (a) { e = Exp(x)\n a = Hardmax(e) }, "
    branches += "else_branch = e () => (b) { b = Tanh(x) }"
    model = parse(f"g (float[N,40] x, bool c) => (y) {{ y = If<{branches}>(c) }}")
    reason = "Python runs its subgraphs, and 1 of their 3 nodes run in NumPy"
    assert kernels_of(model) == [("If", "numpy", reason)]


def test_the_back_end_describes_a_partition_without_packing(monkeypatch):
    usual = flowrt.InferenceSession(FUSED)._engine.usual
    monkeypatch.setattr(gemm, "pack", None)
    predicted = usual.backends["cpu"].predict_steps(usual.plan.partitions[0])
    assert [(s.node.outputs, s.stands_for, s.kernel, s.reason) for s in predicted] == [
        (s.node.outputs, s.stands_for, s.kernel, s.reason) for s in usual.describe()
    ]


def test_a_segment_that_falls_back_says_so(monkeypatch):
    def fail(*_):
        raise NativeCodeError("no executable memory")

    session = flowrt.InferenceSession(FUSED)
    monkeypatch.setattr(Segment, "_record", fail)
    monkeypatch.setattr(fallback, "_warned", True)
    session.run(None, {"x": normal(2, 3, 40)})
    first, *_ = session.plan().graph.nodes.values()
    assert first["kernel"] == "numpy"
    assert first["kernel_reason"] == "native code is not available: no executable memory"


def test_plans_traces_pictures_and_the_report_show_the_kernel(tmp_path):
    trace = flowrt.InferenceSession(FUSED).profile({"x": normal(2, 3, 40)}, runs=1)
    reason = "Hardmax has no vector kernel"
    expected = {("Linear", "vector", ""), ("Hardmax", "numpy", reason)}
    assert {(row.op, row.kernel, row.kernel_reason) for row in trace.node_times()} == expected
    assert trace.summary()["slow_kernel_nodes"] == 1
    (partition,) = trace.plan.summary()["partitions"]
    assert [(k["reason"], k["nodes"]) for k in partition["kernels"]] == [("", 3), (reason, 1)]
    trace.save(tmp_path / "t.json")
    events = [
        e["args"] for e in json.loads((tmp_path / "t.json").read_text()) if e["cat"] == "Node"
    ]
    assert {(e["op_name"], e["kernel"], e["kernel_reason"]) for e in events} == expected
    trace.plan.draw(tmp_path / "p.dot")
    assert "Hardmax · numpy" in (tmp_path / "p.dot").read_text()
    assert reason in trace.html()


def test_every_lowering_names_an_operator():
    """One that is misspelled, or lacks its domain, would never be used."""
    operators = [op for by_opset in all_operators().values() for op in by_opset.values()]
    declared = {op.qualified_name for op in operators if op.kind != "shape"}
    assert registry.find_lowering("NoSuchOperator") is None
    assert len(registry._lowerings) > 100
    assert registry._lowerings.keys() - declared == set()

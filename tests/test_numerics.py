"""Constant rows, long sums and extreme magnitudes, on every device and in C.

The right values are worked out here in wider arithmetic, or are known in closed form.
"""

from typing import NamedTuple

import numpy as np
import pytest

from flowrt.passes import expand
from tests.backends.wse.wafers import fabric, host_nodes, on_wafer
from tests.cgen.support import Batch, needs_compiler
from tests.passes.support import evaluate, inferred
from tests.support import parse, run

LONG = 1_000_000
TYPES = {"float16": "float16", "float32": "float", "float64": "double", "int64": "int64"}


class Case(NamedTuple):
    body: str
    x: np.ndarray
    expected: np.ndarray
    weights: dict
    atol: float
    devices: str

    @property
    def text(self):
        shape = ",".join(map(str, self.x.shape))
        return f"g ({TYPES[self.x.dtype.name]}[{shape}] x) => (y) {{ {self.body} }}"

    @property
    def model(self):
        return parse(self.text, opset=23, **self.weights)

    def check(self, outputs):
        if self.x.dtype.kind == "i":
            assert outputs[0].tolist() == self.expected.tolist()
        rtol = {2: 1e-3, 4: 2e-5, 8: 1e-9}[self.x.itemsize]
        (y,) = outputs
        np.testing.assert_allclose(y, self.expected, rtol, self.atol, equal_nan=False)


CASES = {}


def add(name, body, x, expected, atol=0.0, devices="c", **weights):
    """Every case runs on the CPU. `devices` may add "c", "wafer" and "expanded"."""
    if x.dtype != np.float32:
        devices = "c" * ("c" in devices.split())
    weights = {k: v.astype(x.dtype) if v.dtype.kind == "f" else v for k, v in weights.items()}
    CASES[f"{name}-{x.dtype}"] = Case(body, x, np.asarray(expected), weights, atol, devices)


def add_norms(name, x, expected, epsilon, atol=0.0):
    """Each norm standardizes the rows of `x`, which is [1, rows, cells]."""
    _, rows, cells = x.shape
    e = f"epsilon={epsilon:e}"
    weights = {"g": np.ones(cells), "s": np.ones(rows), "b": np.zeros(rows)}
    norms = {
        "layer": (f"y = LayerNormalization<{e}>(x, g)", "c wafer expanded"),
        "instance": (f"y = InstanceNormalization<{e}>(x, s, b)", "c wafer"),
        "group": (f"y = GroupNormalization<{e}, num_groups={rows}>(x, s, b)", "c"),
        "batch": (f"y, m, v = BatchNormalization<{e}, training_mode=1>(x, s, b, b, s)", ""),
    }
    if x.dtype == np.float32:
        skip = f"z = Sub(x, x)  y = com.microsoft.SkipLayerNormalization<{e}>(x, z, g)"
        norms["skip"] = (skip, "")
    if not expected.any() or np.ptp(x[0, 0, :3].astype(np.longdouble) / 2) > 1e-3:
        norms["mean variance"] = ("y = MeanVarianceNormalization<axes=[2]>(x)", "c")
    for norm, (body, devices) in norms.items():
        add(f"{name}-{norm}", body, x, expected, atol, devices, **weights)


def standardized(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / centred.std(-1, keepdims=True)


def add_constant_rows(dtype):
    levels = np.array([7.3, -0.1, 0, np.finfo(dtype).max / 1.1], dtype)
    x = np.repeat(levels[None, :, None], 777, axis=2)
    for epsilon in (1e-12, 0.0):
        add_norms(f"constant {epsilon}", x, np.zeros(x.shape), epsilon)
    spelled = "m = ReduceMean(x, last)  y = Sub(x, m)"
    add("constant-mean", spelled, x, np.zeros(x.shape), devices="c wafer", last=np.array([2]))


def add_extremes(dtype):
    limits, last = np.finfo(dtype), np.array([2])
    steps = np.tile([0, 1, 3], (1, 2, 100))
    offset = (1e5 + steps * np.spacing(dtype(1e5)).astype(float)).astype(dtype)
    add_norms("large mean", offset, standardized(steps), 0.0, atol=1e-6)
    pattern = np.tile([1.0, -1, -1, -0.5], (1, 2, 1))
    for name, unit in (("huge", float(limits.max) / 1.1), ("tiny", float(limits.tiny) * 4)):
        x = (pattern * unit).astype(dtype)
        add_norms(name, x, standardized(pattern), 0.0)
        rms = pattern / np.sqrt(np.mean(pattern**2))
        body = "y = RMSNormalization<epsilon=0.0>(x, g)"
        add(f"{name}-rms", body, x, rms, devices="c wafer expanded", g=np.ones(4))
        for p in (1, 2):
            y = pattern / np.linalg.norm(pattern[0, 0], p)
            add(f"{name}-l{p}", f"y = LpNormalization<p={p}>(x)", x, y)
            if dtype == np.float32:
                body = f'y = ai.onnx.ml.Normalizer<norm="L{p}">(x)'
                add(f"{name}-normalizer{p}", body, x[0], y[0], devices="")
        body = "y = ReduceMean(x, last)"
        add(f"{name}-mean", body, x, [[[-0.375 * unit]] * 2], devices="c wafer", last=last)
        sides = np.array([[[0.3 * unit, 0.4 * unit], [3, 4], [0, 0]]], dtype)
        lengths = [[[0.5 * unit], [5], [0]]]
        add(f"{name}-length", "y = ReduceL2(x, last)", sides, lengths, devices="c wafer", last=last)
    x = np.full(3, limits.max / 2, dtype)
    add("huge-log sum", "y = ReduceLogSum(x)", x, [np.log(float(x[0])) + np.log(3)])
    add("huge-log sum exp", "y = ReduceLogSumExp(x)", x, x[:1])
    add("huge-mean of inputs", "y = Mean(x, x, x)", x, x, devices="")
    cancelling = np.array([1, 1, -1], dtype) * limits.max
    add("huge-sum", "y = ReduceSum(x)", cancelling, [limits.max], devices="wafer")
    add("cancelling-mean", "y = ReduceMean(x)", np.array([1e20, -1e20, 3], dtype), [1])


def add_long_sums(dtype):
    """Down the columns, where NumPy does not add pairwise."""
    x = np.tile(np.array([[0.01], [0.03]], dtype), (LONG // 2, 2))
    wide, first = x.astype(np.float64), np.array([0])
    total, squares, powers = (f(wide).sum(0, keepdims=True) for f in (np.abs, np.square, np.exp))
    reductions = {"Sum": total, "L1": total, "Mean": total / LONG, "LogSum": np.log(total)}
    reductions |= {"SumSquare": squares, "L2": np.sqrt(squares), "LogSumExp": np.log(powers)}
    for name, y in reductions.items():
        devices = "c wafer" if name in ("Sum", "Mean", "L2") else "c"
        add(f"long-{name}", f"y = Reduce{name}(x, a)", x, y, devices=devices, a=first)
    add("long-LogSoftmax", "y = LogSoftmax<axis=0>(x)", x, wide - np.log(powers))
    add("long-CumSum", "y = CumSum(x, a)", x, wide.cumsum(0), a=np.array(0))
    add("long-Einsum", 'y = Einsum<equation="ij->j">(x)', x, total[0])
    add("long-Einsum of two", 'y = Einsum<equation="ij,ij->j">(x, x)', x, squares[0])
    add("long-MatMul", "t = Transpose(x)  y = MatMul(t, x)", x, wide.T @ wide)
    if dtype == np.float32:
        add("long-Softmax", "y = Softmax<axis=0>(x)", x, np.exp(wide) / powers, devices="c wafer")
        add("long-l1", "y = LpNormalization<axis=0, p=1>(x)", x, wide / total)
        body = "t = Transpose<perm=[0,2,1]>(x)  y = InstanceNormalization<epsilon=0.0>(t, s, b)"
        weights = {"s": np.ones(2), "b": np.zeros(2)}
        add("long-instance", body, x[None], standardized(wide.T)[None], **weights)
        body = "labels = ArgMax<axis=1, keepdims=0>(x)  y = NegativeLogLikelihoodLoss(x, labels)"
        add("long-loss", body, x, -total[0, 0] / LONG)


for each in (np.float16, np.float32, np.float64):
    add_constant_rows(each)
for each in (np.float32, np.float64):
    add_extremes(each)
for each in (np.float16, np.float32):
    add_long_sums(each)
add("huge-LRN", "y = LRN<size=1, alpha=1.0, beta=0.5>(x)", np.float32([[[1e30]]]), [[[1]]])
add(
    "huge-mean",
    "y = ReduceMean(x, a)",
    np.int64([[2**63 - 1, 2**63 - 2], [-(2**63), 1 - 2**63], [4, -1], [-4, 1]]),
    [[2**63 - 2], [1 - 2**63], [1], [-1]],
    a=np.array([1]),
)


def on(device):
    return [name for name, case in CASES.items() if device in case.devices.split()]


# A float32 sum of terms that cancel depends on their order, here as in ONNX Runtime.
BEYOND_VECTOR_KERNELS = {"cancelling-mean-float32"}


@pytest.mark.parametrize("optimize", [False, True], ids=["plain", "rewritten"])
@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(request, name, optimize):
    if optimize and name in BEYOND_VECTOR_KERNELS:
        request.applymarker(pytest.mark.xfail(reason="the vector kernel is less exact"))
    case = CASES[name]
    case.check(run(case.model, {"x": case.x}, optimize=optimize))


@pytest.mark.parametrize("name", on("expanded"))
def test_expanded(name):
    case = CASES[name]
    graph = inferred(case.text, opset=23, **case.weights)
    assert expand(graph, *graph)
    case.check(evaluate(graph, [case.x]))


@pytest.mark.parametrize("name", on("wafer"))
def test_on_the_wafer(name, tmp_path):
    case = CASES[name]
    feeds = {"x": case.x}
    with on_wafer(case.model, fabric=fabric(tmp_path, 8, 8, 10_000_000)) as session:
        case.check(session.run(None, feeds))
        assert not host_nodes(session, feeds)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    batch = Batch(tmp_path_factory.mktemp("c"))
    numbers = {name: batch.add(CASES[name].model) for name in on("c")}
    batch.build()
    return lambda name: batch.run(numbers[name], {"x": CASES[name].x})


@needs_compiler
@pytest.mark.parametrize("name", on("c"))
def test_in_c(name, compiled):
    CASES[name].check(compiled(name))

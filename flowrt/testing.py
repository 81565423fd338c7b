"""Tests that every back end should pass. They need pytest.

    class TestMine(flowrt.testing.BackendSuite):
        device = "mine"

A model of which the back end takes no node is skipped, with the back end's own reason.
"""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

from flowrt.api.options import GraphOptimizationLevel, RunOptions, SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.device.backend import Backends, device_kind
from flowrt.device.settings import Settings
from flowrt.device.tensors import Device
from flowrt.errors import FlowrtError
from flowrt.observe.compare import MATCH_TOLERANCE, largest_error
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import read_only

__all__ = ["BackendSuite"]

_SHAPE = (4, 6, 8)
_WEIGHTS = {"w": (8, 8), "row": (8,), "filters": (5, 4, 3, 3), "bias": (5,)}
_MODELS = {
    "dense": "p = MatMul(x, w)\n s = Add(p, row)\n y = Relu(s)",
    "convolution": "c = Conv<pads=[1,0,1,2], strides=[2,1]>(x, filters, bias)\n y = Tanh(c)",
    "pooling": "p = MaxPool<kernel_shape=[2,3]>(x)\n y = GlobalAveragePool(p)",
    "normalization": "n = LayerNormalization(x, row, row)\n y = Softmax(n)",
    "attention": "k = Transpose<perm=[0,1,3,2]>(x)\n s = MatMul(x, k)\n"
    "p = Softmax(s)\n y = MatMul(p, x)",
    "one value read twice": "p = MatMul(x, w)\n q = Mul(p, p)\n y = Sub(q, p)",
    "a view of the input": "t = Transpose<perm=[0,3,1,2]>(x)\n y = Flatten(t)",
    "sizes as data": "s = Shape(x)\n f = Flatten(x)\n e = Sigmoid(f)\n y = Reshape(e, s)",
}


def _normal(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _model(body: str) -> onnx.ModelProto:
    sizes = ",".join(map(str, _SHAPE))
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} g (float[N,{sizes}] x) => (y) {{ {body} }}")
    for name, shape in _WEIGHTS.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(_normal(*shape), name))
    return model


class _Case:
    """One model on the device, and on the plain NumPy operators that define the right answer."""

    def __init__(self, body: str, device: str, tolerance: float) -> None:
        model, self._tolerance = _model(body), tolerance
        plain = SessionOptions(kernels="numpy")
        plain.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
        self._reference = InferenceSession(model, plain)
        self.session = InferenceSession(model, SessionOptions(placement={"*": device}))
        nodes = [data for _, data in self.session.plan().graph.nodes(data=True)]
        self.is_taken = any(device_kind(node["device"]) == device_kind(device) for node in nodes)
        self.reason = str(nodes[0]["reason"])

    def run(self, x: Array) -> list[Array]:
        return self.session.run(None, {"x": x})

    def check(self, x: Array, outputs: list[Array]) -> None:
        error = largest_error(outputs, self._reference.run(None, {"x": x}))
        assert error <= self._tolerance, f"the outputs are off by {error:.1e} of their largest"


class BackendSuite:
    device: str
    tolerance = MATCH_TOLERANCE
    """The largest difference allowed, as a share of an output's largest value."""

    @pytest.fixture(params=_MODELS)
    def case(self, request: pytest.FixtureRequest) -> _Case:
        case = _Case(_MODELS[request.param], self.device, self.tolerance)
        if not case.is_taken:
            pytest.skip(case.reason)
        return case

    def test_it_takes_some_node(self) -> None:
        assert any(_Case(body, self.device, self.tolerance).is_taken for body in _MODELS.values())

    def test_one_program_serves_every_size(self, case: _Case) -> None:
        for rows in (1, 5, 2, 1):
            x = _normal(rows, *_SHAPE)
            case.check(x, case.run(x))

    def test_inputs_may_have_any_strides_and_are_left_alone(self, case: _Case) -> None:
        stored = _normal(*_SHAPE[::-1], 6)
        before, x = stored.copy(), stored.T[::-2]
        case.check(x, case.run(x))
        assert np.array_equal(stored, before)

    def test_a_later_run_leaves_earlier_outputs_alone(self, case: _Case) -> None:
        x = _normal(2, *_SHAPE)
        first = case.run(x)
        case.run(-x)
        case.check(x, first)

    def test_threads_share_a_program(self, case: _Case) -> None:
        inputs = [_normal(1 + number % 3, *_SHAPE) * number for number in range(1, 13)]
        with ThreadPoolExecutor(4) as pool:
            for x, outputs in zip(inputs, pool.map(case.run, inputs), strict=True):
                case.check(x, outputs)

    def test_a_pickled_session_gives_the_same(self, case: _Case) -> None:
        x, stored = _normal(2, *_SHAPE), pickle.dumps(case.session)
        case.session.close()
        case.check(x, pickle.loads(stored).run(None, {"x": x}))

    def test_a_run_can_be_stopped(self, case: _Case) -> None:
        with pytest.raises(FlowrtError, match="stopped"):
            case.session.run(None, {"x": _normal(1, *_SHAPE)}, RunOptions(terminate=True))

    def test_only_arrays_reach_the_caller(self, case: _Case) -> None:
        feeds = {"x": _normal(2, *_SHAPE)}
        delayed = case.session.delayed(feeds)["y"].compute(scheduler="synchronous")
        for outputs in (case.run(feeds["x"]), [delayed], *case.session.map([feeds])):
            assert [type(output) for output in outputs] == [np.ndarray]
            case.check(feeds["x"], outputs)

    def test_a_value_survives_the_trip_to_the_device(self) -> None:
        device = Device(Backends(Settings()), self.device)
        values = [np.array(2, np.float32), _normal(0, 3), _normal(3, 4).T[::-1]]
        returned = device.to_host(device.send(device.from_host(read_only(values)), device))
        for got, sent in zip(returned, values, strict=True):
            np.testing.assert_array_equal(got, sent, strict=True)

    def test_closing_leaves_outputs_and_other_sessions_alone(self, case: _Case) -> None:
        x, other = _normal(2, *_SHAPE), pickle.loads(pickle.dumps(case.session))
        outputs, _ = case.run(x), other.run(None, {"x": x})
        case.session.close()
        case.check(x, outputs)
        case.check(x, other.run(None, {"x": x}))

    def test_its_steps_are_recorded(self, case: _Case) -> None:
        steps = case.session.profile({"x": _normal(1, *_SHAPE)}, runs=1).node_times()
        devices = {device_kind(step.device) for step in steps if step.op != "Transfer"}
        assert device_kind(self.device) in devices

"""Each test runs on ONNX Runtime too, which shows that it expects the right behaviour."""

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state

import flowrt
from tests.support import assert_match, normal, parse

MODEL = """g (float[N,3] x, float[3] d) => (float[N,3] y, float[N,3] z) {
    [sum] y = Add(x, k)
    z = Mul(x, d)
}"""
K, D, X = normal(3), normal(3) + 1, normal(2, 3)
RECORD = "session.record_ep_graph_assignment_info"


@pytest.fixture(params=[onnxruntime, flowrt], ids=["onnxruntime", "flowrt"])
def ort(request):
    return request.param


def native(ort):
    return flowrt if ort is flowrt else _pybind_state


def session(ort, chosen=None, model=None):
    chosen = chosen or ort.SessionOptions()
    chosen.log_severity_level = 4
    return ort.InferenceSession((model or parse(MODEL, k=K, d=D)).SerializeToString(), chosen)


def vector(ort, *arrays):
    values = native(ort).OrtValueVector()
    for array in arrays:
        values.push_back(ort.OrtValue.ortvalue_from_numpy(array)._get_c_value())
    return values


def run_vectors(ort, feed_names, feeds, fetch_names, fetches):
    devices = [ort.OrtDevice.make("cpu", 0)._get_c_device()] * len(fetch_names)
    session(ort).run_with_ortvaluevector(
        ort.RunOptions(), feed_names, feeds, fetch_names, fetches, devices
    )


@pytest.mark.parametrize("name", ["cpu", "cuda", "cann", "dml", "webgpu", "gpu", "npu"])
@pytest.mark.parametrize("vendor", [-1, 7])
def test_devices_have_the_same_numbers(name, vendor):
    def numbers(ort):
        device = ort.OrtDevice.make(name, 2, vendor)
        kind = native(ort).OrtDevice
        inner = ort.OrtDevice(kind(getattr(kind, name)(), kind.default_memory(), 3))
        return [
            (d.device_type(), d.device_id(), d.device_vendor_id(), d.device_mem_type())
            for d in (device, inner)
        ]

    assert numbers(flowrt) == numbers(onnxruntime)


def test_a_wrong_device_is_refused(ort):
    with pytest.raises(Exception, match="abacus"):
        ort.OrtDevice.make("abacus", 0)
    with pytest.raises(ValueError):
        ort.OrtDevice("cpu")


def test_vectors_receive_outputs_or_have_them_written_in_place(ort):
    fetches = vector(ort)
    run_vectors(ort, ["x"], vector(ort, X), ["z", "y"], fetches)
    assert_match([ort.OrtValue(value).numpy() for value in fetches], [X * D, X + K])
    assert (len(fetches), fetches.element_type_at(1)) == (2, 1)
    capsule = fetches.to_dlpacks(None)[1]
    assert_match([ort.OrtValue.from_dlpack(capsule).numpy()], [X + K])
    target = np.zeros_like(X)
    run_vectors(ort, ["d", "x"], vector(ort, K, X), ["z"], vector(ort, target))
    assert_match([target], [X * K])


@pytest.mark.parametrize(
    ("feed_names", "fetch_names", "targets"),
    [(["x", "d"], ["z"], []), (["x"], [], []), (["x"], ["y", "z"], [X]), (["x"], ["z"], [X[:1]])],
)
def test_vectors_that_do_not_fit_are_refused(ort, feed_names, fetch_names, targets):
    targets = [target.copy() for target in targets]
    with pytest.raises(Exception) as caught:
        run_vectors(ort, feed_names, vector(ort, X), fetch_names, vector(ort, *targets))
    assert caught.typename == "InvalidArgument"


def test_bound_outputs_come_as_a_vector(ort):
    model = session(ort)
    binding = model.io_binding()
    binding.bind_cpu_input("x", X)
    binding.bind_output("z")
    binding.bind_output("y")
    model.run_with_iobinding(binding)
    outputs = binding.get_outputs_as_ortvaluevector()
    assert isinstance(outputs, native(ort).OrtValueVector)
    assert_match([outputs[0].numpy(), outputs[1].numpy()], [X * D, X + K])


@pytest.mark.parametrize("arena", [True, False])
def test_memory_infos_are_the_same(arena):
    def infos(ort):
        chosen = ort.SessionOptions()
        chosen.enable_cpu_mem_arena = arena
        model = session(ort, chosen)
        fields = ["device_id", "mem_type", "allocator_type", "device_mem_type", "device_vendor_id"]
        return [
            [(info.name, *(int(getattr(info, field)) for field in fields)) for info in side]
            for side in (model.get_input_memory_infos(), model.get_output_memory_infos())
        ]

    assert infos(flowrt) == infos(onnxruntime)


def assignment(model):
    return sorted(
        (part.ep_name, [(node.name, node.domain, node.op_type) for node in part.get_nodes()])
        for part in model.get_provider_graph_assignment_info()
    )


def test_the_assignment_is_recorded_only_when_asked_for(ort):
    with pytest.raises(Exception, match=RECORD) as caught:
        assignment(session(ort))
    assert caught.typename == "Fail"
    chosen = ort.SessionOptions()
    chosen.add_session_config_entry(RECORD, "1")
    assert assignment(session(ort, chosen)) == [
        ("CPUExecutionProvider", [("", "", "Mul")]),
        ("CPUExecutionProvider", [("sum", "", "Add")]),
    ]


def test_the_assignment_shows_the_wafer():
    chosen = flowrt.SessionOptions(placement={"[ab]": "wse"})
    chosen.add_session_config_entry(RECORD, "1")
    text = """g (float[4,3] x) => (int64[?,?] y) {
        [a] m = MatMul(x, w)\n [b] r = Relu(m)\n [c] y = NonZero(r) }"""
    assert assignment(session(flowrt, chosen, parse(text, w=normal(3, 3)))) == [
        ("CPUExecutionProvider", [("c", "", "NonZero")]),
        ("WSEExecutionProvider", [("a", "", "MatMul"), ("b", "", "Relu")]),
    ]


def test_loading_can_be_canceled(ort):
    chosen = ort.SessionOptions()
    chosen.set_load_cancellation_flag(True)
    with pytest.raises(Exception) as caught:
        session(ort, chosen)
    assert caught.typename == "ModelLoadCanceled"
    chosen.set_load_cancellation_flag(False)
    assert_match(session(ort, chosen).run(["y"], {"x": X}), [X + K])


def test_every_exception_class_exists():
    classes = [c for c in vars(_pybind_state).values() if isinstance(c, type)]
    names = {c.__name__ for c in classes if issubclass(c, Exception)}
    assert "DeviceReset" in names and names <= vars(flowrt.errors).keys()


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_pooling_window_longer_than_its_axis_is_a_documented_difference(op):
    model = parse(
        f"g (float[1,1,N] x) => (float[?,?,?] y) {{ y = {op}<kernel_shape=[4], strides=[2]>(x) }}"
    )
    feeds = {"x": normal(1, 1, 3)}
    assert session(flowrt, model=model).run(None, feeds)[0].shape == (1, 1, 0)
    assert session(onnxruntime, model=model).run(None, feeds)[0].shape == (1, 1, 1)

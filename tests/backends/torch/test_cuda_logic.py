"""The code that only a GPU reaches, on stand-ins. They say nothing of CUDA's own behaviour."""

import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import flowrt
from flowrt import errors
from tests.backends.torch.support import DEVICE, decoder, each_family, encoder, session, torch
from tests.backends.torch.test_values import decode_in_place
from tests.backends.torch.without_a_gpu import RecordingGraph, use_recording_graphs
from tests.support import assert_match, normal, parse, run

devices = pytest.importorskip("flowrt.backends.torch.devices")

pytestmark = pytest.mark.skipif(DEVICE != "torch:cpu", reason="the real device is under test")

NEG = parse("g (float[N] x) => (y) { y = Neg(x) }")


@pytest.fixture
def graphs(monkeypatch):
    return use_recording_graphs(monkeypatch)


@each_family
def test_a_repeated_shape_replays_with_new_data(family, graphs):
    model, feeds = family()
    opened, results = session(model), []
    calls = [
        {n: np.roll(x, turn * (n != "mask"), 0) for n, x in feeds.items()} for turn in range(5)
    ]
    for given in calls:
        results.append(opened.run(None, given))
    assert [graph.replays for graph in graphs] == [3]
    for given, outputs in zip(calls, results, strict=True):
        assert_match(outputs, run(model, given, optimize=False))


def test_a_replay_still_checks_indices(graphs):
    model, feeds = encoder()
    opened = session(model)
    calls = [feeds | {"ids": feeds["ids"].copy()} for _ in range(3)]
    expected, *_ = (opened.run(None, given) for given in calls)
    with pytest.raises(errors.InvalidArgument, match="index 20 is out of range"):
        opened.run(None, feeds | {"ids": np.full((2, 5), 20)})
    assert_match(opened.run(None, feeds), expected)
    assert [graph.replays for graph in graphs] == [3]


def test_each_value_of_a_parameter_has_its_own_graph(graphs):
    opened = session(parse("g (float[6] x, int64[2] s) => (y) { e = Exp(x)\n y = Reshape(e, s) }"))
    x, shapes = normal(6), [np.array([rows, -1]) for rows in (2, 3)]
    for shape in shapes * 4:
        assert len(opened.run(None, {"x": x, "s": shape})[0]) == shape[0]
    assert [graph.replays for graph in graphs] == [2, 2]


def test_an_input_is_read_where_it_lies_until_it_moves(graphs):
    opened, x = session(NEG), normal(3).copy()
    for _ in range(4):
        x += 1
        assert_match(opened.run(None, {"x": x}), [-x])
    [(_, (read,), _, _)] = graphs[0].calls
    assert read.data_ptr() == x.ctypes.data
    for given in (2 * x, x, 3 * x):
        assert_match(opened.run(None, {"x": given}), [-given])
    assert [graph.replays for graph in graphs] == [2, 3]


def test_a_graph_captured_in_inference_mode_replays_outside_it(graphs):
    opened, feeds = session(NEG), [normal(3) + turn for turn in range(5)]
    for turn, x in enumerate(feeds):
        with torch.inference_mode(turn < 4):
            assert_match(opened.run(None, {"x": x}), [-x])
    assert [graph.replays for graph in graphs] == [3]


def test_a_tensor_on_a_gpu_that_is_not_the_current_one_is_shared(monkeypatch):
    from flowrt.api.devices import backend_of

    def refuse(*_, **__):
        raise BufferError("Can't export tensors on a different CUDA device index")

    monkeypatch.setattr(torch.Tensor, "__dlpack__", refuse)
    with torch.inference_mode():
        given = torch.zeros(3)
        shared = backend_of(DEVICE).from_dlpack(given).tensor
    shared.add_(1)  # as a run does to its state
    assert given.tolist() == [1, 1, 1]


def test_a_graph_writes_only_the_state_that_it_was_captured_on(graphs):
    model, _ = decoder()
    opened = session(model)
    decode_in_place(opened, model, 6)
    first = [graph.replays for graph in graphs]
    decode_in_place(opened, model, 5)
    replays = [graph.replays for graph in graphs]
    assert (replays[: len(first)], sum(first), sum(replays)) == (first, 4, 7)


def test_graphs_are_limited_and_can_be_turned_off(graphs):
    off = session(NEG, backend_options={"torch": {"enable_cuda_graph": "0"}})
    x = normal(40)
    for opened, count in ((off, 0), (session(NEG), 32)):
        for size, _ in itertools.product(range(2, 40), range(3)):
            assert_match(opened.run(None, {"x": x[:size]}), [-x[:size]])
        assert len(graphs) == count


def test_a_failed_capture_is_reported_once_and_the_run_succeeds(graphs, monkeypatch, caplog):
    def refuse(*_, **__):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(RecordingGraph, "__torch_dispatch__", refuse)
    opened = session(NEG)
    for _ in range(6):
        assert_match(opened.run(None, {"x": normal(3)}), [-normal(3)])
    assert (len(graphs), RecordingGraph.capturing) == (1, False)
    assert caplog.text.count("not permitted when stream is capturing") == 1


def test_graphs_give_way_when_memory_runs_out(graphs, monkeypatch):
    opened, x = session(NEG), normal(3)
    for _ in range(3):
        opened.run(None, {"x": x})

    def fail():
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(graphs[0], "replay", fail)
    for _ in range(4):
        assert_match(opened.run(None, {"x": x}), [-x])
    assert len(graphs) == 2


def test_steps_are_timed_by_the_devices_events(monkeypatch):
    clock = itertools.count()

    def event(device):
        at = next(clock)
        return SimpleNamespace(at=at, elapsed_time=lambda later: (later.at - at) * 0.002)

    monkeypatch.setattr(devices, "timing_event", event)
    model, feeds = encoder()
    steps = session(model).profile(feeds, runs=1).node_times()
    seconds = [step.seconds for step in steps if step.op != "Transfer"]
    assert seconds == pytest.approx([2e-6] * len(seconds), rel=1e-2)


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_as_asked_during_a_run_and_as_it_was_after(tf32):
    def allowed():
        flags = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn
        return [each.fp32_precision == "tf32" for each in flags]

    before = allowed()
    with pytest.raises(KeyError), devices.float32_precision(tf32):
        assert allowed() == [tf32] * 3
        raise KeyError
    assert allowed() == before
    assert torch.backends.cudnn.allow_tf32  # Reading this raises if the flags are inconsistent.


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)


def test_the_cuda_provider_selects_the_gpu(two_gpus):
    from flowrt.api.providers import choose_providers
    from flowrt.device.backend import Backends
    from flowrt.device.settings import Settings

    assert "CUDAExecutionProvider" in flowrt.get_available_providers()
    given = {"device_id": 1, "cudnn_conv_algo_search": "DEFAULT"}
    chosen, settings = choose_providers([("CUDAExecutionProvider", given)], None, Settings())
    backend = pickle.loads(pickle.dumps(Backends(settings)[settings.device]))
    assert [*chosen] == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert [*map(backend.resolve, ("cuda", "cuda:0", "torch:cuda:0"))] == [
        "cuda:1",
        *["cuda:0"] * 2,
    ]
    assert (backend._tf32, backend.disabled_rewrites) == (False, {"widen_float16"})
    with pytest.raises(errors.EPFail, match="there is no cuda:2"):
        backend.resolve("cuda:2")


def test_workers_share_out_the_gpus(tmp_path):
    claims = [devices.claim_gpu(["a", "b"], tmp_path) for _ in range(3)]
    assert [index for index, _ in claims] == [0, 1, 0]
    claims[1][1].release()  # as when that worker dies
    claims.append(devices.claim_gpu(["a", "b"], tmp_path))
    assert claims[-1][0] == 1
    # dask-cuda gives each worker all the GPUs, with its own first.
    claims += [devices.claim_gpu(order, tmp_path) for order in (["c", "d"], ["d", "c"])]
    assert [index for index, _ in claims[-2:]] == [0, 0]


def test_a_worker_takes_the_gpu_that_is_free(two_gpus, monkeypatch, tmp_path):
    import distributed

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=i))
    _, held = devices.claim_gpu(["0", "1"], tmp_path)
    assert devices.find_device("cuda").index == 0
    worker = SimpleNamespace(local_directory=str(tmp_path / "worker-1"))
    monkeypatch.setattr(distributed, "get_worker", lambda: worker)
    assert [devices.find_device(name).index for name in ("cuda", "cuda", "cuda:0")] == [1, 1, 0]
    held.release()


@pytest.mark.parametrize(
    ("device", "own", "error", "message"),
    [
        ("torch:ipu", {}, errors.EPFail, "finds no ipu device here"),
        ("cuda:first", {}, errors.InvalidArgument, "'cuda:first' is not a device"),
        ("torch:cpu", {"use_tf32": "maybe"}, errors.InvalidArgument, "use_tf32 must be true or"),
        ("torch:cpu", {"device_id": -1}, errors.InvalidArgument, "device_id must be a number"),
    ],
)
def test_bad_devices_and_options_are_refused(device, own, error, message):
    with pytest.raises(error, match=message):
        session(NEG, device, backend_options={"torch": own})

"""Each family of models, what the back end refuses, and its errors."""

import json
import math
import weakref

import ml_dtypes
import numpy as np
import onnx
import pytest

from flowrt import errors
from tests.backends.torch.support import (
    DEVICE,
    RUNS,
    check,
    decoder,
    each_family,
    encoder,
    recurrent,
    refused,
    session,
    torch,
)
from tests.backends.torch.without_a_gpu import OnlyOnDevice, run_on_meta
from tests.support import assert_match, normal, parse, run


@each_family
def test_a_family_is_one_partition(family):
    assert len(check(*family()).plan().summary()["partitions"]) == 1


@each_family
def test_a_family_runs_as_written(family):
    check(*family(), graph_optimization_level=0)


@each_family
def test_no_step_mixes_devices_or_reads_a_value_back(family):
    run_on_meta(*family())


@pytest.mark.parametrize("fault", [lambda x: x.sum().item(), lambda x: x + torch.ones(())])
def test_that_check_can_fail(fault):
    with pytest.raises(AssertionError), OnlyOnDevice():
        fault(torch.empty(3, device="meta"))


def narrowed(model, dtype):
    for weight in model.graph.initializer:
        if (
            array := onnx.numpy_helper.to_array(weight)
        ).dtype == np.float32 and weight.name != "twice":
            weight.CopyFrom(onnx.numpy_helper.from_array(array.astype(dtype), weight.name))
    for value in model.graph.input:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return model


@each_family
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (ml_dtypes.bfloat16, 8e-2)])
def test_16_bit_floats_stay_narrow(family, dtype, tolerance):
    model, feeds = family()
    expected = run(model, feeds, optimize=False)
    feeds = {name: x.astype(dtype) if x.dtype == np.float32 else x for name, x in feeds.items()}
    opened = session(narrowed(model, dtype), disabled_rewrites={"widen_float16"})
    results = opened.run(None, feeds)
    assert refused(opened) == {}
    assert {result.dtype for result in results} == {np.dtype(dtype)}
    assert_match([result.astype(np.float32) for result in results], expected, tolerance)


def test_shapes_stay_on_the_host_and_attention_is_one_step():
    nodes = check(*encoder()).plan().graph.nodes.values()
    kernels = {node["op"]: node["kernel"] for node in nodes}
    assert (kernels["flowrt.Sizes"], kernels["flowrt.Attention"]) == ("host", "torch")


def test_a_query_that_sees_no_key_gives_nan_as_on_the_cpu():
    model, feeds = encoder()
    feeds["mask"][1] = 0
    assert np.isnan(check(model, feeds).run(None, feeds)[0][1]).all()


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("layout", "lengths"), [(0, None), (1, None), (0, [4, 0, 2])])
def test_recurrent_layers(op, direction, layout, lengths):
    for linear in (0, 1) if op == "GRU" else (None,):
        own = "" if linear is None else f", linear_before_reset={linear}"
        check(*recurrent(op, f'direction="{direction}", layout={layout}{own}', lengths))


@pytest.mark.parametrize("attributes", ["", ", rotary_interleaved=1", ", local_window_size=2"])
@pytest.mark.parametrize(("length", "held"), [(1, 4), (1, 9), (2, 3), (5, 0), (5, 8)])
def test_a_decoder_takes_prompts_and_caches_of_any_capacity(attributes, length, held):
    model, feeds = decoder(attributes)
    cache = normal(2, 2, held, 16)
    cache[1, :, 2:] = np.nan
    check(
        model, feeds | {"ids": np.full((2, length), 3).cumsum(1), "keys": cache, "values": -cache}
    )


@pytest.mark.parametrize("pads", [[-4, 2], [2, -4], [-1, 1], [-3, 0]])
def test_padding_may_crop_everything_and_keeps_a_large_integer(pads):
    model = parse("g (int64[N] x) => (y) { y = Pad(x, pads, fill) }", pads=pads, fill=2**60 + 1)
    check(model, {"x": np.arange(3)})


@pytest.mark.parametrize(
    "call", ["Gelu(x)", "com.microsoft.Gelu(x)", "com.microsoft.BiasGelu(x, zeros)"]
)
def test_gelu_is_right_below_zero_and_at_the_largest_values(call):
    x = np.float32([*np.linspace(-6, 0, 1000), 3e38, np.inf])
    model = parse(f"g (float[N] x) => (y) {{ y = {call} }}", 20, zeros=np.zeros_like(x))
    opened = session(model)
    assert refused(opened) == {}
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    np.testing.assert_allclose(opened.run(None, {"x": x})[0], expected, rtol=1e-6, atol=4e-7)


def test_block_weights_are_expanded():
    text = """g (float[N,40] x) => (y) {
        y = com.microsoft.MatMulNBits<K=40, N=6, block_size=16>(x, codes, scales, zeros, "", bias)
    }"""
    codes = np.random.default_rng(0).integers(0, 256, (6, 3, 8), np.uint8)
    weights = {"codes": codes, "scales": normal(18), "zeros": codes[:, 0, :2], "bias": normal(6)}
    check(parse(text, **weights), {"x": normal(3, 40)})


def test_what_is_refused_runs_on_the_cpu_with_its_reason():
    text = """g (float[N,4] x) => (y, z) {
        a = Relu(x)
        places = NonZero(a)
        y = Neg(places)
        b, mean = LayerNormalization(a, row)
        wide = Cast<to=12>(mean)
        z = Add(wide, wide)
    }"""
    model, feeds = parse(text, row=normal(4)), {"x": normal(3, 4)}
    opened = session(model)
    assert_match(opened.run(None, feeds), run(model, feeds, optimize=False))
    reasons = refused(opened)
    assert reasons.keys() == {"NonZero", "Cast", "Add"}
    assert "no lowering to torch for NonZero-9" in reasons["NonZero"]
    assert "is uint32" in reasons["Add"]


def test_an_attribute_that_a_lowering_lacks_is_refused():
    assert "lacks softcap=2.0" in "".join(refused(session(decoder(", softcap=2.0")[0])).values())


def test_a_size_that_depends_on_data_comes_through_the_host():
    text = """g (float[N] x, int64[N] mask) => (y) {
        count = ReduceSum(mask)
        e = Exp(x)
        y = Slice(e, start, count)
    }"""
    model = parse(text, start=[0])
    opened = session(model)
    assert "needs its result on the host" in refused(opened).pop("ReduceSum")
    for count in (1, 3) * RUNS:
        feeds = {"x": normal(4), "mask": (np.arange(4) < count).astype(np.int64)}
        assert_match(opened.run(None, feeds), [np.exp(feeds["x"][:count])])
    run_on_meta(model, feeds)


def test_any_nodes_may_be_placed_on_the_device():
    model, feeds = encoder()
    for number, node in enumerate(model.graph.node):
        node.name = f"{number % 3}.{number}"
    for pattern in ("0.*", "[12].*"):
        opened = session(model, "cpu", placement={pattern: DEVICE}, graph_optimization_level=0)
        assert_match(opened.run(None, feeds), run(model, feeds, optimize=False))


def test_a_bad_index_names_its_node_and_the_session_goes_on():
    model, feeds = encoder()
    opened = check(model, feeds)
    for index in (20, -21) * RUNS:
        with pytest.raises(errors.InvalidArgument, match=rf"\(Gather\): index {index} is out of"):
            opened.run(None, feeds | {"ids": np.full((2, 5), index)})
    assert_match(opened.run(None, feeds), run(model, feeds, optimize=False))


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_integer_division_never_traps(op):
    model = parse(f"g (int64[N] a, int64[N] b) => (y) {{ y = {op}(a, b) }}")
    feeds = {"a": np.array([-(2**63), -7, 7, 5]), "b": np.array([-1, 2, -2, -1])}
    with pytest.raises(errors.NodeFailure, match="integer division by zero"):
        check(model, feeds).run(None, feeds | {"b": np.arange(4)})


def test_running_out_of_memory_names_the_node_and_the_session_survives():
    text = """g (float[1] x, int64[1] size) => (y) {
        wide = Expand(x, size)
        [greedy] e = Softmax(wide)
        y = ReduceSum(e)
    }"""
    opened, x = session(parse(text)), np.zeros(1, np.float32)
    with pytest.raises(errors.NodeFailure, match=r"'greedy' \(Softmax\): .* ran out of memory"):
        opened.run(None, {"x": x, "size": np.array([2**50])})
    assert opened.run(None, {"x": x, "size": np.array([4])})[0] == 1


def test_an_output_that_does_not_fit_on_the_device_is_a_clear_error():
    opened = session(parse("g (float[1] x, int64[1] size) => (y) { y = Expand(x, size) }"))
    binding = opened.io_binding()
    binding.bind_cpu_input("x", np.zeros(1, np.float32))
    binding.bind_cpu_input("size", np.array([2**47]))
    binding.bind_output("y", DEVICE)
    with pytest.raises(errors.EPFail, match=rf"ran out of memory for a tensor of shape .{2**47}"):
        opened.run_with_iobinding(binding)


def test_the_error_for_memory_holds_no_tensor(monkeypatch):
    seen = []

    def fail(x, *_, **__):
        seen.append(weakref.ref(x))
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(torch.nn.functional, "layer_norm", fail)
    model, feeds = encoder()
    with pytest.raises(errors.NodeFailure, match="LayerNormalization") as held:
        session(model).run(None, feeds)
    assert "ran out of memory" in str(held.value)
    assert [tensor() for tensor in seen] == [None] * len(seen) != []


def test_weights_move_once(monkeypatch):
    from flowrt.backends.torch import steps

    model, feeds = encoder()
    opened = session(model)
    monkeypatch.setattr(steps, "as_tensor", lambda array: pytest.fail("a weight moved again"))
    opened.run(None, feeds)
    assert opened.run(["x"], feeds)[0].shape == (2, 5, 8)


def test_the_callers_autocast_and_random_state_are_left_out():
    state = torch.get_rng_state()
    with torch.autocast(torch.device(DEVICE.removeprefix("torch:")).type):
        check(*encoder())
        check(*recurrent())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trace_has_the_nodes_on_a_track_of_their_own(tmp_path):
    model, feeds = encoder()
    session(model).profile(feeds, runs=1).save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    [task] = (e for e in events if e["cat"] == "Task" and e["name"] == "partition0")
    nodes = [e for e in events if e["cat"] == "Node" and e["args"]["partition"] == "partition0"]
    assert {"Gemm", "Attention"} <= {event["args"]["op_name"] for event in nodes}
    assert len({event["tid"] for event in nodes} - {task["tid"]}) == 1
    assert all(task["ts"] <= event["ts"] <= task["ts"] + task["dur"] for event in nodes)

"""Feeds, outputs and state that stay on the device."""

import numpy as np
import pytest

import flowrt
from flowrt import OrtValue, errors
from tests.backends.torch.support import DEVICE, RUNS, decoder, encoder, session, torch
from tests.support import assert_match, normal, parse, run

TWO = "g (float[N,3] x) => (y, z) { y = Neg(x)\n z = Transpose(x) }"
X = normal(2, 3)
KIND = DEVICE.partition(":")[0]


def on_device(array):
    return OrtValue.ortvalue_from_numpy(array, DEVICE)


def bound(opened, feeds, outputs):
    binding = opened.io_binding()
    for name, value in feeds.items():
        binding.bind_ortvalue_input(name, value if type(value) is OrtValue else on_device(value))
    for name, target in outputs.items():
        if isinstance(target, str):
            binding.bind_output(name, target)
        else:
            binding.bind_ortvalue_output(name, target)
    return binding


def forbid_transfers(monkeypatch):
    from flowrt.device.tensors import Device

    monkeypatch.setattr(Device, "checked", lambda *_: pytest.fail("a value went to the host"))
    monkeypatch.setattr(Device, "from_host", lambda *_: pytest.fail("a value left the host"))


def test_a_value_on_the_device_is_a_copy_that_dlpack_shares():
    array = X.copy()
    value = on_device(array)
    array += 1
    assert (value.device_name(), value.shape(), value.data_type()) == (
        KIND,
        [2, 3],
        "tensor(float)",
    )
    tensor = torch.from_dlpack(value)
    assert tensor.data_ptr() == value.data_ptr() == OrtValue.from_dlpack(tensor).data_ptr()
    assert OrtValue.from_dlpack(value.to_dlpack()).data_ptr() == value.data_ptr()
    tensor.mul_(2)
    assert_match([value.numpy()], [2 * X])
    value.update_inplace(on_device(-X))
    assert_match([tensor.cpu().numpy()], [-X])
    with pytest.raises(errors.InvalidArgument, match=r"cannot put float32\[3\] in float32\[2,3\]"):
        value.update_inplace(X[0])


def test_feeds_and_outputs_stay_on_the_device(monkeypatch):
    opened, x = session(parse(TWO), shards=2), on_device(X)
    target = OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32, DEVICE)
    binding = bound(opened, {"x": x}, {"y": target, "z": DEVICE})
    forbid_transfers(monkeypatch)
    opened.run_with_iobinding(binding)
    y, z = binding.get_outputs()
    x.update_inplace(0 * X)  # z must not be a view of it.
    assert (y, z.device_name()) == (target, KIND)
    assert torch.from_dlpack(z).is_contiguous()
    assert_match(binding.copy_outputs_to_cpu(), [-X, X.T])


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_values_cross_to_wherever_they_are_needed(device):
    opened = session(parse(TWO.replace("Transpose", "NonZero")), device)
    expected = opened.run(None, {"x": X})
    for feed in (on_device(X), torch.from_dlpack(on_device(X))):
        assert_match(opened.run(None, {"x": feed}), expected)
    binding = bound(opened, {"x": X}, {"y": "cpu", "z": DEVICE})
    opened.run_with_iobinding(binding)
    assert [value.device_name() for value in binding.get_outputs()] == ["cpu", KIND]
    assert_match(binding.copy_outputs_to_cpu(), expected)


def test_a_shape_fed_on_the_device_is_read_anew():
    opened = session(parse("g (float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }"))
    shape = on_device(np.array([1, 6]))
    for rows in (2, 3) * RUNS:
        torch.from_dlpack(shape).copy_(torch.tensor([rows, -1]))
        assert len(opened.run(None, {"x": normal(6), "s": shape})[0]) == rows


def test_faults_are_reported_for_values_on_the_device():
    model, feeds = encoder()
    opened = session(model)
    with pytest.raises(errors.InvalidArgument, match="index 99 is out of range"):
        opened.run_with_iobinding(bound(opened, feeds | {"ids": 99 * feeds["mask"]}, {"y": DEVICE}))
    with pytest.raises(errors.InvalidArgument, match="must be int64, got int32"):
        opened.run(None, feeds | {"ids": on_device(np.int32(feeds["ids"]))})


def decode_in_place(opened, model, steps):
    """With a mask of a fixed length, every token has the same shapes."""
    keys, values = (on_device(np.full((2, 2, 8, 16), np.nan, np.float32)) for _ in range(2))
    cache = [np.zeros((2, 2, 0, 16), np.float32)] * 2
    addresses = keys.data_ptr(), values.data_ptr()
    for step in range(steps):
        mask = np.tile(np.arange(8) <= step, (2, 1)).astype(np.int64)
        feeds = {"ids": np.array([[step], [9 - step]]), "mask": mask}
        state = {"keys": keys, "values": values}
        binding = bound(
            opened, feeds | state, {"y": DEVICE, "new_keys": keys, "new_values": values}
        )
        opened.run_with_iobinding(binding)
        y, *cache = run(model, feeds | {"keys": cache[0], "values": cache[1]}, optimize=False)
        assert_match([binding.get_outputs()[0].numpy()], [y])
    assert (keys.data_ptr(), values.data_ptr()) == addresses
    assert_match([keys.numpy()[:, :, :steps]], [cache[0][:, :, :steps]])
    # Only a write in place leaves the rest of the buffer alone.
    assert np.isnan(keys.numpy()[:, :, steps:]).all()


def test_a_cache_is_written_in_place_on_the_device(monkeypatch):
    model, _ = decoder()
    opened = session(model)
    forbid_transfers(monkeypatch)
    decode_in_place(opened, model, 6)


def test_a_plain_run_leaves_a_cache_on_the_device_alone():
    model, feeds = decoder()
    feeds["keys"] = feeds["values"] = normal(2, 2, 8, 16)
    keys = on_device(feeds["keys"])
    assert_match(
        session(model).run(None, feeds | {"keys": keys}), run(model, feeds, optimize=False)
    )
    assert_match([keys.numpy()], [feeds["keys"]], 0)


def test_a_write_that_does_not_fit_leaves_the_cache_alone():
    text = """g (float[1,4,2] cache, float[1,2,2] new, int64[1] at) => (y) {
        y = TensorScatter(cache, new, at)
    }"""
    opened, cache = session(parse(text, 24)), on_device(normal(1, 4, 2))
    feeds = {"cache": cache, "new": normal(1, 2, 2), "at": np.array([3])}
    with pytest.raises(
        errors.InvalidArgument, match="2 steps written at 3 do not fit a cache of 4"
    ):
        opened.run_with_iobinding(bound(opened, feeds, {"y": cache}))
    assert_match([cache.numpy()], [normal(1, 4, 2)], 0)


@pytest.mark.skipif(KIND != "cuda", reason="it needs FLOWRT_TEST_DEVICE=cuda")
def test_cuda_memory_is_bound_by_its_address():
    opened = flowrt.InferenceSession(parse(TWO), providers=["CUDAExecutionProvider"])
    x, y = torch.tensor(X, device="cuda:0"), torch.empty(2, 3, device="cuda:0")
    binding = opened.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
    binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
    opened.run_with_iobinding(binding)
    assert opened.get_providers()[0] == "CUDAExecutionProvider"
    assert torch.equal(y, -x)


@pytest.mark.skipif(KIND != "cuda", reason="it needs FLOWRT_TEST_DEVICE=cuda")
def test_a_real_cuda_graph_is_captured(caplog):
    model, feeds = encoder()
    opened = session(model)
    for _ in range(RUNS):
        opened.run(None, feeds)
    [program] = (t.program for t in opened._engine.usual.tasks if t.name == "partition0")
    assert len(program._graphs._captured) == 1, caplog.text

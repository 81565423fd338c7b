"""An input and an output that are bound to one buffer: in place where safe, and always right."""

import gc
import tracemalloc

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu.lowerings import registry
from flowrt.errors import InvalidArgument, InvalidGraph
from flowrt_kernels.simd.kernels.movement.copy import copy
from tests.support import assert_match, normal, options, parse

SCATTER = "[write] new = TensorScatter(cache, update, at)"
LARGE = 2**15


def open_session(nodes=SCATTER, outputs="new", inputs="", **fields):
    head = f"g (float[B,T,8] cache, float[B,1,8] update, int64[B] at {inputs}) => ({outputs})"
    return flowrt.InferenceSession(parse(f"{head} {{ {nodes} }}", 24), options(**fields))


def make_feeds(capacity=4):
    return {"cache": normal(2, capacity, 8), "update": normal(2, 1, 8), "at": np.array([1, 3])}


def bind(session, feeds, targets):
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        if output.name in targets:
            binding.bind_ortvalue_output(output.name, flowrt.OrtValue(targets[output.name]))
        else:
            binding.bind_output(output.name)
    return binding


def check_run(session, feeds, targets):
    """A bound run must give what a plain one does, and a plain one must leave the feeds alone."""
    before = {name: array.copy() for name, array in feeds.items()}
    expected = session.run(None, feeds)
    assert_match([*feeds.values()], [*before.values()], 0)
    binding = bind(session, feeds, targets)
    session.run_with_iobinding(binding)
    assert_match(binding.copy_outputs_to_cpu(), expected)
    return binding


def peak_bytes(session, binding):
    gc.collect()  # An earlier test's session would release the arenas whenever it was collected.
    session.run_with_iobinding(binding)
    tracemalloc.start()
    try:
        session.run_with_iobinding(binding)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "fields", [{}, {"optimize": False}, {"shards": 2}, {"stages": 2}, {"enable_profiling": True}]
)
def test_a_cache_is_written_in_place(fields):
    nodes = f"size = Shape(cache) {SCATTER} y = ReduceMax(new)"
    session, feeds = open_session(nodes, "y, new, size", **fields), make_feeds(LARGE)
    binding = check_run(session, feeds, {"new": feeds["cache"]})
    assert peak_bytes(session, binding) < feeds["cache"].nbytes / 8


def test_raw_pointers_keep_a_cache_from_step_to_step():
    session, cache = open_session(), np.zeros((2, LARGE, 8), np.float32)
    binding, place = session.io_binding(), ("cpu", 0, np.float32, cache.shape, cache.ctypes.data)
    binding.bind_input("cache", *place)
    binding.bind_output("new", *place)
    for step in range(3):
        binding.bind_cpu_input("update", np.full((2, 1, 8), step + 1, np.float32))
        binding.bind_cpu_input("at", np.array([step, step + 1]))
        assert peak_bytes(session, binding) < cache.nbytes / 8
    assert cache[:, :5, 0].tolist() == [[1, 2, 3, 0, 0], [0, 1, 2, 3, 0]]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "other",
    [
        "y = Sub(new, cache)",
        "y = Identity(cache)",
        "t = Transpose(cache) n = Transpose(new) y = Sub(n, t)",
        "u = Neg(update) y = TensorScatter(cache, u)",
        "y = TensorScatter(cache, update, at)",
        "y = Identity(new)",
        "y = Flatten(new)",
        "y = SequenceConstruct(new)",
        "m = ReduceMax<keepdims=0>(new) c = Cast<to=9>(m) y = If(c) <then_branch = a () => (p)"
        " { p = Neg(cache) }, else_branch = b () => (q) { q = Abs(cache) }>",
    ],
)
def test_other_readers_and_views_are_right_and_stay_so(other, optimize):
    session, feeds = open_session(f"{SCATTER} {other}", "new, y", optimize=optimize), make_feeds()
    expected = session.run(["y"], feeds)
    binding = check_run(session, feeds, {"new": feeds["cache"]})
    feeds["cache"][...] = 0
    assert_match(binding.copy_outputs_to_cpu()[1:], expected)


@pytest.mark.parametrize("part", [np.s_[:], np.s_[1:], np.s_[:, ::-1]])
def test_a_buffer_that_another_input_overlaps(part):
    session = open_session(f"{SCATTER} y = Sub(new, twin)", "new, y", ", float[C,T,8] twin")
    feeds = make_feeds()
    check_run(session, feeds | {"twin": feeds["cache"][part]}, {"new": feeds["cache"]})


def test_an_output_that_is_shifted_strided_or_elsewhere():
    session, memory = open_session(), normal(3, 4, 8)
    check_run(session, make_feeds() | {"cache": memory[:2]}, {"new": memory[1:]})
    check_run(session, make_feeds() | {"cache": memory[::2]}, {"new": memory[::2]})
    check_run(session, make_feeds() | {"cache": memory[1::-1]}, {"new": memory[:2]})
    feeds = make_feeds()
    check_run(session, feeds, {"new": memory[:2]})
    assert_match([feeds["cache"]], [make_feeds()["cache"]], 0)


def test_two_caches_bound_crosswise():
    nodes = f"{SCATTER} y = TensorScatter(twin, update)"
    session = open_session(nodes, "new, y", ", float[B,T,8] twin")
    feeds = make_feeds() | {"twin": normal(2, 4, 8, seed=1)}
    check_run(session, feeds, {"new": feeds["twin"], "y": feeds["cache"]})


def test_a_device_computes_and_then_copies():
    feeds = make_feeds()
    check_run(open_session(device="opaque"), feeds, {"new": feeds["cache"]})


def test_a_cluster_computes_and_then_copies(two_workers):
    with open_session(scheduler=two_workers.client) as session:
        feeds = make_feeds()
        check_run(session, feeds, {"new": feeds["cache"]})


def test_a_failed_run_keeps_the_other_entries_and_can_be_repeated():
    session = open_session(f"{SCATTER} y = Gather(new, row)", "new, y", ", int64[1] row")
    feeds = make_feeds() | {"row": np.array([0])}
    expected, before = session.run(None, feeds), feeds["cache"].copy()
    binding = bind(session, feeds, {"new": feeds["cache"]})
    feeds["at"][1] = 4
    with pytest.raises(InvalidArgument, match="do not fit"):
        session.run_with_iobinding(binding)
    assert np.array_equal(feeds["cache"], before)
    feeds["at"][1], feeds["row"][0] = 3, 9
    with pytest.raises(InvalidArgument, match="Gather"):
        session.run_with_iobinding(binding)
    assert np.array_equal(feeds["cache"][:, ::2], before[:, ::2])
    feeds["row"][0] = 0
    session.run_with_iobinding(binding)
    assert_match(binding.copy_outputs_to_cpu(), expected)


def test_a_model_cannot_ask_to_overwrite():
    with pytest.raises(InvalidGraph, match="unknown attribute 'overwrite'"):
        open_session("new = TensorScatter<overwrite=[0]>(cache, update, at)")


def test_group_query_attention_appends_in_place():
    model = parse("""g (float[2,1,16] q, float[2,1,8] k, float[2,1,8] v, float[2,1,T,8] past_k,
                        float[2,1,T,8] past_v, int32[2] last, int32 total) => (y, new_k, new_v) {
        y, new_k, new_v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            q, k, v, past_k, past_v, last, total) }""")
    session, caches = flowrt.InferenceSession(model), np.zeros((2, 2, 1, LARGE, 8), np.float32)
    caches[:, :, :, :4] = normal(2, 2, 1, 4, 8)
    caches[:, 0, :, 3] = np.nan  # left by an earlier text, beyond the shorter row's end
    feeds = {"q": normal(2, 1, 16), "k": normal(2, 1, 8), "v": normal(2, 1, 8, seed=1)}
    feeds |= {"past_k": caches[0], "past_v": caches[1]}
    feeds |= {"last": np.int32([2, 4]), "total": np.array(5, np.int32)}
    expected, stale = session.run(None, feeds), caches[:, 0, :, 3].copy()
    expected[1][0, :, 3], expected[2][0, :, 3] = stale
    binding = bind(session, feeds, {"new_k": caches[0], "new_v": caches[1]})
    session.run_with_iobinding(binding)
    assert_match(binding.copy_outputs_to_cpu(), expected)
    assert peak_bytes(session, binding) < caches[0].nbytes / 8


def test_a_vector_kernel_writes_state_inside_a_segment(monkeypatch):
    permissions = []

    def lower_scatter(site):
        permissions.append(site.may_overwrite(0))

        def launch(tape, cache, update):
            result = cache if site.may_overwrite(0) else tape.empty(cache.shape)
            if result is not cache:
                copy(tape, cache, result)
            copy(tape, update, result.slice(1, 0, 1))
            return result

        return registry.Lowered(launch, site.inputs(0, 1))

    nodes = "u = Softmax(update) new = TensorScatter(cache, u) y = ReduceMax(new)"
    feeds = make_feeds(LARGE)
    expected = open_session(nodes, "new, y", optimize=False).run(None, feeds)
    assert registry.find_lowering("TensorScatter")
    monkeypatch.setitem(registry._lowerings, "TensorScatter", lower_scatter)
    session = open_session(nodes, "new, y")
    binding = check_run(session, feeds, {"new": feeds["cache"]})
    assert permissions == [False, True]
    assert peak_bytes(session, binding) < feeds["cache"].nbytes / 8
    assert_match(binding.copy_outputs_to_cpu(), expected)

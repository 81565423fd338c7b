"""Each spelling of a decoder's attention runs as vector code, in one recording for all lengths."""

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu.runtime.numpy_steps import NumpyStep
from flowrt.backends.cpu.runtime.segment import Segment
from flowrt.errors import FlowrtError
from tests.support import assert_match, normal, options, parse, run

HEADS = """
    q3 = Tanh(q)  q4 = Reshape(q3, by_head)  qh = Transpose<perm=[0,2,1,3]>(q4)
    k3 = Tanh(k)  k4 = Reshape(k3, by_head)  kh = Transpose<perm=[0,2,1,3]>(k4)
    v3 = Tanh(v)  v4 = Reshape(v3, by_head)  vh = Transpose<perm=[0,2,1,3]>(v4)
    keys = Concat<axis=2>(past_k, kh)  values = Concat<axis=-2>(past_v, vh)
"""
REPEAT = """
    k5 = Unsqueeze(keys, two)    k6 = Expand(k5, twice)  kr = Reshape(k6, all_heads)
    v5 = Unsqueeze(values, two)  v6 = Expand(v5, twice)  vr = Reshape(v6, all_heads)
"""
ATTEND = """
    kt = Transpose<perm=[0,1,3,2]>(kr)  s = MatMul(qh, kt)  b = Add(s, bias)  w = Softmax(b)
    y = MatMul(w, vr)
"""
LENGTHS = """
    sums = ReduceSum<keepdims=0>(mask, one)  less = Sub(sums, first)  last = Cast<to=6>(less)
    size = Shape<start=1>(mask)  total = Cast<to=6>(size)
"""
GROUPED = "y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2"
STANDARD = "y, keys, values = Attention<q_num_heads=4, kv_num_heads=2"
SPELLINGS = {
    "spelled out": HEADS + REPEAT + ATTEND,
    "standard": STANDARD + ", is_causal=1, softcap=2.0>(q, k, v, bias, past_k, past_v)",
    "standard, boolean mask": f"zero = Constant<value_int=0>() seen = Greater(mask, zero) "
    f"row = Gather(seen, zero) {STANDARD}>(q, k, v, row, past_k, past_v)",
    "grouped": f"{LENGTHS} {GROUPED}>(q, k, v, past_k, past_v, last, total)",
    "grouped, all options": f"{LENGTHS} {GROUPED}, do_rotary=1, local_window_size=9, softcap=3.0>"
    '(q, k, v, past_k, past_v, last, total, cos, sin, "", bias, sinks, "", "", gain, gain)',
    "multi-head": """mask32 = Cast<to=6>(mask)
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
            k, k, v, offsets, mask32, bias, past_k, past_v)""",
}


def decoder(nodes, dtype=np.float32, outputs="y, keys, values"):
    kind = "float" if dtype == np.float32 else "float16"
    head = f"""g ({kind}[N,S,32] q, {kind}[N,S,16] k, {kind}[N,S,16] v, {kind}[N,1,S,T] bias,
        int64[N,T] mask, {kind}[N,2,P,8] past_k, {kind}[N,2,P,8] past_v) => ({outputs})"""
    floats = {"cos": normal(200, 4), "sin": normal(200, 4, seed=1), "sinks": normal(4)}
    floats |= {"gain": normal(8), "offsets": normal(48)}
    sizes = {"by_head": [0, 0, -1, 8], "all_heads": [0, 4, -1, 8], "twice": [1, 1, 2, 1, 1]}
    weights = {name: x.astype(dtype) for name, x in floats.items()}
    return parse(f"{head} {{ {nodes} }}", 24, **weights, **sizes, one=[1], two=[2], first=1)


def step(past, new=1, dtype=np.float32):
    shapes = {"q": (2, new, 32), "k": (2, new, 16), "v": (2, new, 16)}
    shapes |= {
        "past_k": (2, 2, past, 8),
        "past_v": (2, 2, past, 8),
        "bias": (2, 1, new, past + new),
    }
    feeds = {name: normal(*s, seed=i).astype(dtype) for i, (name, s) in enumerate(shapes.items())}
    return feeds | {"mask": np.ones((2, past + new), np.int64)}


def operators(session, feeds):
    profile = session.profile(feeds, 1)
    return [step.node.op for task in profile._runs[0].tasks for step in task.steps]


@pytest.fixture
def recorded(monkeypatch):
    """The operators that have been recorded. Attention must not run in NumPy."""
    seen, record, run_step = [], Segment._record, NumpyStep.run

    def spy(segment, inputs):
        seen.extend(node.op for node in segment._nodes)
        return record(segment, inputs)

    def refuse(step, inputs, context):
        assert not any(name in step._node.op for name in ("Attention", "Rotary", "Scatter"))
        return run_step(step, inputs, context)

    def start():
        monkeypatch.setattr(Segment, "_record", spy)
        monkeypatch.setattr(NumpyStep, "run", refuse)
        return seen

    return start


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_recording_serves_every_length(recorded, spelling, dtype):
    model = decoder(SPELLINGS[spelling], dtype)
    steps = [step(*sizes, dtype) for sizes in ((0, 9), (5, 40), (3, 1), (4, 1), (150, 1), (1, 1))]
    expected = [run(model, feeds, optimize=False) for feeds in steps]
    session, seen = flowrt.InferenceSession(model), recorded()
    for index, feeds in enumerate(steps):
        seen.clear()
        assert_match(
            session.run(None, feeds), expected[index], 1e-5 if dtype == np.float32 else 1e-2
        )
        assert any("Attention" in op for op in seen) == (index < 3)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_float16_cache_is_never_converted(spelling):
    session = flowrt.InferenceSession(decoder(SPELLINGS[spelling], np.float16))
    profile = session.profile(step(33, 1, np.float16), 1)
    steps = [step for task in profile._runs[0].tasks for step in task.steps]
    caches = [
        s for step in steps for s in step.outputs if s.shape in ((2, 2, 33, 8), (2, 2, 34, 8))
    ]
    assert [spec.dtype for spec in caches] == [np.float16] * 2


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_cache_that_another_node_reads(spelling):
    model = decoder(
        SPELLINGS[spelling] + " z = Tanh(keys) u = Tanh(past_v)", outputs="y, z, u, values"
    )
    session = flowrt.InferenceSession(model)
    for feeds in (step(3), step(70), step(3)):
        assert_match(session.run(None, feeds), run(model, feeds, optimize=False))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_past_in_another_order_and_results_that_are_kept(spelling):
    model, feeds = decoder(SPELLINGS[spelling]), step(190)
    session, expected = flowrt.InferenceSession(model), run(model, feeds, optimize=False)
    kept = session.run(None, feeds | {"past_k": np.asfortranarray(feeds["past_k"])})
    for _ in range(4):
        session.run(None, feeds | {"past_k": feeds["past_v"]})
    assert_match(kept, expected)


@pytest.mark.parametrize("spelling", ["spelled out", "standard", "multi-head"])
@pytest.mark.parametrize("wrong", [{"bias": normal(2, 1, 1, 9)}, {"past_v": normal(2, 2, 4, 8)}])
def test_lengths_that_disagree_are_an_error(spelling, wrong):
    session = flowrt.InferenceSession(decoder(SPELLINGS[spelling]))
    session.run(None, step(5))
    with pytest.raises(FlowrtError):
        session.run(None, step(5) | wrong)


def test_heads_that_are_tiled_instead_of_repeated_do_not_fuse():
    tiled = REPEAT.replace("two", "one").replace("twice", "tiles")
    model = decoder(f"tiles = Constant<value_ints=[1,2,1,1,1]>() {HEADS} {tiled} {ATTEND}")
    session = flowrt.InferenceSession(model)
    assert "flowrt.CachedAttention" not in operators(session, step(4))
    assert_match(session.run(None, step(4)), run(model, step(4), optimize=False))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_fixed_buffer_is_written_in_place(recorded, dtype):
    nodes = (
        HEADS.rsplit("keys", 1)[0]
        + """
        used = ReduceSum<keepdims=0>(mask, one)  at = Sub(used, first)
        keys = TensorScatter(past_k, kh, at)  values = TensorScatter(past_v, vh, at)
        y = Attention<is_causal=1>(qh, keys, values, "", "", "", used)"""
    )
    model, feeds = decoder(nodes, dtype), step(100, 1, dtype)
    feeds["mask"][0, 30:] = feeds["mask"][1, 80:] = 0
    expected = run(model, feeds, optimize=False)
    recorded()
    session = flowrt.InferenceSession(model)
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("y")
    for output, source in (("keys", "past_k"), ("values", "past_v")):
        binding.bind_ortvalue_output(output, flowrt.OrtValue(feeds[source]))
    session.run_with_iobinding(binding)
    results = [binding.copy_outputs_to_cpu()[0], feeds["past_k"], feeds["past_v"]]
    assert_match(results, expected, 1e-5 if dtype == np.float32 else 1e-2)


@pytest.mark.parametrize("optimize", ["ORT_DISABLE_ALL", "ORT_ENABLE_ALL"])
def test_a_stacked_cache(recorded, optimize):
    text = """g (float[N,S,16] x, int32[N,T] mask, float[2,N,2,P,8] past) => (y, present) {
        y, present = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)
    }"""
    model = parse(text, w=normal(16, 48) / 4, b=normal(48))
    steps = [
        {"x": normal(2, new, 16), "past": normal(2, 2, 2, held, 8)}
        | {"mask": np.int32(normal(2, held + new) > -1)}
        for held, new in ((0, 20), (7, 1), (8, 3))
    ]
    expected = [run(model, feeds, optimize=False) for feeds in steps]
    recorded()
    level = getattr(flowrt.GraphOptimizationLevel, optimize)
    session = flowrt.InferenceSession(model, options(graph_optimization_level=level))
    assert_match([session.run(None, feeds) for feeds in steps], expected)


@pytest.mark.parametrize(
    "node",
    [
        "RotaryEmbedding<num_heads=2>(x, cos, sin, ids)",
        "RotaryEmbedding<num_heads=1, rotary_embedding_dim=8, interleaved=1>(x, cos, sin, ids)",
        "com.microsoft.RotaryEmbedding(x, ids, cos, sin)",
        "com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, start, cos, sin)",
    ],
)
def test_rotary_embedding(recorded, node):
    text = f"g (float[2,3,16] x, int64[2,3] ids) => (y) {{ y = {node} }}"
    model = parse(text, 23, cos=normal(9, 4), sin=normal(9, 4, seed=1), start=[5])
    feeds = {"x": normal(2, 3, 16), "ids": np.array([[8, 0, 2], [1, 1, 7]])}
    expected = run(model, feeds, optimize=False)
    recorded()
    assert_match(run(model, feeds), expected, 1e-6)


def test_a_bias_that_another_layer_takes_a_part_of():
    nodes = f"""{SPELLINGS["standard"]}  last = Constant<value_ints=[3]>()
        part = Slice(bias, one, last, last)
        z, more_k, more_v = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v, part, past_k, past_v)
    """
    model = decoder(nodes, outputs="y, z")
    session = flowrt.InferenceSession(model)
    for feeds in (step(3), step(70)):
        assert_match(session.run(None, feeds), run(model, feeds, optimize=False))


@pytest.mark.parametrize("spelling", ["spelled out", "standard"])
def test_a_float32_model_that_stores_its_cache_in_float16(spelling):
    nodes = SPELLINGS[spelling].replace("past_", "wide_")
    nodes = f"""half_k = Cast<to=10>(past_k)  wide_k = Cast<to=1>(half_k)
        half_v = Cast<to=10>(past_v)  wide_v = Cast<to=1>(half_v)
        {nodes}  stored_k = Cast<to=10>(keys)  stored_v = Cast<to=10>(values)"""
    model, feeds = decoder(nodes, outputs="y, stored_k, stored_v"), step(1)
    assert_match(run(model, feeds)[:1], run(model, feeds, optimize=False)[:1], 1e-6)

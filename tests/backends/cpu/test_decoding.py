"""A decoder's steps record only what sees the cache's length, and that once for all layers."""

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu.runtime.segment import Segment
from tests.support import assert_match, normal, parse, run

LAYERS = range(3)
LAYER = """
    p{i} = MatMul(x{i}, w{i})
    q{i}, k{i}, v{i} = Split<axis=3, num_outputs=3>(p{i})
    keys{i} = Concat<axis=2>(past_keys{i}, k{i})
    values{i} = Concat<axis=2>(past_values{i}, v{i})
    [attend{i}] x{next} = Attention<scale={scale}>(q{i}, keys{i}, values{i}, bias)
"""
CACHES = [f"{part}{i}" for i in LAYERS for part in ("keys", "values")]


def decoder(scales=(0.5, 0.5, 0.5)):
    caches = ", ".join(f"float[N,2,past,8] past_{name}" for name in CACHES)
    layers = "".join(LAYER.format(i=i, next=i + 1, scale=scales[i]) for i in LAYERS)
    text = f"""g (float[N,2,new,8] x0, bool[1,total] mask, {caches}) => (y, {", ".join(CACHES)}) {{
        bias = Where(mask, zero, lowest)
        {layers}
        y = Tanh(x3)
    }}"""
    weights = {f"w{i}": normal(8, 24, seed=i) / 3 for i in LAYERS}
    return parse(text, 23, zero=np.float32(0), lowest=np.float32(-1e9), **weights)


def step(past, new=1):
    caches = {f"past_{name}": normal(2, 2, past, 8, seed=i) for i, name in enumerate(CACHES)}
    return {"x0": normal(2, 2, new, 8), "mask": np.arange(past + new)[None] != 1} | caches


@pytest.fixture
def recorded(monkeypatch):
    segments, original = [], Segment._record
    monkeypatch.setattr(Segment, "_record", lambda s, x: segments.append(s) or original(s, x))
    return segments


@pytest.mark.parametrize(("scales", "recordings"), [((0.5, 0.5, 0.5), 1), ((0.5, 0.25, 0.5), 2)])
def test_a_new_length_records_each_kind_of_layer_once(recorded, scales, recordings):
    model = decoder(scales)
    session = flowrt.InferenceSession(model)
    session.run(None, step(3))
    for past in (4, 5, 40):
        recorded.clear()
        results = session.run(None, step(past))
        assert len(recorded) == recordings
        assert_match(results, run(model, step(past), optimize=False))


def test_a_prompt_starts_from_an_empty_cache():
    model, feeds = decoder(), step(0, 9)
    assert_match(flowrt.InferenceSession(model).run(None, feeds), run(model, feeds, optimize=False))


def test_layers_that_share_a_recording_keep_their_own_names():
    profile = flowrt.InferenceSession(decoder()).profile(step(4), 1)
    steps = [step for task in profile._runs[0].tasks for step in task.steps]
    names = [step.node.name for step in steps if "Attention" in step.node.op]
    assert names == ["attend0", "attend1", "attend2"]


def test_layers_that_fix_different_inputs_in_their_recordings_do_not_share():
    layer = """
        h{i} = MatMul(x{i}, w)  k{i} = Concat<axis=0>(past{i}, h{i})  t{i} = Softmax<axis=0>(k{i})
        x{next} = ReduceMean(t{i}, zero)
        c{i} = Reshape(t{i}, wanted)  s{i} = Shape(c{i})  n{i} = Cast<to=1>(s{i})
        a{i} = Concat<axis=0>(n{i}, {a})  b{i} = Concat<axis=0>(n{i}, {b})
    """
    text = f"""g (float[1,4] x1, float[p,4] past1, float[q,4] past2, float[1] d, float[r] e,
        int64[2] wanted) => (a1, b1, a2, b2, k1, k2, x3) {{
        length = Shape(e)  size = Cast<to=1>(length)  data = Tan(d)
        {layer.format(i=1, next=2, a="size", b="data")}
        {layer.format(i=2, next=3, a="data", b="size")}
    }}"""
    feeds = {"x1": normal(1, 4), "past1": normal(3, 4), "past2": normal(3, 4), "e": normal(7)}
    feeds |= {"d": np.zeros(1, np.float32), "wanted": np.array([2, 8])}
    results = run(parse(text, w=normal(4, 4), zero=[0]), feeds)
    assert [result[2] for result in results[:4]] == [7, 0, 0, 7]

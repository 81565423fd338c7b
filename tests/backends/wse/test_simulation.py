"""Whole models on the simulated wafer: their values, and that these come from the placement."""

import pickle
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import flowrt
from flowrt import errors
from flowrt.backends.wse import layout
from tests.backends.wse.wafers import (
    arrangement,
    convnet,
    detector,
    encoder,
    fabric,
    host_nodes,
    on_wafer,
    only_floorplan,
)
from tests.random_graphs import Generator
from tests.support import assert_match, normal, options, parse, run, run_onnxruntime


@pytest.mark.parametrize("make", [convnet, encoder])
@pytest.mark.parametrize("optimize", [True, False])
def test_a_model_matches_onnxruntime(make, optimize, tmp_path):
    model, feeds = make()
    with on_wafer(model, optimize=optimize, fabric=fabric(tmp_path, 40, 30)) as session:
        assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
        assert not host_nodes(session, feeds)
        only_floorplan(session, feeds).check()


@pytest.mark.parametrize("make", [convnet, encoder])
@pytest.mark.parametrize(
    ("width", "height", "memory"), [(4, 3, 1500), (1, 9, 2500), (1, 1, 20_000)]
)
def test_a_small_fabric_runs_in_epochs(make, width, height, memory, tmp_path):
    model, feeds = make()
    with on_wafer(model, fabric=fabric(tmp_path, width, height, memory)) as session:
        assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
        floorplan = only_floorplan(session, feeds)
    floorplan.check()
    assert floorplan.summary()["epochs"] > 1


def test_too_few_colors_cost_epochs_and_not_legality(tmp_path):
    model, feeds = encoder()
    epochs = []
    for colors in (21, 7):
        with on_wafer(model, fabric=fabric(tmp_path, 30, 1, colors=colors)) as session:
            assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
            floorplan = only_floorplan(session, feeds)
        floorplan.check()
        epochs.append(floorplan.summary()["epochs"])
    assert epochs[0] == 1 < epochs[1]


def differs(actual, expected):
    return np.abs(actual[0] - expected[0]).max() > 1e-2 * np.abs(expected[0]).max()


@pytest.fixture
def convolution(tmp_path):
    model = parse(
        "g (float[1,2,32,32] x) => (float[1,2,32,32] y) { y = Conv<pads=[1,1,1,1]>(x, w) }",
        w=normal(2, 2, 3, 3),
    )
    feeds = {"x": normal(1, 2, 32, 32)}
    with on_wafer(model, fabric=fabric(tmp_path, 4, 4)) as session:
        expected = session.run(None, feeds)
        assert_match(expected, run_onnxruntime(model, feeds))
        yield session, feeds, expected


def test_a_corrupted_layout_changes_the_values(convolution):
    session, feeds, expected = convolution
    sites = arrangement(session).epochs[0].sites
    image, weights = sites[0].inputs
    shifted = tuple(cut._replace(lead=0) if cut.dim == "w" else cut for cut in image.cuts)
    sites[0] = replace(sites[0], inputs=(replace(image, cuts=shifted), weights))
    assert differs(session.run(None, feeds), expected)


@pytest.mark.parametrize(
    ("change", "fault"), [({"cycles": 1}, "claims 1 cycles"), ({"core_bytes": 10**6}, "of memory")]
)
def test_an_illegal_placement_is_not_simulated(change, fault, tmp_path):
    model, feeds = convnet()
    with on_wafer(model, fabric=fabric(tmp_path, 9, 9)) as session:
        sites = arrangement(session, feeds).epochs[0].sites
        sites[0] = replace(sites[0], **change)
        with pytest.raises(errors.InvalidArgument, match=fault):
            session.run(None, feeds)


def test_a_detector_is_planned_at_the_sizes_that_it_runs_at(tmp_path):
    model, feeds = detector(), {"x": normal(1, 3, 32, 48)}
    with on_wafer(model, fabric=fabric(tmp_path, 20, 20)) as session:
        *_, last = session.plan(feeds).floorplans.values()
        assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
    planned = last._arrangement.pipeline
    assert planned.shape(planned.graph.outputs[-1]) == (1, 7, 8 * 12 + 4 * 6)


def test_a_dropped_halo_changes_the_values_at_the_seams_alone(convolution, monkeypatch):
    session, feeds, expected = convolution
    exchange = layout.from_neighbour
    monkeypatch.setattr(layout, "from_neighbour", lambda *arguments: 0 * exchange(*arguments))
    wrong = np.abs(session.run(None, feeds)[0] - expected[0])[0].max(axis=0) > 1e-4
    rows, columns = arrangement(session).sites[0].output.tile[2:]
    assert rows < 32 or columns < 32
    y, x = np.indices(wrong.shape)
    np.testing.assert_array_equal(wrong, (y % rows >= rows - 2) | (x % columns >= columns - 2))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_narrow_types_round_what_is_stored_and_sum_in_float32(name, tmp_path):
    def rounded(x):
        return x.astype(np.float16 if name == "float16" else ml_dtypes.bfloat16).astype(np.float32)

    # Multiples of 2^-12 add up exactly in float32, in any order.
    x, w = (np.round(normal(*shape) * 64) / 64 for shape in ((6, 40), (40, 5)))
    x, bias = x * np.float32(1 + 1e-5), normal(5)
    model = parse(
        "g (float[6,40] x) => (float[6,5] y) { p = MatMul(x, w) y = Add(p, b) }", w=w, b=bias
    )
    with on_wafer(model, wafer_dtype=name, fabric=fabric(tmp_path, 8, 8, 300)) as session:
        (y,) = session.run(None, {"x": x})
    np.testing.assert_array_equal(y, rounded(rounded(rounded(x) @ rounded(w)) + rounded(bias)))
    assert y.dtype == np.float32 and (y != x @ w + bias).any()


def test_float16_results_overflow_but_weights_saturate():
    model = parse(
        "g (float[2] x) => (float[2] y, float[2] z) { y = Mul(x, x) z = Mul(x, lowest) }",
        lowest=np.finfo(np.float32).min,
    )
    with on_wafer(model, wafer_dtype="float16") as session:
        y, z = session.run(None, {"x": np.float32([0, 300])})
    assert y.tolist() == [0, np.inf] and z.tolist() == [0, -np.inf]


def test_a_batch_streams_through_one_floorplan(tmp_path):
    model, _ = encoder()
    with on_wafer(model, fabric=fabric(tmp_path, 20, 20)) as session:
        shapes = [{"x": (batch, 6, 16), "mask": (batch, 1, 1, 6)} for batch in (1, 5)]
        assert arrangement(session, shapes[0]) is arrangement(session, shapes[1])
        assert only_floorplan(session, shapes[1]).summary()["samples"] == 5
        for batch, length in ((5, 6), (1, 9), (2, 1)):
            feeds = encoder(batch, length)[1]
            assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))


GRAPHS = {
    "rows interact": "(float[N,4] x) => (float[N,4] y) { y = Softmax<axis=0>(x) }",
    "batch is second": "(float[4,N] x) => (float[N,4] y) { e = Exp(x) y = Transpose(e) }",
    "only moves": "(float[N,4] x) => (float[4,N] y) { y = Transpose(x) }",
    "scalar": "(float[N,4] x) => (float y) { s = ReduceSum<keepdims=0>(x) y = Neg(s) }",
    "masks": """(float[N,4] x) => (float[N,4] y, bool[N,4] m) {
        e = Sin(x) m = Less(x, e) n = Not(m) y = Where(n, x, e) }""",
    "results inside a stage": """(float[N,4] x) => (float[N,4] y, float[N,4] a) {
        a = Softmax(x) b = Tanh(a) c = Mul(b, b) y = Sum(a, b, c, x) }""",
    "own result, moved": """(float[4,4] x) => (float[4,4] y) {
        a = Exp(x) t = Transpose(a) y = Sub(a, t) }""",
    "widening": """(float[N,4] x) => (float[N,4] y) {
        m = ReduceMax(x, one) d = Sub(x, m) y = Clip(d, low) }""",
    "split and join": """(float[N,4] x) => (float[N,8] y) {
        a, b = Split<axis=1, num_outputs=2>(x) c = Mul(a, b) y = Concat<axis=1>(c, x, b) }""",
    "shape from the host": """(float[N,4] x) => (float[N,4] y) {
        s = Shape(x) e = Expand(low, s) p = Pow(x, two) y = Max(e, p) }""",
    "result from no input": """(float[N,4] x) => (float[N,4] y, float[N,4] e) {
        s = Shape(x) e = Expand(low, s) y = Exp(x) }""",
    "counting rows": """(float[N,4] x) => (float[N,4] y) {
        s = Shape(x) e = Expand(low, s) t = ReduceSum(e) y = Add(x, t) }""",
    "indexing by the batch size": """(float[N,4] x) => (float[N,4] y) {
        n = Shape<end=1>(x) g = Gather(table, n) y = Add(x, g) }""",
    "16-bit model": """(float[N,4] x) => (float16[N,4] y) { h = Cast<to=10>(x) y = Abs(h) }""",
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("batch", [0, 1, 3])
def test_awkward_graphs(name, batch, tmp_path):
    constants = {"one": np.array([1]), "low": np.float32(-0.5), "two": np.int64(2)}
    model = parse(f"g {GRAPHS[name]}", table=normal(5, 4), **constants)
    with on_wafer(model, fabric=fabric(tmp_path, 5, 4)) as session:
        shape = [batch if size == "N" else size for size in session.get_inputs()[0].shape]
        feeds = {"x": normal(*shape[::-1]).T}
        assert_match(session.run(None, feeds), run(model, feeds, optimize=False))
        assert set(host_nodes(session, feeds)) <= {"flowrt.Sizes"}
        floorplan = only_floorplan(session, feeds)
    floorplan.check()
    assert floorplan.svg().startswith("<svg")


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_match_the_cpu(seed, tmp_path):
    generator = Generator(seed)
    model, feeds = generator.model(), generator.feeds(N=3, S=5)
    with on_wafer(model, fabric=fabric(tmp_path, 5, 6, 600)) as session:
        assert_match(session.run(None, feeds), run(model, feeds, optimize=False))
        for floorplan in session.plan(feeds).floorplans.values():
            floorplan.check()


def test_a_class_token_does_not_stop_the_batch_from_streaming(tmp_path):
    model = parse(
        """g (float[N,4] x) => (float[N,5] y) {
            n = Shape<end=1>(x) s = Concat<axis=0>(n, one) e = Expand(token, s)
            c = Concat<axis=1>(e, x) y = Softmax(c) }""",
        one=np.array([1]),
        token=normal(1, 1),
    )
    feeds = {"x": normal(3, 4)}
    with on_wafer(model, fabric=fabric(tmp_path, 3, 3)) as session:
        assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
        assert only_floorplan(session, feeds).summary()["samples"] == 3


def test_images_of_any_size_are_padded_resized_and_normalized(tmp_path):
    model = parse(
        """g (float[N,3,H,W] x) => (float[N,3,?,?] y) {
            n = BatchNormalization(x, s, b, b, v)
            p = Pad<mode="reflect">(n, pads)
            r = Resize<mode="nearest">(p, , scales)
            y = PRelu(r, slope) }""",
        s=normal(3),
        b=normal(3, seed=1),
        v=np.float32([1, 2, 3]),
        pads=np.array([0, 0, 1, 2] * 2),
        scales=np.float32([1, 1, 2, 1.5]),
        slope=normal(3, 1, 1),
    )
    with on_wafer(model, fabric=fabric(tmp_path, 6, 6)) as session:
        for shape in ((2, 3, 4, 6), (1, 3, 7, 4)):
            feeds = {"x": normal(*shape)}
            assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
        assert not host_nodes(session, feeds)


def test_sizes_that_cannot_work_name_the_node():
    model = parse("g (float[A,B] x, float[C,D] z) => (float[A,D] y) { [fc] y = MatMul(x, z) }")
    with on_wafer(model) as session, pytest.raises(errors.InvalidArgument, match="'fc'"):
        session.run(None, {"x": normal(2, 3), "z": normal(4, 5)})


def test_a_window_may_be_wider_than_the_least_input(tmp_path):
    """As in wav2vec2, whose first window takes 10 samples."""
    model = parse(
        "g (float[1,1,T] x) => (float[1,2,?] y) { [wide] y = Conv<strides=[5]>(x, w) }",
        w=normal(2, 1, 10),
    )
    feeds = {"x": normal(1, 1, 40)}
    with on_wafer(model, fabric=fabric(tmp_path, 3, 3)) as session:
        assert_match(session.run(None, feeds), run_onnxruntime(model, feeds))
        with pytest.raises(errors.InvalidArgument, match="'wide'"):
            session.run(None, {"x": normal(1, 1, 2)})


def test_a_pickled_session_needs_no_profile_file(tmp_path):
    (model, feeds), path = convnet(), fabric(tmp_path, 9, 9)
    with on_wafer(model, fabric=path) as session:
        expected, saved = session.run(None, feeds), pickle.dumps(session)
    path.unlink()
    with pickle.loads(saved) as copy:
        assert_match(copy.run(None, feeds), expected, tolerance=0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("minilm", marks=pytest.mark.minilm),
        pytest.param("resnet50", marks=pytest.mark.heavy),
        pytest.param("vit", marks=pytest.mark.heavy),
    ],
)
def test_real_models_run_almost_wholly_on_the_wafer(name, model_path):
    with flowrt.InferenceSession(model_path(name), options(device="wse")) as session:
        feeds = {session.get_inputs()[0].name: normal(1, 3, 224, 224)}
        if name == "minilm":
            tokens = np.random.default_rng(0).integers(1000, 20_000, (2, 24))
            mask = (np.arange(24) < [[24], [9]]).astype(np.int64)
            feeds = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * tokens}
        assert_match(session.run(None, feeds), run_onnxruntime(model_path(name), feeds))
        only_floorplan(session, feeds).check()
        nodes = session.plan(feeds).graph.nodes.values()
    assert sum(n["flops"] for n in nodes if n["device"] == "wse") > 0.95 * sum(
        n["flops"] for n in nodes
    )

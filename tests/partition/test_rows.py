"""Whenever rows are proven separate, runs on parts of a batch add up to the run on all of it."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from flowrt.device.backend import Backends
from flowrt.device.settings import Settings
from flowrt.formats import load_model
from flowrt.graph.infer import infer_graph
from flowrt.partition.batching.proof import Interaction, SeparateRows, separate_rows
from flowrt.partition.plan import make_plan
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import prune, simplify
from tests.passes.support import evaluate, lines, made_up
from tests.random_graphs import Generator
from tests.support import assert_match, normal, parse

X = "float[N,S,4] x"
WEIGHTS = {
    **{name: np.array([n]) for n, name in enumerate(["i0", "i1", "i2", "i3", "i4"])},
    **{name: np.int64(n) for n, name in enumerate(["s0", "s1", "s2"])},
    "last": np.array([-1]),
    "end": np.array([2**62]),
    "start": np.array([-(2**62)]),
    "no": np.bool_(False),
    "yes": np.bool_(True),
    "w": normal(4, 4),
    "row": normal(1, 1, 4),
    "table": normal(9, 1, 4),
    "gates": normal(1, 16, 4),
    "four": normal(4) ** 2,
}
SIZES = """shape = Shape(x); n = Gather(shape, i0); s = Gather(shape, i1)
count = Gather(shape, s0); length = Gather(shape, s1);"""


def graphs(model):
    """As written, and simplified."""
    plain = specialize(load_model(model), Variant())
    infer_graph(plain)
    simple = plain.copy()
    simplify(simple)
    return plain, simple


def model_of(body, inputs=X, outputs="y"):
    body = (SIZES if inputs == X else "") + body
    return parse(f"g ({inputs}) => ({outputs}) {lines(body)}", **WEIGHTS)


def joined(parts, axis):
    if isinstance(parts[0], list):
        return [item for part in parts for item in part]
    return np.concatenate(parts, axis)


def assert_parts_add_up(graph, rows, feeds):
    name, axis = next(iter(rows.inputs.items()))
    count = feeds[name].shape[axis]
    whole = evaluate(graph, list(feeds.values()))
    for cuts in (range(count + 1), (0, 2, count)):
        parts = []
        for part in (range(*ends) for ends in pairwise(cuts)):
            cut = {name: feeds[name].take(part, axis) for name, axis in rows.inputs.items()}
            parts.append(evaluate(graph, list((feeds | cut).values())))
        columns = zip(zip(*parts, strict=True), rows.outputs, whole, strict=True)
        for column, axis, wanted in columns:
            got = joined(column, axis)
            if isinstance(wanted, np.ndarray) and wanted.dtype.kind == "f":
                scale = np.abs(wanted).max(initial=1)
                np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-4 * scale, strict=True)
            else:
                assert_match([got], [wanted])


def feeds_for(graph, **dims):
    return dict(zip(graph.inputs, made_up(graph, {"N": 5, **dims}), strict=True))


def branching(size, then):
    first = f"then_branch = first () => (a) {{ a = {then} }}"
    second = "else_branch = second () => (b) { b = Abs(x) }"
    return f"c = Greater({size}, s2); y = If(c) <{first}, {second}>"


def repeated(trips, step):
    body = f"b (int64 i, bool go, state) => (on, next, seen) {{ on = Identity(go); {step} }}"
    return f"y, z = Loop({trips}, yes, x) <body = {body}>"


def scanned(axis):
    body = "b (item) => (result) { result = Tanh(item) }"
    return f"y = Scan(x) <body = {body}, num_scan_inputs = 1, scan_input_axes = [{axis}]>"


LSTM = "t = Transpose<perm=[1,0,2]>(x); y, z = LSTM<hidden_size=4>(t, gates, gates)"
NUMBERS = "r = Range(s0, count, s1); column = Unsqueeze(r, i1);"

SEPARATE = {
    "product": ("a = MatMul(x, w); y = Softmax<axis=1>(a)", 0),
    "transposed": ("y = Transpose<perm=[1,2,0]>(x)", 2),
    "merged, batch major": (
        "t = Concat<axis=0>(last, i4); a = Reshape(x, t); b = Gemm(a, w); y = Reshape(b, shape)",
        0,
    ),
    "merged, batch minor": (
        """a = Transpose<perm=[1,0,2]>(x); b = Flatten<axis=2>(a); c = Gemm(b, w)
        t = Concat<axis=0>(s, n, i4); y = Reshape(c, t)""",
        1,
    ),
    "a constant for each row": (
        "t = Concat<axis=0>(n, i1, i4); a = Expand(row, t); y = Concat<axis=1>(a, x)",
        0,
    ),
    "tiled": ("t = Concat<axis=0>(n, i1, i1); y = Tile(row, t)", 0),
    "filled": ("y = ConstantOfShape(shape)", 0),
    "another size as data": ("f = Cast<to=1>(length); y = Div(x, f)", 0),
    "the whole batch sliced": ("y = Slice(x, i0, n, i0)", 0),
    "an axis before it dropped": ("a = Transpose<perm=[1,0,2]>(x); y = Gather(a, s0)", 0),
    "reduced": ("y = ReduceMean<keepdims=0>(x, i1)", 0),
    "a type taken from it": ("a = CastLike(row, x); y = Add(x, a)", 0),
    "dropout that is off": ('y = Dropout(x, "", no)', 0),
    "einsum": ('y = Einsum<equation="bsd,btd->sbt">(x, x)', 1),
    "each row indexes itself": (
        NUMBERS + "a = ReduceSum<keepdims=0>(x, i2); k = ArgMax<axis=1>(a)"
        "; i = Concat<axis=1>(column, k); y = GatherND(x, i)",
        0,
    ),
    "branches": (branching("length", "Neg(x)"), 0),
    "scan along the sequence": (scanned(1), 1),
    "maps": (
        "a = ReduceSum<keepdims=0>(x, i1); y = ai.onnx.ml.ZipMap<classlabels_int64s=[1,2,3,4]>(a)",
        0,
    ),
}

INTERACTING = {
    "reduction": "a = ReduceMean(x, i0); y = Sub(x, a)",
    "reduction of everything": "a = ReduceMax(x); y = Sub(x, a)",
    "softmax": "y = Softmax<axis=0>(x)",
    "running sum": "y = CumSum(x, s0)",
    "sorted": "y, i = TopK<axis=0>(x, n)",
    "reversed": "y = Slice(x, last, start, i0, last)",
    "first rows": "y = Slice(x, i0, i2, i0)",
    "first row for all": "a = Gather(x, i0); y = Add(x, a)",
    "shifted by padding": 'p = Concat<axis=0>(i1, last); y = Pad(x, p, "", i0)',
    "rotated": "a = Slice(x, i1, end); b = Slice(x, i0, i1); y = Concat<axis=0>(a, b)",
    "doubled": "y = Concat<axis=0>(x, x)",
    "tiled": "t = Concat<axis=0>(i2, i1, i1); y = Tile(x, t)",
    "dealt out again": "t = Concat<axis=0>(s, n, i4); a = Reshape(x, t); y = ReduceSum(a, i0)",
    "major meets minor": """a = Flatten<axis=2>(x); t = Transpose<perm=[1,0,2]>(x)
        b = Flatten<axis=2>(t); c = Add(a, b); y = Reshape(c, shape)""",
    "minor read as major": """t = Transpose<perm=[1,0,2]>(x); a = Flatten<axis=2>(t)
        y = Reshape(a, shape)""",
    "merged in the output": "a = Transpose<perm=[1,0,2]>(x); y = Flatten<axis=2>(a)",
    "divided by its size": "f = Cast<to=1>(count); y = Div(x, f)",
    "divided by its elements": "e = Size(x); f = Cast<to=1>(e); y = Div(x, f)",
    "its size as an index": "a = Gather(table, n); y = Add(x, a)",
    "its size as a bound": "y = Slice(x, i0, n, i1)",
    "its size as a width": "t = Concat<axis=0>(n, n); y = ConstantOfShape(t)",
    "row numbers": "y = Range(s0, count, s1)",
    "a table by row number": "r = Range(s0, count, s1); a = Gather(table, r); y = Add(x, a)",
    "a table cut to the batch": "a = Slice(table, i0, n); y = Add(x, a)",
    "row numbers as columns": NUMBERS + "i = Concat<axis=1>(column, column); y = GatherND(x, i)",
    "row numbers into a table": NUMBERS + "y = GatherND(table, column)",
    "pairs of rows": "a = Flatten(x); y = Gemm<transB=1>(a, a)",
    "pairs by broadcasting": "a = Unsqueeze(x, i0); b = Unsqueeze(x, i1); y = Sub(a, b)",
    "squeezed when one": "y = Squeeze(x)",
    "one scale for all": "y, scale, zero = DynamicQuantizeLinear(x)",
    "training": """t = Transpose<perm=[0,2,1]>(x)
        y, m, v = BatchNormalization<training_mode=1>(t, four, four, four, four)""",
    "pool indices": "a, y = MaxPool<kernel_shape=[2]>(x)",
    "noise": "a = RandomNormal<shape=[4]>(); y = Add(x, a)",
    "dropout": 'y = Dropout(x, "", yes)',
    "no batch": "y = Identity(w)",
    "only its size": "y = Identity(n)",
    "as time": "y = LSTM<hidden_size=4>(x, gates, gates); z = ReduceSum(x, i1)",
    "scan along the batch": scanned(0),
    "branch on its size": branching("count", "Neg(x)"),
    "inside a branch": branching("length", "Softmax<axis=0>(x)"),
    "a trip for each row": repeated("count", "next = Tanh(state); seen = Neg(state)"),
    "inside a loop": repeated("s2", "next = CumSum(state, s0); seen = Neg(state)"),
}


@pytest.mark.parametrize("name", SEPARATE)
def test_separate(name):
    body, axis = SEPARATE[name]
    for graph in graphs(model_of(body)):
        rows = separate_rows(graph)
        assert rows == SeparateRows("N", {"x": 0}, (axis,))
        assert_parts_add_up(graph, rows, feeds_for(graph))


@pytest.mark.parametrize(
    ("body", "axes"),
    [(LSTM, (2, 1)), (repeated("s2", "next = Tanh(state); seen = Neg(state)"), (0, 1))],
)
def test_outputs_with_different_axes(body, axes):
    for graph in graphs(model_of(body, outputs="y, z")):
        rows = separate_rows(graph)
        assert rows == SeparateRows("N", {"x": 0}, axes)
        assert_parts_add_up(graph, rows, feeds_for(graph))


@pytest.mark.parametrize("name", INTERACTING)
def test_interacting(name):
    """Rows may still be separate along the sequence, and that proof must hold too."""
    for graph in graphs(model_of(INTERACTING[name])):
        result = separate_rows(graph)
        if isinstance(result, SeparateRows):
            assert result.size == "S"
            assert_parts_add_up(graph, result, feeds_for(graph))


def test_the_reason_names_the_node():
    graph, _ = graphs(model_of("[norm] y = Softmax<axis=0>(x)", "float[N,4] x"))
    assert separate_rows(graph).reason.startswith("node 'norm' (Softmax) may combine the rows")


@pytest.mark.parametrize(
    ("inputs", "body", "batched"),
    [
        ("float[N,4] x, float[M,4] v", "y = Add(x, v)", {"x": 0, "v": 0}),
        ("float[?,4] x, float[?,1] v", "y = Concat<axis=1>(x, v)", {"x": 0, "v": 0}),
        ("float[N,4] x, float[M,4] v", "y = Gemm<transB=1>(x, v)", {"x": 0}),
        ("float[N,4] x, float[1,4] v", "y = Add(x, v)", {"x": 0}),
        ("float[S,N,4] x", "y = LSTM<hidden_size=4>(x, gates, gates)", {"x": 1}),
    ],
)
def test_which_inputs_have_the_batch(inputs, body, batched):
    for graph in graphs(model_of(body, inputs)):
        rows = separate_rows(graph)
        assert rows.inputs == batched
        assert_parts_add_up(graph, rows, feeds_for(graph, N=3))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[N,4] x, float[3,4] v", "y = Add(x, v)"),
        ("float[N,4] x, float[] v", "y = Add(x, v)"),
        ("float[N,N] x", "y = Neg(x)"),
        ("float[3,4] x", "y = Neg(x)"),
        ("float[N,4] x, int64[1,2] i, float[1,2] v", "y = ScatterElements<axis=1>(x, i, v)"),
        ("float[N,4] x, int64[1] axes", "y = ReduceSum(x, axes)"),
    ],
)
def test_inputs_that_prevent_a_proof(inputs, body):
    for graph in graphs(model_of(body, inputs)):
        assert isinstance(separate_rows(graph), Interaction)


def test_transfers_pass_rows_on():
    model = load_model(model_of("a = Neg(x); [second] y = Softmax(a)", "float[N,4] x"))
    settings = Settings(placement=(("second", "cpu:1"),))
    plan = make_plan(model, Variant(), settings, Backends(settings))
    assert plan.transfers
    assert separate_rows(plan.graph) == SeparateRows("N", {"x": 0}, (0,))


def assert_padding_is_harmless(graph, rows, feeds):
    noisy = {name: feeds[name].copy() for name in rows.inputs}
    for x in noisy.values():
        x[1:] = 3 * normal(*x[1:].shape, seed=9)
    results = (evaluate(graph, list(given.values())) for given in (feeds, feeds | noisy))
    for clean, padded, axis in zip(*results, rows.outputs, strict=True):
        np.testing.assert_allclose(clean.take(0, axis), padded.take(0, axis), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        (
            "a = Flatten<axis=2>(x); b = Softmax(a); y = Reshape(b, shape)",
            0,
        ),
        (LSTM, 2),
        (SEPARATE["a constant for each row"][0], 0),
        (SEPARATE["merged, batch minor"][0], 1),
        (INTERACTING["divided by its size"], 0),
        *((INTERACTING[name], None) for name in ("softmax", "reversed", "rotated", "noise")),
        *((INTERACTING[name], None) for name in ("dealt out again", "minor read as major")),
    ],
)
def test_a_fixed_batch_may_be_padded(body, axis):
    """Every axis has length 4, so that sizes cannot tell which is the batch."""
    for graph in graphs(model_of(SIZES + body, "float[4,4,4] x")):
        result = separate_rows(graph, fixed=True)
        if axis is None:
            assert isinstance(result, Interaction) or result.outputs != (0,)
        else:
            assert result == SeparateRows("", {"x": 0}, (axis,))
        if isinstance(result, SeparateRows):
            assert_padding_is_harmless(graph, result, feeds_for(graph))


def test_a_fixed_batch_of_one_needs_only_outputs_that_have_it():
    with_batch, _ = graphs(model_of("y = Softmax<axis=0>(x)", "float[1,4] x"))
    without, _ = graphs(model_of("y = Squeeze(x)", "float[1,4] x"))
    assert separate_rows(with_batch, fixed=True) == SeparateRows("", {"x": 0}, (0,))
    assert isinstance(separate_rows(without, fixed=True), Interaction)


def one_output_each(model):
    """A graph's outputs are more often separate one at a time than all together."""
    for graph in graphs(model):
        for output in graph.outputs:
            part = graph.copy()
            part.outputs = [output]
            prune(part)
            yield part


def test_random_graphs():
    verdicts = Counter()
    for seed in range(60):
        generator = Generator(seed)
        for graph in one_output_each(generator.model()):
            result = separate_rows(graph)
            verdicts[type(result)] += 1
            if isinstance(result, SeparateRows):
                assert_parts_add_up(graph, result, generator.feeds(N=4, S=3))
    assert min(verdicts[SeparateRows], verdicts[Interaction]) > 100


def test_random_graphs_with_a_fixed_batch():
    verdicts = Counter()
    for seed in range(60):
        generator = Generator(seed)
        model = generator.model()
        for value in model.graph.input[:2]:
            value.type.tensor_type.shape.dim[0].dim_value = 4
        for graph in one_output_each(model):
            result = separate_rows(graph, fixed=True)
            verdicts[type(result)] += 1
            if isinstance(result, SeparateRows):
                assert_padding_is_harmless(graph, result, generator.feeds(N=4, S=3))
    assert min(verdicts[SeparateRows], verdicts[Interaction]) > 100


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("minilm", marks=pytest.mark.minilm),
        *(
            pytest.param(name, marks=pytest.mark.heavy)
            for name in ("resnet50", "vit", "vit-dynamo", "text-dynamo", "lightgbm")
        ),
    ],
)
def test_real_models(model_path, name):
    for graph in graphs(model_path(name)):
        rows = separate_rows(graph)
        assert rows.inputs == dict.fromkeys(graph.inputs, 0)
        assert set(rows.outputs) == {0}


@pytest.mark.heavy
def test_dynamic_quantization_joins_the_rows_of_a_real_model(model_path):
    _, graph = graphs(model_path("minilm-int8"))
    assert "DynamicQuantizeLinear" in separate_rows(graph).reason

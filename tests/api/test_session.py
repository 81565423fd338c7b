import gc
import json
import multiprocessing
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowrt
from flowrt import errors
from tests.support import assert_match, normal, options, parse, run

W, B = normal(48, 64), normal(64)
LAYER = """g (float[N,48] x) => (float[N,64] y) {
    [product] p = MatMul(x, w)
    [bias] s = Add(p, b)
    [relu] y = Relu(s)
}"""


def layer(**fields):
    return flowrt.InferenceSession(parse(LAYER, w=W, b=B), options(**fields))


def expected(x):
    return [np.maximum(x @ W + B, 0)]


def test_describes_its_inputs_and_outputs():
    model = parse(
        "g (float[N,3] x, int64[?] i, float[3] k) => (float[?,?] y, float[?] z)"
        "{ y = Add(x, k)\n z = Gather(k, i) }",
        k=normal(3),
    )
    session = flowrt.InferenceSession(model)

    def listed(args):
        return [(arg.name, arg.type, arg.shape) for arg in args]

    assert listed(session.get_inputs()) == [
        ("x", "tensor(float)", ["N", 3]),
        ("i", "tensor(int64)", [None]),
    ]
    assert listed(session.get_overridable_initializers()) == [("k", "tensor(float)", [3])]
    assert listed(session.get_outputs()) == [
        ("y", "tensor(float)", ["N", 3]),
        ("z", "tensor(float)", [None]),
    ]


def test_any_inner_tensor_can_be_asked_for():
    x = normal(5, 48)
    session = layer()
    assert_match(session.run(["p", "y", "w", "x"], {"x": x}), [x @ W, *expected(x), W, x])
    assert_match(session.run([], {"x": x}), expected(x))
    assert [row.op for row in session.profile({"x": x}, 1).node_times()] == ["Linear"]


@pytest.mark.parametrize(
    ("names", "feeds", "kind", "message"),
    [
        (None, {}, ValueError, "nothing was fed for 'x'"),
        (
            None,
            {"X": normal(1, 48)},
            errors.InvalidArgument,
            "no input is named 'X'.*inputs are 'x'",
        ),
        (None, {"x": normal(1, 48), "z": 1}, errors.InvalidArgument, "no input is named 'z'"),
        (None, {"x": np.zeros((1, 48))}, errors.InvalidArgument, "must be float32, got float64"),
        (None, {"x": normal(48)}, errors.InvalidArgument, "must have rank 2, not 1"),
        (None, {"x": normal(1, 47)}, errors.InvalidArgument, "size 48 on axis 1, not 47"),
        (None, {"x": [[1.0], []]}, errors.InvalidArgument, "not a tensor of float32"),
        (None, {"x": None}, errors.InvalidArgument, "must be an array, got nothing"),
        (["q"], {"x": normal(1, 48)}, errors.InvalidArgument, "no output or inner tensor .* 'q'"),
        ("y", {"x": normal(1, 48)}, TypeError, "must be a list"),
        (None, [normal(1, 48)], TypeError, "must map input names"),
    ],
)
def test_a_wrong_call_names_its_cause(names, feeds, kind, message):
    with pytest.raises(kind, match=message):
        layer().run(names, feeds)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stages": 0}, "stages must be a whole number from 1 up, got 0"),
        ({"num_threads": -1}, "num_threads must be"),
        ({"num_threads": 1.5}, "num_threads must be"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"disabled_rewrites": {"fuse_everything"}}, "no rewrite 'fuse_everything'"),
        ({"kernels": "simd"}, "kernels must be 'vector' or 'numpy', got 'simd'"),
        ({"precision": "int4"}, "precision must be 'float32', 'int8' or 'bfloat16', got 'int4'"),
        ({"disabled_rewrites": "fuse_bias"}, "set of names"),
    ],
)
def test_a_wrong_option_names_its_cause(fields, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        layer(**fields)


def test_a_misspelled_option_is_an_error():
    with pytest.raises(AttributeError):
        options(num_thread=2)


def test_the_two_names_for_the_thread_count_are_one_setting():
    assert options(intra_op_num_threads=3).num_threads == 3
    assert options(num_threads=2).intra_op_num_threads == 2


def awkward_forms(x):
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[...] = x
    frozen = x.copy()
    frozen.flags.writeable = False
    strided = np.repeat(x, 2, axis=1)[:, ::2]
    return [x.T.copy().T, strided, x[::-1].copy()[::-1], frozen, x.astype(">f4"), unaligned]


@pytest.mark.parametrize("optimize", [True, False])
def test_awkward_arrays_and_lists_give_what_clean_ones_give(optimize):
    session, x = layer(optimize=optimize), normal(7, 48)
    for form in [*awkward_forms(x), x.tolist()]:
        assert_match(session.run(None, {"x": form}), expected(x))
    repeated = np.broadcast_to(x[0], x.shape)
    assert_match(session.run(None, {"x": repeated}), expected(repeated))
    assert_match(session.run(None, {"x": x[:0]}), expected(x[:0]))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("optimize", [True, False])
def test_outputs_share_memory_with_nothing(optimize, stages):
    model = parse(
        """g (float[N,100] x) => (float[N,100] same, float[100,N] turned, float[100] weight,
                                 float[N,100] a, float[N,100] twin, float[?] flat, int64[2] size) {
            same = Identity(x)
            turned = Transpose(x)
            weight = Identity(w)
            a = Mul(x, w)
            twin = Mul(x, w)
            flat = Reshape(a, line)
            size = Shape(a)
        }""",
        w=normal(100),
        line=[-1],
    )
    session = flowrt.InferenceSession(model, options(optimize, stages=stages))
    x = normal(3, 100)
    first = session.run(None, {"x": x})
    saved = [array.copy() for array in first]
    everything = [x, *first, *session.run(None, {"x": x}), *session.run(["a", "a"], {"x": x})]
    for index, array in enumerate(everything):
        assert array.flags.writeable
        assert array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in everything[:index])
    for array in first:
        array[...] = 0
    np.testing.assert_array_equal(x, normal(3, 100))
    assert_match(session.run(None, {"x": x}), saved, tolerance=0)


def test_sizes_that_share_a_name_may_still_differ():
    model = parse(
        "g (float[N] a, float[N] b) => (float[?] sum, int64[1] size)"
        "{ sum = Add(a, b)\n size = Shape(b) }"
    )
    session, a = flowrt.InferenceSession(model), normal(4)
    assert_match(session.run(None, {"a": a, "b": a[:1]}), [a + a[:1], np.array([1])])
    with pytest.raises(errors.InvalidArgument, match="N is 4 in input 'a' but 3 in 'b'"):
        session.run(None, {"a": a, "b": a[:3]})


@pytest.mark.parametrize("optimize", [True, False])
def test_a_failing_node_is_named(optimize):
    model = parse(
        "g (int64[N] i) => (float[N,100] y) { [lookup] e = Gather(t, i)\n y = Relu(e) }",
        t=normal(5, 100),
    )
    with pytest.raises(errors.InvalidArgument, match=r"node 'lookup' \(Gather\).*float32\[5,100\]"):
        run(model, {"i": np.array([1, 5])}, optimize=optimize)


def test_close_frees_the_weights():
    with layer() as session:
        engine = weakref.ref(session._engine)
    gc.collect()
    assert engine() is None
    session.close()
    with pytest.raises(errors.Fail, match="closed"):
        session.run(None, {"x": normal(1, 48)})


@pytest.mark.parametrize("stages", [1, 2])
def test_eight_threads_share_one_session(stages):
    session = layer(stages=stages, num_threads=2)

    def work(seed):
        for rows in range(1, 400, 13):
            x = normal(rows, 48, seed=seed)
            assert_match(session.run(None, {"x": x}), expected(x))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.linux
def test_a_forked_child_uses_its_parents_session(stages):
    session, x = layer(stages=stages, num_threads=2), normal(900, 48)
    session.run(None, {"x": x})

    def in_child():
        for rows in (900, 333):
            assert_match(session.run(None, {"x": x[:rows]}), expected(x[:rows]))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


def test_enable_profiling_writes_onnxruntimes_events(tmp_path):
    session = layer(enable_profiling=True, profile_file_prefix=str(tmp_path / "run"))
    for _ in range(2):
        session.run(None, {"x": normal(3, 48)})
    path = session.end_profiling()
    assert path.startswith(str(tmp_path / "run_"))
    assert session.end_profiling() == ""
    events = json.loads((tmp_path / path).read_text())
    assert [event["name"] for event in events].count("model_run") == 2
    first = next(event for event in events if event["cat"] == "Node")
    assert first["name"] == "product_kernel_time"
    assert first["args"]["provider"] == "CPUExecutionProvider"
    assert first["args"]["output_type_shape"] == [{"float": [3, 64]}]
    assert all(type(event[key]) is int for event in events for key in ("ts", "dur", "pid", "tid"))

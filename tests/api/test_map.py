import gc
import itertools
import sys
import tracemalloc

import dask.array as da
import numpy as np
import pytest

import flowrt
from flowrt import errors
from tests.schedule.models import layers, lookup, through_layers
from tests.support import assert_match, normal, options, parse

PAIR = """g (float[N,3] a, float[N,3] b) => (float[N,3] s, float[N,3] d) {
    s = Add(a, b)
    d = Sub(a, b)
}"""


def small(batch="N", **fields):
    return flowrt.InferenceSession(layers(2, 16, batch), options(**fields))


def test_map_is_lazy_and_keeps_order():
    taken = []
    batches = ({"v0": taken.append(n) or normal(n, 16)} for n in itertools.count(1))
    for n, outputs in enumerate(itertools.islice(small().map(batches), 4), 1):
        assert_match(outputs, [through_layers(normal(n, 16), 2)])
        assert len(taken) == n


def test_map_gives_the_named_tensors():
    x = normal(3, 16)
    [outputs] = small().map([{"v0": x}], ["v2", "v1"])
    assert_match(outputs, [through_layers(x, 2), through_layers(x, 1)])
    with pytest.raises(errors.InvalidArgument, match="no output or inner tensor is named 'z'"):
        small().map([], ["z"])
    with pytest.raises(TypeError, match="iterable of feeds"):
        small().map({"v0": x})


@pytest.mark.parametrize("fixed", [1, 4])
@pytest.mark.parametrize("names", [None, ["v1"]])
def test_a_fixed_batch_model_takes_any_number_of_rows(fixed, names):
    batches = [normal(n, 16) for n in (4, 1, 8, 11, 0)]
    results = small(fixed).map(({"v0": x} for x in batches), names)
    for x, outputs in zip(batches, results, strict=True):
        assert_match(outputs, [through_layers(x, 1 if names else 2)])


@pytest.mark.parametrize("fixed", [2, 4])
def test_a_fixed_batch_may_lie_on_another_axis_of_an_output(fixed):
    """As in a recurrent layer's last state. At 2, the first axis is as long as the batch."""
    text = f"g (float[{fixed},2,3] x) => (y) {{ y = Transpose<perm=[1,0,2]>(x) }}"
    session, x = flowrt.InferenceSession(parse(text)), normal(7, 2, 3)
    assert_match(next(session.map([{"x": x}])), [x.swapaxes(0, 1)])
    blocks = session.map_blocks({"x": da.from_array(x, 4)})["y"]
    assert_match([blocks.compute()], [x.swapaxes(0, 1)])


def test_a_fixed_batch_need_not_be_the_first_input():
    text = "g (float[1] k, float[4,3] x) => (float[4,3] y) { y = Mul(x, k) }"
    feeds = {"k": np.float32([2]), "x": normal(7, 3)}
    assert_match(next(flowrt.InferenceSession(parse(text)).map([feeds])), [2 * feeds["x"]])


def test_an_inner_tensor_may_have_its_rows_on_another_axis():
    text = "g (float[N,2] x) => (y) { t = Transpose(x)\n y = Transpose(t) }"
    x = normal(6, 2)
    blocks = flowrt.InferenceSession(parse(text)).map_blocks({"x": da.from_array(x, 2)}, ["t"])
    assert_match([blocks["t"].compute()], [x.T])


def test_a_short_batch_is_not_filled_up_if_that_changes_the_answer():
    text = "g (float[4,3] x) => (float[4,3] y) { y = Softmax<axis=0>(x) }"
    session = flowrt.InferenceSession(parse(text))
    assert len(next(session.map([{"x": normal(8, 3)}]))[0]) == 8
    with pytest.raises(errors.InvalidArgument, match=r"rows 0 to 5.*multiple of 4 rows"):
        next(session.map([{"x": normal(6, 3)}]))


def test_a_fixed_batch_model_needs_rows_in_its_outputs():
    text = "g (float[4,3] x) => (float y) { y = ReduceSum<keepdims=0>(x) }"
    with pytest.raises(errors.InvalidArgument, match=r"'y' is float32\[\], with no row"):
        next(flowrt.InferenceSession(parse(text)).map([{"x": normal(8, 3)}]))


def test_a_failing_batch_names_its_rows_and_node():
    batches = [{"i": np.array(rows)} for rows in ([0, 1], [2], [3, 9, 4])]
    results = flowrt.InferenceSession(lookup()).map(batches, first_row=100)
    assert len([next(results), next(results)]) == 2
    with pytest.raises(errors.InvalidArgument, match=r"batch 2 \(rows 103 to 105\): node 'lookup'"):
        next(results)


@pytest.mark.parametrize("batch", ["N", "?", "2"])
def test_inputs_of_unequal_length_are_refused_though_they_broadcast(batch):
    session = flowrt.InferenceSession(parse(PAIR.replace("N", batch)))
    feeds = {"a": normal(5, 3), "b": normal(1, 3)}
    with pytest.raises(errors.InvalidArgument, match="'a' has 5, 'b' has 1"):
        next(session.map([feeds]))
    with pytest.raises(errors.InvalidArgument, match="'a' has 5, 'b' has 1"):
        session.map_blocks({name: da.from_array(x) for name, x in feeds.items()})


def test_map_ends_when_the_session_is_closed():
    session = small()
    results = session.map(itertools.repeat({"v0": normal(1, 16)}))
    next(results)
    session.close()
    with pytest.raises(errors.Fail, match="closed"):
        next(results)


def test_map_blocks_aligns_its_inputs_and_computes_nothing_early():
    a, b, read = normal(10, 3), normal(10, 3, seed=1), []
    watched = da.from_array(a, (4, 2)).map_blocks(lambda x: read.append(1) or x, meta=a[:0])
    outputs = flowrt.InferenceSession(parse(PAIR)).map_blocks({"a": watched, "b": b})
    assert (outputs["s"].chunks, outputs["s"].dtype, read) == (((4, 4, 2), (3,)), np.float32, [])
    assert_match(da.compute(outputs["s"], outputs["d"][3:]), [a + b, (a - b)[3:]])


@pytest.mark.parametrize(("batch", "rows"), [("N", 16), (4, 11), ("N", 0)])
def test_map_blocks_takes_fixed_batches_and_inner_tensors(batch, rows):
    x, session = normal(rows, 16), small(batch)
    for names, depth in ((None, 2), (["v1"], 1)):
        [array] = session.map_blocks({"v0": da.from_array(x, 7)}, names).values()
        assert array.shape == x.shape
        assert_match([array.compute()], [through_layers(x, depth)])


def test_map_blocks_tells_a_square_array_from_its_transpose():
    x, session = normal(16, 16), small()
    results = da.compute(*(session.map_blocks({"v0": given})["v2"] for given in (x, x.T)))
    assert_match(results, [through_layers(x, 2), through_layers(x.T, 2)])


def test_map_blocks_refuses_outputs_without_a_row_for_each_row():
    model = parse("g (float[N,3] x) => (float[1,3] y) { y = ReduceSum(x, axes) }", axes=[0])
    blocks = flowrt.InferenceSession(model).map_blocks({"x": da.ones((4, 3), dtype="f", chunks=2)})
    with pytest.raises(errors.InvalidArgument, match=r"'y' is float32\[1,3\]"):
        blocks["y"].compute()


def peak_bytes(work):
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_flat_when_the_data_set_grows_tenfold():
    session = small()

    def job(count):
        return lambda: sum(1 for _ in session.map({"v0": normal(4096, 16)} for _ in range(count)))

    job(1)()
    # A peak includes what other tests' threads allocate, so the bound comes from the added data.
    assert peak_bytes(job(200)) - peak_bytes(job(20)) < 180 * normal(4096, 16).nbytes / 5


def test_memory_is_flat_over_calls_with_changing_shapes():
    session, x = small(num_threads=2), normal(2000, 16)

    def objects_after(lengths):
        most = 0
        for rows in lengths:
            session.run(None, {"v0": x[:rows]})
            most = max(most, sys.getallocatedblocks())
        return most

    gc.collect()
    start = sys.getallocatedblocks()
    first = objects_after(range(1, 600)) - start
    assert objects_after(range(600, 2001)) - start < 1.2 * first

import dask
import numpy as np
import pytest
from dask.callbacks import Callback

import flowrt
from flowrt import errors
from tests.support import assert_match, normal, options, parse

CHAIN = "g (float[N,M] x) => (float[N,M] y) { a = Sin(x)\n b = Cos(a)\n y = Tanh(b) }"


def chain(**fields):
    return flowrt.InferenceSession(parse(CHAIN), options(**fields))


def expected(x):
    return [np.tanh(np.cos(np.sin(x)))]


def tasks_run_by(action):
    keys = []
    with Callback(posttask=lambda key, *_: keys.append(key)):
        action()
    return keys


@pytest.mark.parametrize("scheduler", ["threads", "synchronous"])
def test_each_partition_and_transfer_is_one_dask_task(scheduler):
    session, x = chain(stages=3, scheduler=scheduler), normal(2, 3)
    keys = tasks_run_by(lambda: assert_match(session.run(None, {"x": x}), expected(x)))
    assert [key.split("-")[0] for key in keys] == [
        *("partition0", "transfer0", "partition1", "transfer1", "partition2")
    ]


def test_one_task_is_called_directly_but_delayed_goes_through_dask():
    session, feeds = chain(), {"x": normal(2, 3)}
    assert tasks_run_by(lambda: session.run(None, feeds)) == []
    keys = tasks_run_by(session.delayed(feeds)["y"].compute)
    assert sum(key.startswith("partition0") for key in keys) == 1


def test_a_square_array_and_its_transpose_are_different_feeds():
    session, x = chain(stages=2), normal(4, 4)
    results = dask.compute(session.delayed({"x": x})["y"], session.delayed({"x": x.T})["y"])
    assert_match(results, expected(x) + expected(x.T))


def test_feeds_may_be_delayed_and_are_checked_when_they_arrive():
    session, x = chain(stages=2), normal(2, 3)
    twice = session.delayed({"x": session.delayed({"x": x})["y"]})["y"]
    assert_match([twice.compute()], expected(*expected(x)))
    with pytest.raises(errors.InvalidArgument, match="must have rank 2"):
        session.delayed({"x": dask.delayed(x[0])})["y"].compute()
    with pytest.raises(errors.InvalidArgument, match="no input is named 'z'"):
        session.delayed({"z": dask.delayed(x)})


def test_delayed_gives_outputs_that_no_task_computes():
    model = parse("g (float[2] x) => (float[2] x, float[2] w) {}", w=normal(2, seed=1))
    x = normal(2)
    [results] = dask.compute(flowrt.InferenceSession(model).delayed({"x": x}))
    assert_match([results["x"], results["w"]], [x, normal(2, seed=1)])
    assert not np.shares_memory(results["x"], x)


def test_a_transfer_that_fails_is_named(monkeypatch):
    def refuse(*_, **__):
        raise errors.EPFail("out of memory")

    monkeypatch.setattr("flowrt.device.tensors.Device.send", refuse)
    with pytest.raises(errors.EPFail, match=r"Transfer.*: out of memory"):
        chain(stages=2).run(None, {"x": normal(2, 3)})

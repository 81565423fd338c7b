"""`options.kernels` chooses the kernels, and the optimization level only the rewrites."""

import pickle

import numpy as np
import pytest

import flowrt
from flowrt_kernels.simd.kernels.convolution import winograd
from tests.support import assert_match, normal, options, parse, run

AS_WRITTEN = {"optimize": False, "kernels": "vector"}
CONV = parse(
    "g (float[1,64,28,28] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }", w=normal(64, 64, 3, 3)
)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("kernels", ["vector", "numpy"])
def test_the_kernels_do_not_follow_the_level_and_survive_a_pickle(optimize, kernels):
    session = flowrt.InferenceSession(CONV, options(optimize, kernels=kernels))
    for each in (session, pickle.loads(pickle.dumps(session))):
        assert each._engine.usual.tasks[0].program.uses_thread_pool == (kernels == "vector")


def test_winograd_is_off_without_rewrites(monkeypatch):
    asked, feeds = [], {"x": normal(1, 64, 28, 28)}
    monkeypatch.setattr(winograd, "suits", lambda w: asked.append(w) or True)
    results = run(CONV, feeds, **AS_WRITTEN)
    assert not asked
    assert np.array_equal(results, run(CONV, feeds, strict_math=True))
    assert_match(results, run(CONV, feeds))
    assert asked

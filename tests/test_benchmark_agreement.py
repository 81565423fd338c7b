"""The check that the benchmarks make on a quantized model before they time it."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from tests.support import normal

AGREEMENT = runpy.run_path(Path(__file__).parents[1] / "examples/benchmarks/agreement.py")
ORIGINAL, NOISE = normal(4, 100), normal(4, 100, seed=1)


def check(ours, theirs):
    return AGREEMENT["require_as_close"]("row", [ours], [theirs], [ORIGINAL])


def test_other_errors_of_the_same_size_pass():
    ours, theirs = check(ORIGINAL - NOISE / 10, ORIGINAL + NOISE / 10).split(", ")
    assert float(ours) == float(theirs) == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("ours", [ORIGINAL + NOISE / 8, ORIGINAL * np.nan, ORIGINAL[:1]])
def test_a_worse_answer_fails(ours):
    with pytest.raises(SystemExit, match="flowrt is further"):
        check(ours, ORIGINAL + NOISE / 10)


def test_a_peer_that_is_no_better_than_a_constant_proves_nothing():
    with pytest.raises(SystemExit, match="too far from float32"):
        check(0 * ORIGINAL, ORIGINAL + NOISE)

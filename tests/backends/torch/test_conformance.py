"""The suite for back ends, and each of ONNX's cases of which the back end takes a node."""

import copy

import pytest

from flowrt.testing import BackendSuite
from tests.backends.torch.support import DEVICE, RUNS, session
from tests.backends.torch.without_a_gpu import run_on_meta
from tests.conformance.expected_failures import EXPECTED_FAILURES
from tests.conformance.suite import assert_same, load_cases

SHARDS = 8
# Without the rewrite that widens it, as on a GPU, float16 is rounded after every node.
FLOAT16_TOLERANCE = 4e-3


class TestSuite(BackendSuite):
    device = DEVICE


def is_taken(opened):
    return any(part.device != "cpu:0" for part in opened._engine.usual.plan.partitions)


def check_case(case):
    """Whether the back end had a part in it."""
    feeds, opened = copy.deepcopy(case.feeds), session(case.model)
    if not is_taken(opened):
        return False
    halves = any(getattr(value, "dtype", None) == "float16" for value in feeds.values())
    loose = (FLOAT16_TOLERANCE,) * 2
    for _ in range(RUNS):
        results = opened.run(None, feeds)
        assert_same(
            results, case.outputs, *(loose if halves and RUNS > 1 else (case.rtol, case.atol))
        )
    if halves:
        narrow = session(case.model, disabled_rewrites={"widen_float16"})
        assert_same(narrow.run(None, feeds), case.outputs, *loose)
    assert_same(list(feeds.values()), list(case.feeds.values()), rtol=0, atol=0)
    if "expanded" not in case.name:  # Those only repeat the operators of others.
        run_on_meta(case.model, feeds)
    return True


@pytest.mark.parametrize("shard", range(SHARDS))
def test_cases(pytestconfig, shard):
    cases = load_cases(pytestconfig.cache.mkdir("onnx-backend-suite"))[shard::SHARDS]
    taken, failures = 0, []
    for case in (case for case in cases if case.name not in EXPECTED_FAILURES):
        try:
            taken += check_case(case)
        except Exception as error:
            failures.append(f"{case.name}: {error!r:.300}")
    assert not failures, "\n".join(failures)
    assert taken > len(cases) / 2

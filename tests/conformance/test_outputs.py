"""Every node and simple case of ONNX's backend suite gives its stored outputs."""

import copy

import onnx
import pytest

from flowrt.errors import FlowrtError
from flowrt.passes import rule_names
from tests.conformance.expected_failures import (
    EXPECTED_FAILURES,
    PASS_WHEN_WIDENED,
    UNSUPPORTED,
    expect_failure,
)
from tests.conformance.suite import assert_same
from tests.support import assert_match, run, run_onnxruntime


@pytest.mark.parametrize(
    ("optimize", "kernels"),
    [(False, "numpy"), (False, "vector"), (True, "vector")],
    ids=["plain", "as written", "rewritten"],
)
def test_case(request, case, optimize, kernels):
    failure = FlowrtError if case.name in UNSUPPORTED else AssertionError
    widened = optimize and "widen_float16" in rule_names()
    if not (widened and case.name in PASS_WHEN_WIDENED):
        expect_failure(request, case, EXPECTED_FAILURES, failure)
    feeds = copy.deepcopy(case.feeds)
    results = run(case.model, feeds, optimize=optimize, kernels=kernels)
    assert_same(results, case.outputs, case.rtol, case.atol)
    assert_same(list(feeds.values()), list(case.feeds.values()), rtol=0, atol=0)


def test_enough_cases_are_required_to_pass(all_cases):
    names = {case.name for case in all_cases}
    assert len(names) == 2251
    assert EXPECTED_FAILURES.keys() <= names
    assert len(names - EXPECTED_FAILURES.keys()) >= 2221


def test_the_average_pool_that_fails_is_onnxruntimes(all_cases):
    (case,) = (c for c in all_cases if c.name in EXPECTED_FAILURES and "averagepool" in c.name)
    model = onnx.load_from_string(case.model)
    assert_match(run(model, case.feeds), run_onnxruntime(model, case.feeds))

"""The batch axes that operators declare hold for every case of the suite that is a single node."""

import numpy as np

from flowrt.formats import load_model
from tests.conformance.expected_failures import UNSUPPORTED
from tests.kernels.ops.declarations import check_batch_axes, run_kernel


def test_slices_along_a_batch_axis_are_independent(all_cases):
    checked = set()
    for case in all_cases:
        tensors = all(isinstance(x, np.ndarray) for x in case.feeds.values())
        if "expanded" in case.name or case.name in UNSUPPORTED or not tensors:
            continue
        nodes = list(load_model(case.model).graph)
        if len(nodes) != 1 or not set(nodes[0].reads) <= set(case.feeds):
            continue
        (node,) = nodes
        if not callable(node.operator.rows):
            continue
        inputs = [case.feeds.get(value) for value in node.inputs]
        try:
            results = run_kernel(node.operator, inputs, node.attributes, len(node.outputs))
            if check_batch_axes(node.operator, inputs, node.attributes, results):
                checked.add(node.op)
        except Exception as error:
            error.add_note(f"in the case {case.name}")
            raise
    assert len(checked) >= 140

import numpy as np
import pytest

from flowrt.errors import FlowrtError, InvalidArgument
from tests.kernels.ops.nodes import Node, assert_exactly, evaluate
from tests.support import normal


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weights", [None, np.float32([1, 2, 4])])
@pytest.mark.parametrize(("label", "ignored"), [(1, None), (1, 1), (-100, -100)])
def test_losses(reduction, weights, label, ignored):
    inputs = normal(2, 3, 2), [[0, label], [2, 0]], weights
    attributes = {"reduction": reduction, "ignore_index": ignored}
    Node("NegativeLogLikelihoodLoss", *inputs, **attributes).matches_each()
    Node("SoftmaxCrossEntropyLoss", *inputs, outputs=2, **attributes).matches_each()


def test_an_ignored_row_may_hold_anything():
    scores = np.float32([[np.nan, -np.inf], [-1, -2]])
    loss = evaluate("NegativeLogLikelihoodLoss", scores, [0, 1], ignore_index=0)
    assert_exactly(loss, np.float32(2))


@pytest.mark.parametrize("label", [-1, 3])
def test_labels_do_not_wrap(label):
    with pytest.raises(InvalidArgument, match=f"label {label} is out of range for 3 classes"):
        evaluate("NegativeLogLikelihoodLoss", normal(1, 3), [label])


def test_labels_do_not_broadcast():
    with pytest.raises(FlowrtError, match="need labels of shape"):
        evaluate("SoftmaxCrossEntropyLoss", normal(2, 3), [0])

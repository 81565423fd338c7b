import numpy as np
import pytest

import flowrt
from flowrt.errors import FlowrtError
from tests.support import assert_match, normal, parse, run

WEIGHTS = {"wide": normal(24, 8, 1, 1), "own": normal(24, 1, 3, 3), "b": normal(24)}
WEIGHTS |= {"same": normal(8, 8, 1, 1), "few": normal(8, 1, 3, 3), "two": normal(48, 1, 3, 3)}
WEIGHTS |= {"square": normal(24, 8, 3, 3), "even": normal(24, 1, 2, 2)}
WEIGHTS |= {"infinite": np.where(np.arange(9).reshape(3, 3), WEIGHTS["own"], np.inf)}
WIDE, OWN = "e = Conv(x, wide)\n", "y = Conv<group=24, pads=[1,1,1,1]>(e, own)"


def model(body, outputs="y"):
    return parse(f"g (float[N,C,H,W] x) => ({outputs}) {{ {body} }}", **WEIGHTS)


@pytest.mark.parametrize(
    ("body", "outputs", "fuses"),
    [
        (WIDE + OWN, "y", True),
        (
            "p = Conv(x, wide, b)\n e = LeakyRelu<alpha=0.3>(p)\n"
            'd = Conv<group=24, strides=[2,2], auto_pad="SAME_UPPER">(e, own, b)\n y = Tanh(d)',
            "y",
            True,
        ),
        (WIDE + OWN, "y, e", False),
        (WIDE + "y = Conv<group=24, dilations=[2,2]>(e, own)", "y", False),
        (WIDE + "y = Conv<group=24>(e, two)", "y", False),
        (WIDE + "y = Conv<group=24>(e, even)", "y", False),
        (WIDE + OWN.replace("own", "infinite"), "y", False),
        ("e = Conv(x, square)\n" + OWN, "y", False),
        ("e = Conv<strides=[2,2]>(x, wide)\n" + OWN, "y", False),
        ("e = Conv<pads=[1,1,1,1]>(x, wide, b)\n" + OWN, "y", False),
        ("e = Conv(x, same)\n y = Conv<group=8>(e, few)", "y", False),
    ],
)
def test_an_expansion_joins_the_depthwise_convolution_after_it(body, outputs, fuses):
    session, feeds = flowrt.InferenceSession(model(body, outputs)), {"x": normal(2, 8, 9, 11)}
    assert_match(session.run(None, feeds), run(model(body, outputs), feeds, optimize=False), 1e-5)
    steps = [(row.op, row.kernel) for row in session.profile(feeds, 1).node_times()]
    assert (steps == [("ExpandedConv", "vector")]) == fuses


@pytest.mark.parametrize("shape", [(1, 7, 5, 5), (1, 8, 2, 5)])
def test_an_image_that_does_not_fit_is_refused(shape):
    with pytest.raises(FlowrtError, match="ExpandedConv"):
        run(model(WIDE + "y = Conv<group=24>(e, own)"), {"x": normal(*shape)})

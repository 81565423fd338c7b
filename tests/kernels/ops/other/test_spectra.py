import numpy as np
import pytest

from flowrt.errors import FlowrtError
from flowrt_kernels.registry import require_operator
from tests.kernels.ops.nodes import Node, evaluate
from tests.support import normal


@pytest.mark.parametrize("length", [None, 4, 9])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided"), [(1, 0, 0), (2, 0, 0), (2, 1, 0), (1, 1, 0), (1, 0, 1)]
)
def test_dft(length, parts, inverse, onesided):
    x, settings = normal(2, 6, 5, parts), {"inverse": inverse, "onesided": onesided}
    Node("DFT", x, length, opset=17, **settings).matches_each(atol=1e-4)
    Node("DFT", x, length, **settings).matches_each(atol=1e-4)
    Node("DFT", x, length, -3, **settings).matches_each(atol=1e-4)


@pytest.mark.parametrize(("samples", "length"), [(8, None), (8, 8), (9, 9)])
def test_a_one_sided_transform_is_undone(samples, length):
    x = normal(2, samples, 1)
    spectrum = evaluate("DFT", x, onesided=1)
    np.testing.assert_allclose(
        evaluate("DFT", spectrum, length, onesided=1, inverse=1), x, atol=1e-6
    )


@pytest.mark.parametrize(("window", "length"), [(None, 8), (normal(7), None), (normal(8), 8)])
@pytest.mark.parametrize(("shape", "onesided"), [((2, 30, 1), 1), ((2, 30), 0), ((1, 30, 2), 0)])
def test_stft(window, length, shape, onesided):
    Node("STFT", normal(*shape), 3, window, length, onesided=onesided).matches_each(atol=1e-4)


@pytest.mark.parametrize("name", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(name, periodic):
    Node(name, 9, periodic=periodic, output_datatype=11).matches_each()


@pytest.mark.parametrize(
    ("counts", "edges"),
    [((80, 400, 16000), (0, 8000)), ((64, 1024, 22050), (125, 7500)), ((5, 33, 8000), (20, 3000))],
)
def test_mel_weights(counts, edges):
    Node("MelWeightMatrix", *counts, *np.float32(edges)).matches_each()


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("DFT", [normal(1, 4, 3)], {}, "last axis must be 1"),
        ("DFT", [normal(1, 4, 1), None, -1], {}, "must not be the last"),
        ("DFT", [normal(1, 4, 1), 0], {}, "dft_length must be at least 1"),
        ("DFT", [normal(1, 4, 2)], {"onesided": 1}, "needs real input"),
        ("STFT", [normal(1, 4, 1), 0], {}, "frame_step must be at least 1"),
        ("STFT", [normal(1, 4, 1), 1, None, 5], {}, "1 to 4 samples"),
        ("STFT", [normal(1, 4, 1), 1, normal(1), 2], {}, "window must have shape"),
        ("MelWeightMatrix", [4, 16, 8000, 0.0, 6000.0], {}, "half the sample rate"),
    ],
)
def test_refusals(name, inputs, attributes, message):
    with pytest.raises(FlowrtError, match=message):
        evaluate(name, *inputs, **attributes)


@pytest.mark.parametrize("window", [None, np.ones(4, np.float32)])
def test_a_faint_bin_of_an_stft_does_not_cancel_to_zero(window):
    signal = np.float32([[1, 1, 2**-30, 0]])
    spectrum = require_operator("STFT").kernel(signal, np.array(1), window, np.array(4))
    assert (spectrum.dtype, spectrum[0, 0, 2, 0]) == (np.float32, 2**-30)

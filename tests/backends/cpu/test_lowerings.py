"""Nodes that should run as vector kernels do, and agree with the plain operators."""

import numpy as np
import pytest

import flowrt
from flowrt.backends.cpu.runtime.numpy_steps import NumpyStep
from tests.support import assert_match, normal, parse, run

RNG = np.random.default_rng(0)
WEIGHTS = {
    "codes": RNG.integers(-128, 128, (40, 9), np.int8),
    "zeros": RNG.integers(-9, 9, 9, np.int8),
    "scales": normal(9) / 100,
    "bias": normal(9),
    "nibbles": RNG.integers(0, 256, (9, 3, 8), np.uint8),
    "block_scales": normal(27),
    "block_zeros": RNG.integers(0, 256, 18, np.uint8),
    "w": normal(2, 24, 40) / 6,
    "r4": normal(2, 24, 6),
    "r3": normal(2, 24, 8),
    "b": normal(2, 48),
    "qw": RNG.integers(-128, 128, (2, 40, 24), np.int8),
    "qr": RNG.integers(-128, 128, (2, 6, 24), np.int8),
    "qs": np.float32([0.002, 0.003]),
    "qz": np.int8([0, 3]),
    "gain": np.float32([1.5]),
    "pads": [0, 1, 50, 2, 0, 3],
    "image": [-1, 8, 5, 3],
    "axes": [1],
    "volume": [-1, 2, 3, 4, 5],
    "cube": normal(7, 2, 3, 3, 3),
    "points": [-1, 6, 10, 2],
    "three": normal(3),
    "repeats": [2, 1, 3],
    "matrix": normal(40, 9),
    "places32": np.arange(-40, 40, dtype=np.int32).reshape(1, 2, 40),
    "places": RNG.integers(-40, 40, (1, 2, 50)),
}
DYNAMIC = "q, s, z = DynamicQuantizeLinear(x)\n"
BLOCKS = "y = com.microsoft.MatMulNBits<K=40, N=9, block_size=16>(x, nibbles, block_scales"
WARP = "i = Reshape(x, image)\n p = Reshape(x, points)\n"
BOTH_WAYS = 'direction="bidirectional"'
QUANTIZED_LSTM = 'y, h = com.microsoft.DynamicQuantizeLSTM<{}>(x,qw,qr,b,"","","","",qs,qz,qs,qz)'
NATIVE = [
    QUANTIZED_LSTM.format(BOTH_WAYS),
    DYNAMIC + "y = MatMulInteger(q, codes, z, zeros)",
    DYNAMIC + "p = MatMulInteger(q, codes, z)\n c = Cast<to=1>(p)\n f = Mul(s, scales)\n"
    "m = Mul(f, c)\n a = Add(m, bias)\n y = Relu(a)",
    DYNAMIC + "y = com.microsoft.MatMulIntegerToFloat(q, codes, s, scales, z, zeros, bias)",
    "y = com.microsoft.DynamicQuantizeMatMul(x, codes, scales, zeros, bias)",
    BLOCKS + ")",
    BLOCKS + ', block_zeros, "", bias)',
    BLOCKS + ", block_scales)",
    f"y, h = LSTM<hidden_size=6, {BOTH_WAYS}>(x, w, r4, b)",
    f'"", h, y = LSTM<hidden_size=6, layout=1, {BOTH_WAYS}>(x, w, r4)',
    f"y = GRU<hidden_size=8, layout=1, linear_before_reset=1, {BOTH_WAYS}>(x, w, r3, b)",
    'e = Exp(x)\n y = Pad<mode="reflect">(e, pads)',
    "e = Exp(x)\n i = Reshape(e, image)\n y = DepthToSpace<blocksize=2>(i)",
    'e = Exp(x)\n i = Reshape(e, image)\n y = DepthToSpace<blocksize=2, mode="CRD">(i)',
    "y = ReduceSum<keepdims=0>(x, axes)",
    "e = Exp(x)\n y = ReduceMax<keepdims=0>(e, axes)",
    "e = Exp(x)\n y = ReduceMin(e)",
    "y = GlobalMaxPool(x)",
    "y = LogSoftmax<axis=1>(x)",
    "e = Exp(x)\n y = Tile(e, repeats)",
    "e = Exp(x)\n y = Gather<axis=2>(e, places32)",
    "e = Exp(x)\n y = GatherElements<axis=2>(e, places32)",
    "f = Flatten<axis=2>(x)\n y = Gemm<alpha=0.5, beta=-2.0>(f, matrix, bias)",
    "f = Flatten<axis=2>(x)\n t = Transpose(f)\n y = Gemm<transA=1, beta=0.0>(t, matrix, bias)",
    "t = Transpose<perm=[0,2,1]>(x)\n y = LayerNormalization(t, gain)",
    "t = Transpose<perm=[0,2,1]>(x)\n y = LayerNormalization(t, three)",
    "y = GroupNormalization<num_groups=1>(x, three, three)",
    "e = Exp(x)\n y = GatherElements<axis=2>(e, places)",
    "v = Reshape(x, volume)\n c = Conv<pads=[1,0,1,2,1,0]>(v, cube)\n y = Relu(c)",
    WARP + "y = GridSample(i, p)",
    WARP + 'y = GridSample<align_corners=1, padding_mode="border">(i, p)',
]
PLAIN = [
    QUANTIZED_LSTM.format(f"clip=0.5, {BOTH_WAYS}"),
    WARP + 'y = GridSample<padding_mode="reflection">(i, p)',
    f"y = LSTM<hidden_size=6, clip=0.5, {BOTH_WAYS}>(x, w, r4, b)",
    f'y = GRU<hidden_size=8, activations=["Tanh","Tanh","Tanh","Tanh"], {BOTH_WAYS}>(x, w, r3)',
]


@pytest.mark.parametrize("body", NATIVE + PLAIN)
def test_the_same_results_by_either_way(body, monkeypatch):
    model = parse(f"g (float[N,3,40] x) => (y) {{ {body} }}", 21, **WEIGHTS)
    batches = [{"x": normal(rows, 3, 40)} for rows in (1, 7)]
    expected = [run(model, feeds, optimize=False) for feeds in batches]
    in_numpy, original = [], NumpyStep.run
    monkeypatch.setattr(NumpyStep, "run", lambda *args: in_numpy.append(1) or original(*args))
    session = flowrt.InferenceSession(model)
    for feeds, wanted in zip(batches, expected, strict=True):
        assert_match(session.run(None, feeds), wanted, 1e-5)
    assert bool(in_numpy) == (body in PLAIN)

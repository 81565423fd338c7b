import numpy as np
import pytest

import flowrt
from flowrt.errors import FlowrtError
from flowrt_kernels.ops.microsoft import experts
from tests.kernels.ops.nodes import Node, codes
from tests.support import assert_match, normal

EXPERTS, HIDDEN, INNER = 4, 32, 64
X, ROUTER = normal(6, HIDDEN), normal(6, EXPERTS)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}
ACTIVATIONS = [{"activation_type": name} for name in ("relu", "gelu", "silu", "identity")]
ACTIVATIONS += [SWIGLU, CLAMPED]


def shapes(options):
    first = 2 * INNER if options.get("swiglu_fusion") else INNER
    return (EXPERTS, first, HIDDEN), (EXPERTS, HIDDEN, INNER)


def layers(options):
    """The weights and biases of fc1 and fc2."""
    return [x for shape in shapes(options) for x in (normal(*shape) / 5, normal(*shape[:2]))]


def moe(weights, x=X, router=ROUTER, **options):
    return Node("com.microsoft.MoE", x, router, *weights, **{"k": 2, **options})


def qmoe(bits=(4, 4), block_size=None, zeros=False, shares=None, x=X, **options):
    weights, zero_points = [], []
    for (count, outputs, inputs), width in zip(shapes(options), bits, strict=True):
        blocks = [inputs // block_size] if block_size else []
        scales = np.abs(normal(count, outputs, *blocks)) / 2 ** (width + 1)
        weights += [codes(np.uint8, count, outputs, inputs * width // 8), scales.astype(x.dtype)]
        weights.append(normal(count, outputs).astype(x.dtype))
        *rows, last = scales.shape
        zero_points.append(codes(np.uint8, *rows, -(-last * width // 8)) if zeros else None)
    inputs = x, ROUTER.astype(x.dtype), *weights, None, None, None, *zero_points, None, shares
    options = {"k": 2, "expert_weight_bits": bits[0], "block_size": block_size, **options}
    if bits[1] != bits[0]:
        options["fc2_expert_weight_bits"] = bits[1]
    return Node("com.microsoft.QMoE", *inputs, constant=range(2, 14), **options)


@pytest.mark.parametrize("options", ACTIVATIONS)
@pytest.mark.parametrize(("k", "normalize"), [(1, 0), (2, 0), (3, 1)])
def test_moe(options, k, normalize):
    moe(layers(options), k=k, normalize_routing_weights=normalize, **options).matches()


def test_a_batch_of_sequences_without_biases():
    fc1, _, fc2, _ = layers({})
    moe([fc1, None, fc2], X.reshape(2, 3, HIDDEN)).matches()


def test_tied_experts():
    moe(layers({}), router=ROUTER.round()).matches()


def test_the_shapes_of_older_exporters():
    fc1, b1, fc2, b2 = layers({})
    moe([fc1.reshape(fc2.shape), b1, fc2.reshape(fc1.shape), b2]).matches()


def test_the_other_layouts_of_swiglu_equal_the_interleaved_one():
    fc1, b1, fc2, b2 = layers(CLAMPED)
    expected = moe([fc1, b1, fc2, b2], **CLAMPED).reference()
    gate, value = (fc1[:, ::2], b1[:, ::2]), (fc1[:, 1::2], b1[:, 1::2])
    halves = [np.concatenate(pair, axis=1) for pair in zip(gate, value, strict=True)]
    assert_match(moe([*halves, fc2, b2], **CLAMPED | {"swiglu_fusion": 2}).run(), expected)
    assert_match(moe([*gate, fc2, b2, *value], **CLAMPED | {"swiglu_fusion": 0}).run(), expected)
    mixtral = moe([*gate, fc2, b2, *value], activation_type="silu")
    assert_match(mixtral.run(), moe([fc1, b1, fc2, b2], **SWIGLU).reference())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"activation_type": "relu2"}, 4),
        ({"activation_type": "geglu", "swiglu_fusion": 1}, 1.9545977 * 3),
        (SWIGLU | {"swiglu_limit": 1.5, "swiglu_limit_after_activation": 1}, 1.5 * 1.5),
    ],
)
def test_activations_that_onnxruntime_has_only_on_gpus(options, expected):
    one, fc1 = np.ones((1, 1), np.float32), np.float32([[[2], [3]]])
    weights = fc1 if "swiglu_fusion" in options else fc1[:, :1], None, one[None]
    assert moe(weights, one, one, k=1, **options).run()[0].item() == pytest.approx(expected)


def test_a_nan_from_the_router_spoils_only_its_token():
    router = ROUTER.copy()
    router[1, 0] = np.nan
    (y,) = moe(layers({}), router=router).run()
    assert np.isnan(y).any(axis=1).tolist() == [False, True, False, False, False, False]


def test_no_tokens():
    assert moe(layers({}), X[:0], ROUTER[:0]).run()[0].shape == (0, HIDDEN)


@pytest.mark.parametrize("bits", [(2, 2), (4, 4), (8, 8)])
@pytest.mark.parametrize("block_size", [None, 16, 32])
@pytest.mark.parametrize("zeros", [False, True])
def test_quantized_weights(bits, block_size, zeros):
    # With blocks of 2 or 8 bits, ONNX Runtime may round the activations to 8 bits.
    tolerance = 2e-2 if block_size and 4 not in bits else 1e-5
    qmoe(bits, block_size, zeros, **SWIGLU).matches(tolerance)


@pytest.mark.parametrize("bits", [(2, 8), (8, 4)])
def test_quantized_experts_equal_their_decoded_ones(bits):
    node, decoded = qmoe(bits, 16, **SWIGLU), []
    for at, width in zip((2, 5), bits, strict=True):
        packed, scales, bias = node.inputs[at : at + 3]
        fields = (packed[..., None] >> np.arange(0, 8, width)) % 2**width - 2 ** (width - 1)
        weights = fields.reshape(*scales.shape, 16).astype(np.float32) * scales[..., None]
        decoded += [weights.reshape(*bias.shape, -1), bias]
    assert_match(node.run(), moe(decoded, normalize_routing_weights=1, **SWIGLU).reference(), 1e-5)


@pytest.mark.parametrize("options", ACTIVATIONS)
def test_quantized_activations(options):
    qmoe(**options).matches()


@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("shares", [None, normal(6, EXPERTS, seed=1) + 1])
def test_quantized_routing(normalize, shares):
    qmoe(shares=shares, normalize_routing_weights=normalize, **SWIGLU).matches()


def test_quantized_half_precision():
    qmoe(x=X.astype(np.float16), **SWIGLU).matches(3e-3)


def test_only_chosen_experts_are_decoded_and_only_once(monkeypatch):
    decoded, decode = [], experts.decode_rows
    monkeypatch.setattr(experts, "decode_rows", lambda *args: decoded.append(1) or decode(*args))
    session = flowrt.InferenceSession(qmoe(**SWIGLU).model.SerializeToString())
    for _ in range(2):
        session.run(None, {"x0": X[:1], "x1": ROUTER[:1]})
    assert len(decoded) == 2 * 2  # two layers of two experts


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"k": 5}, "k must be from 1"),
        ({"activation_type": "tanh"}, "activation_type must"),
        ({"activation_type": "swiglu"}, "needs either fc3 or"),
        (SWIGLU, "fc1_experts_bias must have shape"),
        ({"expert_weight_bits": 3}, "bits must be 2, 4 or 8"),
        ({"block_size": 48}, "block_size must divide"),
        ({"use_sparse_mixer": 1}, "does not implement .* use_sparse_mixer"),
        ({"quant_type": "fp4"}, "does not implement .* quant_type"),
        ({"weights_prepacked": 1}, "does not implement .* weights_prepacked"),
    ],
)
def test_refusals(changed, message):
    node = qmoe()
    node.attributes |= changed
    with pytest.raises(FlowrtError, match=message):
        node.run()

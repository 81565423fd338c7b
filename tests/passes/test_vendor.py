import pytest

from tests.passes.support import lines, simplified
from tests.support import normal

WEIGHTS = {"g": normal(4), "b": normal(4, seed=1), "w": normal(4, 4, 1), "u": normal(4, 16)}
SKIP = "com.microsoft.SkipLayerNormalization"
GEMM = "f = Flatten(x); y = com.microsoft.FusedGemm"
CONV = "com.microsoft.FusedConv"


@pytest.mark.parametrize(
    ("node", "left"),
    [
        ("y = com.microsoft.Gelu(x)", "Gelu"),
        ("y = com.microsoft.BiasGelu(x, b)", "Add Gelu"),
        ("y = com.microsoft.FastGelu(x, b)", "Add Gelu"),
        ("y = com.microsoft.QuickGelu(x)", "Swish"),
        ("d = Cast<to=11>(x); y = com.microsoft.Gelu(d)", "Cast com.microsoft.Gelu"),
        ("y = SimplifiedLayerNormalization<epsilon=0.5>(x, g)", "RMSNormalization"),
        ("y, z = SimplifiedLayerNormalization(x, g)", "SimplifiedLayerNormalization"),
        (f"y = {SKIP}<epsilon=0.5>(x, s, g, b, g)", "Add Add LayerNormalization"),
        (f"y, m, i, z = {SKIP}(x, s, g)", "Add LayerNormalization"),
        (f"y, z = {SKIP}(x, s, g)", SKIP),
        (
            "y = com.microsoft.SkipSimplifiedLayerNormalization(x, s, g, b)",
            "Add Add RMSNormalization",
        ),
        ("y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, s)", "Transpose MatMul Mul"),
        ("y = com.microsoft.FusedMatMul<transA=1>(x, s)", "Transpose MatMul"),
        ("y = com.microsoft.FusedMatMul<transA=1>(g, s)", "com.microsoft.FusedMatMul"),
        (f'{GEMM}<transB=1, activation="Relu">(f, u, b)', "Flatten Gemm Relu"),
        (
            f'{GEMM}<transB=1, activation="LeakyRelu", activation_alpha=0.3>(f, u)',
            "Flatten Gemm LeakyRelu",
        ),
        (f'{GEMM}<transB=1, activation="Softsign">(f, u)', "Flatten Gemm Softsign"),
        (f'y = {CONV}<activation="Relu">(x, w, b, s)', "Conv Add Relu"),
        (f'y = {CONV}<activation="Clip", activation_params=[0.0, 1.0]>(x, w)', "Conv Clip"),
        (f'y = {CONV}<activation="LeakyRelu", activation_params=[0.3]>(x, w)', "Conv LeakyRelu"),
        (f'y = {CONV}<activation="Softsign">(x, w)', "Conv Softsign"),
    ],
)
def test_what_is_left(node, left):
    outputs = "float y, float z" if "z =" in node else "float y"
    text = f"g (float[N,4,4] x, float[N,4,4] s) => ({outputs}) {lines(node)}"
    assert simplified(text, **WEIGHTS).ops == left.split()

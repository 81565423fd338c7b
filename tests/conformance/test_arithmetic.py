"""A trace and a plan count the same arithmetic, and a product's count is the known one."""

import re

import numpy as np
import onnx
import pytest
from onnx.helper import make_tensor_type_proto

import flowrt
from flowrt_kernels.registry import Shapes, all_operators, require_operator
from tests.conformance.expected_failures import EXPECTED_FAILURES
from tests.kernels.ops.nodes import Node
from tests.support import normal, options, parse

MS, ML = "com.microsoft.", "ai.onnx.ml."
BUILT_IN = [op for each in all_operators().values() for op in each.values() if not op.custom]
PRODUCTS = {op.qualified_name for op in BUILT_IN if op.kind == "product"}


def codes(*shape):
    return np.ones(shape, np.uint8)


STEP, ZERO = np.float32(0.5), np.uint8(0)
A, B, QA, QB = normal(3, 5), normal(5, 7), codes(3, 5), codes(5, 7)
IMAGE, FILTERS = normal(2, 4, 6, 6), normal(8, 4, 3, 3)
Q_IMAGE, Q_FILTERS = codes(2, 4, 6, 6), codes(8, 4, 3, 3)
CONV = (2 * 8 * 4 * 4) * (4 * 3 * 3)
# Two rows of three queries meet five keys, after seven cached ones, in four heads of width eight.
Q, K, PAST = normal(2, 3, 32), normal(2, 5, 32), normal(2, 4, 7, 8)
Q4, K4 = normal(2, 4, 3, 8), normal(2, 4, 5, 8)
PER_KEY = 2 * 3 * (32 + 32)
PROJECTION = 2 * 3 * 32 * 96
HEADS = {"q_num_heads": 4, "kv_num_heads": 4}
SQUARE = (Q, normal(32, 96), normal(96))
CACHE = np.stack([PAST, PAST])
GROUPED = (PAST[:, :2], PAST[:, :2], np.int32([9, 9]), np.int32(10))
STEPS = normal(6, 2, 5)


def case(multiply_adds, name, *inputs, **settings):
    return pytest.param(Node(name, *inputs, **settings), multiply_adds, id=name)


def recurrent(name, gates):
    weights = normal(1, gates * 3, 5), normal(1, gates * 3, 3)
    return case(6 * 2 * gates * 3 * (5 + 3), name, STEPS, *weights, hidden_size=3)


ONE_NODE = [
    case(105, "MatMul", A, B),
    case(35, "MatMul", A[0], B),
    case(105, "Gemm", A.T, B, transA=1),
    case(105, "Gemm", A, B, normal(7), opset=29),
    case(210, "GroupedMatMul", A, normal(4, 5, 7), np.zeros((3, 2), np.int64)),
    case(105, "Einsum", A, B, equation="ij,jk"),
    case(105 + 42, "Einsum", A, B, normal(7, 2), equation="ij,jk,kl->il"),
    case(105, "MatMulInteger", QA, QB, constant=[1]),
    case(105, "QLinearMatMul", QA, STEP, ZERO, QB, STEP, ZERO, STEP, ZERO),
    case(105, MS + "CDist", A, B.T),
    case(105, MS + "FusedGemm", A, B, activation="Relu"),
    case(105, MS + "TransposeMatMul", A.T, B, transA=1),
    case(
        210,
        MS + "FusedMatMul",
        normal(5, 2, 3),
        normal(5, 2, 7),
        transA=1,
        transBatchA=1,
        transBatchB=1,
    ),
    case(105, MS + "QGemm", QA, STEP, ZERO, QB, STEP, ZERO),
    case(105, MS + "MatMulIntegerToFloat", QA, QB, STEP, STEP, constant=[1, 3]),
    case(105, MS + "DynamicQuantizeMatMul", A, QB, STEP, constant=[1, 2]),
    case(
        2 * 3 * 32 * 7,
        MS + "MatMulNBits",
        Q,
        codes(7, 1, 16),
        normal(7),
        K=32,
        N=7,
        block_size=32,
        constant=[1, 2],
    ),
    case(105, MS + "MatMulBnb4", A, codes(18), normal(3), K=5, N=7, block_size=16, quant_type=1),
    case(3 * 2 * 70, MS + "MoE", A, normal(3, 4), normal(4, 7, 5), None, normal(4, 5, 7), k=2),
    case(
        6 * 2 * (16 * 32 + 32 * 8),
        MS + "QMoE",
        Q,
        normal(6, 4),
        *(codes(4, 16, 16), normal(4, 16), None),
        *(codes(4, 32, 4), normal(4, 32)),
        k=2,
        activation_type="swiglu",
        swiglu_fusion=1,
    ),
    case(CONV, "Conv", IMAGE, FILTERS, constant=[1]),
    case(CONV // 2, "Conv", IMAGE, FILTERS[:, :2], group=2),
    case(CONV, MS + "FusedConv", IMAGE, FILTERS, activation="Relu", constant=[1]),
    case(CONV, "ConvInteger", Q_IMAGE, Q_FILTERS),
    case(CONV, "QLinearConv", Q_IMAGE, STEP, ZERO, Q_FILTERS, STEP, ZERO, STEP, ZERO),
    case(CONV, MS + "QLinearConv", Q_IMAGE, STEP, ZERO, Q_FILTERS, STEP, ZERO, STEP, ZERO),
    case(CONV, "DeformConv", IMAGE, FILTERS, normal(2, 18, 4, 4)),
    case(CONV, "ConvTranspose", normal(2, 8, 4, 4), FILTERS, constant=[1]),
    case(2 * 3 * 32 * 4, "CausalConvWithState", Q, normal(3, 1, 4), outputs=2),
    case(2 * 3 * 32 * 4, MS + "CausalConvWithState", Q, normal(3, 1, 4), outputs=2),
    case(
        2 * 3 * 4 * 8 * 8 * 2,
        MS + "LinearAttention",
        *(Q, Q, Q),
        update_rule="linear",
        outputs=2,
        **HEADS,
    ),
    recurrent("RNN", 1),
    recurrent("GRU", 3),
    recurrent("LSTM", 4),
    case(
        6 * 2 * 12 * (5 + 3),
        MS + "DynamicQuantizeLSTM",
        STEPS,
        codes(1, 5, 12),
        codes(1, 3, 12),
        *[None] * 5,
        *[STEP[None], ZERO[None]] * 2,
        hidden_size=3,
    ),
    case(5 * PER_KEY, "Attention", Q4, K4, K4),
    case(5 * PER_KEY, "Attention", Q4, K4[:, :2], K4[:, :2]),
    case(12 * PER_KEY, "Attention", Q, K, K, None, PAST, PAST, outputs=3, **HEADS),
    case(5 * PER_KEY, "ai.onnx.preview.FlexAttention", Q4, K4, K4),
    case(
        2 * 3 * 4 * 8 * 8 * 2, "LinearAttention", Q, Q, Q, update_rule="linear", outputs=2, **HEADS
    ),
    case(PROJECTION + 3 * PER_KEY, MS + "Attention", *SQUARE, num_heads=4),
    case(
        PROJECTION + 2 * 3 * 3 * (40 + 16),
        MS + "Attention",
        *SQUARE,
        num_heads=4,
        qkv_hidden_sizes=[40, 40, 16],
    ),
    case(PROJECTION + 10 * PER_KEY, MS + "Attention", *SQUARE, None, CACHE, num_heads=4, outputs=2),
    case(
        PROJECTION + 10 * PER_KEY,
        MS + "QAttention",
        codes(2, 3, 32),
        codes(32, 96),
        normal(96),
        STEP,
        STEP,
        None,
        None,
        None,
        CACHE,
        num_heads=4,
        outputs=2,
    ),
    case(5 * PER_KEY, MS + "MultiHeadAttention", Q, K, K, num_heads=4),
    case(5 * PER_KEY, MS + "MultiHeadAttention", Q, K4, K4, num_heads=4),
    case(5 * PER_KEY, MS + "MultiHeadAttention", Q, normal(2, 5, 4, 2, 8), num_heads=4),
    case(3 * PER_KEY, MS + "MultiHeadAttention", normal(2, 3, 4, 3, 8), num_heads=4),
    case(
        12 * PER_KEY,
        MS + "MultiHeadAttention",
        Q,
        K,
        K,
        None,
        None,
        None,
        PAST,
        PAST,
        num_heads=4,
        outputs=3,
    ),
    case(
        10 * PER_KEY,
        MS + "GroupQueryAttention",
        Q,
        Q[..., :16],
        Q[..., :16],
        *GROUPED,
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
    ),
    case(
        10 * PER_KEY,
        MS + "GroupQueryAttention",
        normal(2, 3, 64),
        None,
        None,
        *GROUPED,
        num_heads=4,
        kv_num_heads=2,
        outputs=3,
    ),
    case(30, ML + "LinearRegressor", A, coefficients=[0.5] * 10, targets=2),
    case(
        30,
        ML + "LinearClassifier",
        A,
        coefficients=[0.5] * 10,
        intercepts=[0.0, 0.0],
        classlabels_ints=[0, 1],
        outputs=2,
    ),
    case(
        3 * (10 + 2),
        ML + "SVMRegressor",
        A,
        coefficients=[0.5] * 2,
        rho=[0.0],
        n_supports=2,
        support_vectors=[0.5] * 10,
    ),
    case(
        3 * (10 + 2),
        ML + "SVMClassifier",
        A,
        coefficients=[0.5] * 2,
        rho=[0.0],
        support_vectors=[0.5] * 10,
        vectors_per_class=[1, 1],
        classlabels_ints=[0, 1],
        outputs=2,
    ),
]

# Operators that only rewrites make: nodes that become each one, an input, and the multiply-adds.
WEIGHTS = {"b": B, "qb": QB, "filters": FILTERS, "zero": np.float32(0)}
WEIGHTS |= {"blocks": codes(7, 1, 8), "scales": normal(7)}
WEIGHTS |= {"qf": Q_FILTERS, "step": STEP, "code": ZERO, "large": normal(128, 128)}
WEIGHTS |= {"widen": normal(6, 2, 1, 1), "own": normal(6, 1, 3, 3)}
SOFTMAX = "t = Transpose<perm=[0,1,3,2]>(x)\n s = MatMul(x, t)\n p = Softmax(s)\n"
FUSED = {
    "Linear": ("p = MatMul(x, b)\n y = Relu(p)", A, 105),
    "FusedConv": ("p = Conv(x, filters)\n y = Relu(p)", IMAGE, CONV),
    "ExpandedConv": (
        "p = Conv(x, widen)\n y = Conv<group=6>(p, own)",
        normal(1, 2, 5, 4),
        6 * (2 * 5 * 4 + 9 * 3 * 2),
    ),
    "QuantizedLinear": (
        "q, s, z = DynamicQuantizeLinear(x)\n p = MatMulInteger(q, qb, z)\n"
        "f = Cast<to=1>(p)\n y = Mul(f, s)",
        A,
        105,
    ),
    "QuantizedConv": (
        "q, s, z = DynamicQuantizeLinear(x)\n p = ConvInteger(q, qf, z)\n"
        "f = Cast<to=1>(p)\n y = Mul(f, s)",
        IMAGE,
        CONV,
    ),
    "FusedQLinearConv": (
        "q = QuantizeLinear(x, step)\n p = QLinearConv(q, step, code, qf, step, code, step, code)\n"
        "c = Clip(p, code)\n y = Cast<to=1>(c)",
        IMAGE,
        CONV,
    ),
    "Int8Linear": ("y = MatMul(x, large)", normal(3, 128), 3 * 128 * 128),
    "BlockLinear": (f"y = {MS}MatMulNBits<K=5, N=7, block_size=16>(x, blocks, scales)", A, 105),
    "Attention": (SOFTMAX + "y = MatMul(p, x)", Q4, 3 * PER_KEY),
    "CachedAttention": (
        f"y = {MS}MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x)",
        normal(1, 3, 8),
        2 * 3 * 3 * 8,
    ),
    "GuardedAttention": (
        SOFTMAX + "n = IsNaN(p)\n g = Where(n, zero, p)\n y = MatMul(g, x)",
        Q4,
        3 * PER_KEY,
    ),
}


# A plan can only guess how large their results are.
SIZED_BY_DATA = {
    "ImageDecoder",
    "NonMaxSuppression",
    "StringNormalizer",
    "StringSplit",
    "Unique",
}
# A plan counts one pass through every subgraph, and a trace the passes that were made.
CONTROL_FLOW = {"If", "Loop", "Scan"}


def counts(model, feeds, **fields):
    """The operator's name and the arithmetic of each node, in the plan and in a trace."""
    with flowrt.InferenceSession(model, options(**fields)) as session:
        nodes = session.plan(feeds).graph.nodes.values()
        planned = [(node["op"].rpartition(".")[2], node["flops"]) for node in nodes]
        return planned, [(row.op, row.flops) for row in session.profile(feeds, 1).node_times()]


def in_products(rows):
    names = {name.rpartition(".")[2] for name in PRODUCTS}
    return sum(flops for name, flops in rows if name in names)


def model_of(body, x):
    declared = f"float[{','.join(map(str, x.shape))}] x"
    return parse(f"g ({declared}) => (float[] y) {{ {body} }}", 20, **WEIGHTS)


def test_every_product_has_a_rule_and_a_case():
    suggestive = re.compile("MatMul|Gemm|Conv|Attention|Einsum|RNN|GRU|LSTM")
    assert {op.qualified_name for op in BUILT_IN if suggestive.search(op.name)} <= PRODUCTS
    for op in BUILT_IN:
        assert op.qualified_name not in PRODUCTS or (op.kind == "product" and op.flops), op.name
    tried = {each.values[0].operator.qualified_name for each in ONE_NODE}
    assert tried | {f"flowrt.{name}" for name in [*FUSED, "PagedAttention"]} == PRODUCTS


def test_paged_attention_counts_every_page_of_a_table():
    """No rewrite of a plain session makes it."""
    inputs = [(2, 4, 3, 8), (2, 2, 3, 8), (2, 2, 3, 5), (9, 2 * 13 * 64), (2, 7), (2,)]
    flops = require_operator("PagedAttention", "flowrt").flops(Shapes(inputs, (2, 4, 3, 5), {}))
    assert flops == 2 * (2 * 4 * 3) * (7 * 64) * (8 + 5)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(("node", "multiply_adds"), ONE_NODE)
def test_a_product_counts_its_multiply_adds(node, multiply_adds, optimize):
    for declared in node.model.graph.input:
        x = node.feeds[declared.name]
        declared.type.CopyFrom(make_tensor_type_proto(declared.type.tensor_type.elem_type, x.shape))
    planned, traced = counts(node.model, node.feeds, optimize=optimize)
    assert in_products(planned) == in_products(traced) == 2 * multiply_adds


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_product_counts_what_its_parts_did(name):
    body, x, multiply_adds = FUSED[name]
    precision = "int8" if name == "Int8Linear" else "float32"
    planned, traced = counts(model_of(body, x), {"x": x}, precision=precision)
    assert (name, 2 * multiply_adds) in traced
    assert in_products(planned) == in_products(traced) == 2 * multiply_adds


def test_a_fused_chain_counts_each_of_its_nodes():
    planned, traced = counts(model_of("a = Exp(x)\n c = Mul(a, x)\n y = Tanh(c)", A), {"x": A})
    assert traced == [("Elementwise", 3 * A.size)]
    assert sum(flops for _, flops in planned) == 3 * A.size


def test_a_trace_counts_the_products_in_a_subgraph():
    step = "step (float[3,5] r) => (float[3,7] p) { p = MatMul(r, b) }"
    body = f"y = Scan<num_scan_inputs=1, body={step}>(x)"
    planned, traced = counts(model_of(body, A[None]), {"x": A[None]})
    assert planned == [("Scan", 2 * 105)]
    assert traced == [("Scan", 0), ("Linear", 2 * 105)]


def with_constant_inputs(each):
    """Then the plan knows the sizes that depend on an input's values, such as a Reshape's."""
    model = onnx.load_from_string(each.model)
    del model.graph.input[:]
    arrays = each.feeds.items()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays)
    return model


def test_the_trace_agrees_with_the_plan_for_every_operator_of_the_suite(all_cases):
    checked = set()
    for each in all_cases:
        if "expanded" in each.name or each.name in EXPECTED_FAILURES:
            continue
        nodes = onnx.load_from_string(each.model).graph.node
        tensors = all(isinstance(x, np.ndarray) for x in (*each.feeds.values(), *each.outputs))
        if len(nodes) != 1 or not tensors or nodes[0].op_type in checked:
            continue
        planned, traced = counts(with_constant_inputs(each), {}, optimize=False)
        assert planned == traced or nodes[0].op_type in SIZED_BY_DATA | CONTROL_FLOW, each.name
        checked.add(nodes[0].op_type)
    assert len(checked) >= 190

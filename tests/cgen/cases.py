"""Small models at the edges of each emitter. flowrt's own run gives their right outputs."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

from tests.support import normal, parse


@dataclass
class Case:
    model: object
    feeds: dict
    settings: dict = field(default_factory=dict)
    tolerance: float = 1e-5


CASES = {}

_TYPE_NAMES = {"float32": "float", "float64": "double"}


def _declare(name, array):
    sizes = f"[{','.join(map(str, array.shape))}]" if array.ndim else ""
    return f"{_TYPE_NAMES.get(array.dtype.name, array.dtype.name)}{sizes} {name}"


def model_of(outputs, body, feeds, weights=None, opset=22):
    inputs = ", ".join(_declare(name, array) for name, array in feeds.items())
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **(weights or {}))


def case(name, outputs, body, feeds, weights=None, opset=22, tolerance=1e-5, **settings):
    feeds = {key: np.asarray(value) for key, value in feeds.items()}
    CASES[name] = Case(model_of(outputs, body, feeds, weights, opset), feeds, settings, tolerance)


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def half(*shape):
    return normal(*shape).astype(np.float16)


ODD_FLOATS = np.array([0, -0.0, 1.5, -2.5, 1e-40, 3e38, np.inf, -np.inf, np.nan], np.float32)
LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max

case(
    "conv with ragged tiles, a residual and an activation",
    "y",
    """a = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w, b)
       s = Add(a, r)  y = LeakyRelu<alpha=0.3>(s)""",
    {"x": normal(2, 3, 9, 10), "r": normal(2, 21, 5, 7)},
    {"w": normal(21, 3, 3, 3), "b": normal(21)},
)
EPILOGUES = [
    *(
        f"{op}(_)"
        for op in ("Relu", "Sigmoid", "Tanh", "HardSwish", "Softplus", "Softsign", "Gelu")
    ),
    *(f"{op}<alpha=0.7>(_)" for op in ("Elu", "Selu", "HardSigmoid", "Swish", "ThresholdedRelu")),
    'Gelu<approximate="tanh">(_)',
]
case(
    "each activation after a product and its bias",
    ", ".join(f"y{i}" for i in range(len(EPILOGUES))),
    " ".join(
        f"p{i} = Gemm(x, w{i}, b)  y{i} = {activation.replace('_', f'p{i}')}"
        for i, activation in enumerate(EPILOGUES)
    ),
    {"x": normal(3, 5)},
    {"b": normal(4)} | {f"w{i}": normal(5, 4, seed=i) for i in range(len(EPILOGUES))},
    opset=24,
)
case(
    "depthwise, grouped and pointwise convs in a row",
    "y",
    """a = Conv<group=18, auto_pad="SAME_LOWER">(x, d)  c = Conv<group=3>(a, g)
       e = Conv(c, p)  f = Clip(e, low, high)  y = Flatten(f)""",
    {"x": normal(1, 18, 6, 5)},
    {
        "d": normal(36, 1, 2, 3),
        "g": normal(15, 12, 2, 2),
        "p": normal(7, 15, 1, 1),
        "low": np.float32(0),
        "high": np.float32(60),
    },
)
case(
    "conv in 3-d with fed weights, summed in float64",
    "y",
    "y = Conv<pads=[1,1,0,0,1,1]>(x, w)",
    {"x": normal(1, 2, 3, 4, 5), "w": normal(5, 2, 2, 2, 2)},
    accumulate="float64",
)
case(
    "transposed conv",
    "y",
    "y = ConvTranspose<group=2, strides=[2,3], pads=[1,0,0,2], output_padding=[1,1]>(x, w, b)",
    {"x": normal(2, 4, 3, 4)},
    {"w": normal(4, 3, 3, 2), "b": normal(6)},
)
case(
    "pools after a conv",
    "m, i, a, g",
    """c = Conv(x, w)
       m, i = MaxPool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(c)
       a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)  g = GlobalAveragePool(c)""",
    {"x": normal(1, 2, 6, 7).round()},
    {"w": normal(5, 2, 1, 1).round()},
)
case(
    "products of vectors, of batches and of nothing",
    "p, q, r, s, t",
    """p = MatMul(v, w)  q = MatMul(a, v)  r = MatMul(a, b)  s = MatMul(e, f)
       t = Einsum<equation="bij,kj->kbi">(a, u)""",
    {
        "v": normal(5),
        "a": normal(2, 7, 5),
        "b": normal(3, 1, 5, 19),
        "e": normal(3, 0),
        "f": normal(0, 4),
        "u": normal(6, 5),
    },
    {"w": normal(5, 37)},
)
case(
    "constant matrices that are uniform or shared",
    "p, q, r",
    "p = MatMul(x, ones)  q = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, c)  r = Gather(w, i)",
    {"x": normal(5, 6), "i": ints(-1, 0, 8)},
    {"ones": np.ones((6, 20), np.float32), "w": normal(9, 6), "c": normal(5, 1)},
)
case(
    "float16 sums do not stall at 2048",
    "y, z, n",
    "y = ReduceSum(x)  z = MatMul(x, w)  n = LayerNormalization(h, s)",
    {"x": np.ones((1, 5000), np.float16), "h": half(3, 40)},
    {"w": np.abs(half(5000, 3)), "s": half(40)},
    tolerance=1e-3,
)
case(
    "a long float32 sum",
    "y",
    "y = ReduceMean(x)",
    {"x": np.full(1_000_000, 0.1, np.float32)},
    tolerance=1e-4,  # a plain running sum is off by 1e-2
)
case(
    "NaN and infinity",
    "a, b, c, d, e, f, i",
    """a = Relu(x)  b = Max(x, one)  c = Sign(x)  d = ReduceMin(x)  e = ArgMax(x)
       f, i = TopK(x, k)""",
    {"x": ODD_FLOATS},
    {"one": np.float32(1), "k": ints(9)},
)
case(
    "constants that are hard to spell",
    "a, b, c, d",
    "a = Where(m, x, odd)  b = Where(m, i, far)  c = Where(m, u, top)  d = Max(i, low)",
    {"m": False, "x": np.float32(0), "i": np.int64(LOWEST), "u": np.uint64(0)},
    {
        "odd": ODD_FLOATS,
        "far": ints(LOWEST, HIGHEST),
        "low": np.int64(LOWEST),
        "top": ints(2**64 - 1, 0, dtype=np.uint64),
    },
    tolerance=0,
)
case(
    "integers wrap and never trap",
    "s, p, q, m, n, e, t, w",
    """s = Add(a, b)  p = Mul(a, b)  q = Div(a, b)  m = Mod(a, b)  n = Abs(a)  e = Pow(a, b)
       t = ReduceSumSquare(a)  w = Mul(u, u)""",
    {
        "a": ints(LOWEST, HIGHEST, -7, 7),
        "b": ints(-1, 2, 2, -2),
        "u": ints(65535, 40000, dtype=np.uint16),
    },
)
case(
    "every float16 and bfloat16 converts exactly",
    "a, b, c, d",
    """a = Cast<to=1>(h)  n = Mul(a, k)  b = Cast<to=10>(n)  c = Cast<to=16>(n)
       d = Cast<to=1>(g)""",
    {
        "h": np.arange(65536, dtype=np.uint16).view(np.float16),
        "g": np.arange(65536, dtype=np.uint16).view(ml_dtypes.bfloat16),
    },
    {"k": np.float32(1.5)},
    tolerance=0,
)
case(
    "float8 rounds and saturates",
    "a, b, c, d",
    """p = Cast<to=17>(h)  q = Cast<to=18, saturate=0>(h)  r = Cast<to=19, saturate=0>(h)
       s = Cast<to=20>(h)
       a = Cast<to=1>(p)  b = Cast<to=1>(q)  c = Cast<to=1>(r)  d = Cast<to=1>(s)""",
    {"h": np.arange(0, 65536, 8, dtype=np.uint16).view(np.float16)},
    tolerance=0,
)
case(
    "sub-byte integers round, and keep their low bits",
    "a, b, c, d",
    """p = Cast<to=21>(x)  q = Cast<to=22>(x)  r = Cast<to=25>(x)  s = Cast<to=26>(x)
       a = Cast<to=6>(p)  b = Cast<to=6>(q)  c = Cast<to=6>(r)  d = Cast<to=6>(s)""",
    {"x": np.arange(-20, 20, 0.5, dtype=np.float32)},
    opset=25,
)
case(
    "views of views",
    "a, b, c, d, e",
    """t = Transpose<perm=[2,0,1]>(x)  s = Slice(t, from, to, axes, steps)
       a, b = Split<axis=1, num_outputs=2>(s)  c = Reshape(s, flat)  d = Tile(a, times)
       e = Pad<mode="reflect">(s, pads)""",
    {"x": normal(3, 4, 5)},
    {
        "from": ints(-1, 1),
        "to": ints(-9, 4),
        "axes": ints(0, 2),
        "steps": ints(-2, 1),
        "flat": ints(-1),
        "times": ints(2, 1, 3),
        "pads": ints(1, -1, 2, 2, 0, 1),
    },
)
case(
    "outputs that are inputs, constants, twins or empty",
    "x, w, a, b, e",
    "a = Neg(x)  b = Identity(a)  e = Relu(nothing)",
    {"x": normal(3), "nothing": normal(2, 0), "ignored": normal(2)},
    {"w": normal(4)},
)
case(
    "indices",
    "a, b, c, d",
    """a = Gather<axis=1>(x, i)  b = GatherND<batch_dims=1>(x, j)
       c = ScatterND<reduction="add">(x, k, u)  d = CumSum<exclusive=1, reverse=1>(x, axis)""",
    {
        "x": normal(2, 3, 4),
        "i": ints([0, -1], [2, 2]),
        "j": ints([[1], [-3]], [[2], [0]]),
        "k": ints([1, 2], [1, -1], [0, 0]),
        "u": normal(3, 4),
    },
    {"axis": np.int64(1)},
)
case(
    "resize",
    "a, b",
    'a = Resize(x, "", scales)  b = Resize<mode="cubic", antialias=1>(x, "", "", sizes)',
    {"x": normal(1, 2, 5, 6)},
    {"scales": np.float32([1, 1, 2, 0.5]), "sizes": ints(1, 2, 3, 9)},
)
case(
    "a bidirectional LSTM with lengths, peepholes and a clip",
    "y, h, c",
    """y, h, c = LSTM<hidden_size=5, direction="bidirectional", clip=1.5>
                     (x, w, r, b, n, h0, "", p)""",
    {"x": normal(4, 3, 2), "n": ints(4, 0, 2, dtype=np.int32), "h0": normal(2, 3, 5)},
    {"w": normal(2, 20, 2), "r": normal(2, 20, 5), "b": normal(2, 40), "p": normal(2, 15)},
)
case(
    "a GRU and an RNN, batch first",
    "y, h, z",
    """y, h = GRU<hidden_size=3, layout=1, linear_before_reset=1, direction="reverse">(x, w, r, b)
       "", z = RNN<hidden_size=2, activations=["HardSigmoid"], activation_beta=[0.4]>(x, u, v)""",
    {"x": normal(2, 5, 4)},
    {
        "w": normal(1, 9, 4),
        "r": normal(1, 9, 3),
        "b": normal(1, 18),
        "u": normal(1, 2, 4),
        "v": normal(1, 2, 2),
    },
)
case(
    "a loop that swaps its state, and reads a value from outside",
    "p, q, rows",
    """k = Exp(x)
       p, q, rows = Loop<body = step (int64 i, bool go, float[2,2] a, float[2,2] b)
                                     => (bool go, float[2,2] t, float[2,2] n, float[2,2] a) {
           f = Cast<to=1>(i)  m = Mul(a, k)  s = Sin(m)  n = Add(s, f)  t = Transpose(b)
       }>(count, "", x, z)""",
    {"x": normal(2, 2), "z": normal(2, 2, seed=1)},
    {"count": np.int64(4)},
)
case(
    "a while loop around a branch",
    "y",
    """y = Loop<body = step (int64 i, bool go, int64 n) => (bool more, int64 m) {
           odd = Mod(n, two)  is_odd = Equal(odd, one)
           m = If(is_odd) <
               then_branch = up () => (int64 u) { t = Mul(n, three)  u = Add(t, one) },
               else_branch = down () => (int64 d) { d = Div(n, two) }>
           more = Greater(m, stop)
       }>("", yes, x)""",
    {"x": np.int64(27), "stop": np.int64(9)},
    {"one": np.int64(1), "two": np.int64(2), "three": np.int64(3), "yes": np.True_},
)
case(
    "quantized products with a zero point for each channel",
    "c, m, q",
    """c = QLinearConv<pads=[1,1,1,1]>(x, xs, xz, w, ws, wz, ys, xz, bias)
       m = MatMulInteger(x, k, xz, wz)
       d, s, z = DynamicQuantizeLinear(f)  q = DequantizeLinear(d, s, z)""",
    {"x": codes(np.uint8, 1, 3, 5, 4), "f": normal(3, 4)},
    {
        "xs": np.float32(0.02),
        "xz": np.uint8(131),
        "ys": np.float32(0.2),
        "w": codes(np.int8, 6, 3, 3, 3),
        "ws": np.abs(normal(6)) / 100,
        "wz": codes(np.int8, 6) // 8,
        "bias": codes(np.int32, 6) // 2**20,
        "k": codes(np.int8, 4, 6),
    },
)
case(
    "the operators of ONNX Runtime's quantizer",
    "a, p, v, c, g, t, d, e",
    """a = com.microsoft.QLinearAdd(x, s, z, x, r, "", r, z)
       p = com.microsoft.QLinearGlobalAveragePool<channels_last=1>(x, s, z, r, z)
       v = com.microsoft.QLinearAveragePool<kernel_shape=[2,2]>(x, s, z, r, z)
       c = com.microsoft.QLinearConcat<axis=1>(r, z, x, s, z, a, r, z)
       g = com.microsoft.QGemm<transB=1, alpha=0.5>(m, s, z, w, ws, wz, bias, big, z)
       t = com.microsoft.QLinearSoftmax<opset=13>(m, s, z, fine, z)
       d = com.microsoft.DynamicQuantizeMatMul(f, w, s)
       e = com.microsoft.QLinearSigmoid(m, s, z, fine)""",
    {"x": codes(np.uint8, 1, 3, 5, 4), "m": codes(np.uint8, 3, 7), "f": normal(2, 5)},
    {
        "s": np.float32(0.0213),
        "r": np.float32(0.0371),
        "z": np.uint8(120),
        "big": np.float32(0.3),
        "fine": np.float32(1 / 256),
        "w": codes(np.int8, 5, 7),
        "ws": np.abs(normal(5)) / 50,
        "wz": codes(np.int8, 5),
        "bias": codes(np.int32, 5) >> 20,
    },
)
case(
    "grouped causal attention with a cache",
    "y, keys",
    'y, keys, values = Attention<is_causal=1>(q, k, v, "", pk, pv)',
    {
        "q": normal(1, 4, 3, 8),
        "k": normal(1, 2, 3, 8),
        "v": normal(1, 2, 3, 5),
        "pk": normal(1, 2, 2, 8),
        "pv": normal(1, 2, 2, 5),
    },
    opset=23,
)

FAR = 10**6
case(
    "pools whose windows are mostly padding",
    "a, m, i, n, d",
    f"""a = AveragePool<kernel_shape=[{FAR},{FAR}], strides=[{FAR},{FAR}], ceil_mode=1>(x)
        m, i = MaxPool<kernel_shape=[{FAR},2], strides=[{FAR},1], pads=[{FAR - 2},1,{FAR - 1},0]>(x)
        n = LpPool<kernel_shape=[{FAR + 1},{FAR + 1}], auto_pad="SAME_UPPER", p=400>(x)
        d = MaxPool<kernel_shape=[3,3], dilations=[{FAR},{FAR}], auto_pad="SAME_UPPER">(x)""",
    {"x": 100 * normal(2, 3, 4, 5)},
)
case(
    "convs whose windows are far apart",
    "y, z",
    f"""y = Conv<dilations=[{FAR},1], pads=[{FAR},1,{FAR},0]>(x, w)
        z = ConvTranspose<dilations=[{FAR},1], pads=[{FAR},1,{FAR},0]>(x, w)""",
    {"x": normal(2, 3, 4, 5)},
    {"w": normal(3, 3, 3, 2)},
)
case(
    "a placeholder in a concat, and a counter of shape [1]",
    "y, column",
    """y = Concat<axis=1>(past, x)
       column = Loop<body = step (int64[1] i, bool[1] go) => (bool[1] more, int64[1] square) {
           more = Identity(go)  square = Mul(i, i)
       }>(n, yes)""",
    {"past": normal(1, 0), "x": normal(3, 2)},
    {"n": ints(3), "yes": np.array([True])},
)

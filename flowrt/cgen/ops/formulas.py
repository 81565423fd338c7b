"""The C for one element of each elementwise operator.

Operands are `x`, or `a` and `b`. Other names are the operator's attributes.
"""

import re
from collections.abc import Mapping
from typing import Any

from flowrt.cgen.elements import Unsupported
from flowrt.cgen.lowering import Op
from flowrt_kernels.ops.common.epilogues import parameter_names
from flowrt_kernels.ops.common.operands import require_choice

_IN_LIBM = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Sin Sinh"

ON_FLOATS = {
    **{name: f"{name.lower()}(x)" for name in (*_IN_LIBM.split(), "Sqrt", "Tan", "Tanh")},
    "Abs": "fabs(x)",
    "Celu": "relu(x) + smaller(alpha * expm1(x / alpha), 0)",
    "Elu": "elu(x, alpha)",
    "Gelu": "gelu(x)",
    "HardSigmoid": "hard_sigmoid(x, alpha, beta)",
    "HardSwish": "hard_swish(x)",
    "IsInf": "isinf(x) && (x < 0 ? detect_negative : detect_positive) != 0",
    "IsNaN": "isnan(x) != 0",
    "LeakyRelu": "leaky_relu(x, alpha)",
    "Mish": "x * tanh(softplus(x))",
    "Neg": "-x",
    "Reciprocal": "1 / x",
    "Relu": "relu(x)",
    "Round": "rint(x)",
    "Selu": "gamma * elu(x, alpha)",
    "Shrink": "x < -lambd ? x + bias : x > lambd ? x - bias : 0",
    "Sigmoid": "sigmoid(x)",
    "Sign": "x > 0 ? 1 : x < 0 ? -1 : fabs(x)",
    "Softplus": "softplus(x)",
    "Softsign": "x / (1 + fabs(x))",
    "Swish": "swish(x, alpha)",
    "ThresholdedRelu": "x > alpha ? x : 0",
}

# `bits` stands for an unsigned type that is wide enough, where overflow wraps as it does in ONNX.
ON_INTEGERS = {
    "Abs": "x > 0 ? (bits)x : 0 - (bits)x",
    "BitwiseNot": "~x",
    "Neg": "0 - (bits)x",
    "Not": "!x",
    "Relu": "x > 0 ? x : 0",
    "Sign": "x > 0 ? 1 : x == 0 ? 0 : -1",
}
ON_UNSIGNED = {**ON_INTEGERS, "Abs": "x"}

_SYMBOLS = {"Add": "+", "Sub": "-", "Mul": "*"}
_COMPARISONS = {
    "Equal": "a == b",
    "Greater": "a > b",
    "GreaterOrEqual": "a >= b",
    "Less": "a < b",
    "LessOrEqual": "a <= b",
}

ON_TWO_FLOATS = {
    **{name: f"a {symbol} b" for name, symbol in _SYMBOLS.items()},
    **_COMPARISONS,
    "Div": "a / b",
    "Max": "larger(a, b)",
    "Min": "smaller(a, b)",
    "Mod": "floored_mod(a, b)",
    "fmod": "fmod(a, b)",
    "PRelu": "leaky_relu(a, b)",
}

ON_TWO_INTEGERS = {
    **{name: f"(bits)a {symbol} (bits)b" for name, symbol in _SYMBOLS.items()},
    **_COMPARISONS,
    "And": "a && b",
    "Or": "a || b",
    "Xor": "a != b",
    "BitwiseAnd": "a & b",
    "BitwiseOr": "a | b",
    "BitwiseXor": "a ^ b",
    "Div": "signed_quotient(a, b)",
    "Max": "a > b ? a : b",
    "Min": "a < b ? a : b",
    "Mod": "floored_rest(a, b)",
    "fmod": "signed_rest(a, b)",
    "PRelu": "a > 0 ? (bits)a : (bits)a * (bits)b",
    "LEFT": "shift_left(a, b)",
    "RIGHT": "signed_shift_right(a, b)",
}
ON_TWO_UNSIGNED = {
    **ON_TWO_INTEGERS,
    "Div": "a / b",
    "Mod": "a % b",
    "fmod": "a % b",
    "PRelu": "a",
    "RIGHT": "shift_right(a, b)",
}

_GELUS = {"none": "gelu(x)", "tanh": "fast_gelu(x)"}


def on_floats(name: str, attributes: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The formula of a unary operator, and the attributes that are its operands."""
    if name == "Gelu":
        require_choice("approximate", attributes["approximate"], _GELUS)
        return _GELUS[attributes["approximate"]], {}
    formula = "clip(x, min, max)" if name == "Clip" else ON_FLOATS.get(name)
    if formula is None:
        raise Unsupported(f"C export lacks the activation {name}")
    return formula, {key: v for key, v in attributes.items() if isinstance(v, int | float)}


def epilogue(op: Op, **addends: Any) -> tuple[str, dict[str, Any]]:
    """The formula that finishes a product's `total`, and its operands. An addend may be None."""
    given = {name: addend for name, addend in addends.items() if addend is not None}
    total = " + ".join(["total", *given])
    if not (activation := op.attributes.get("activation")):
        return total, given
    parameters = zip(parameter_names(activation) or (), op["activation_params"], strict=True)
    formula, numbers = on_floats(activation, dict(parameters))
    # Only a function's whole argument needs no parentheses.
    formula = re.sub(r"(?<=\()x(?=[,)])", total, formula)
    return re.sub(r"\bx\b", f"({total})", formula), given | numbers

"""Arithmetic, comparisons, casts and activations."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from flowrt.backends.torch.lowerings.registry import lowering
from flowrt.backends.torch.run_state import RunState
from flowrt.backends.torch.tensors import torch_type, widened
from flowrt_kernels.dtypes import from_code

_UNARY = {
    "Abs-1": torch.abs,
    "Acos-7": torch.acos,
    "Acosh-9": torch.acosh,
    "Asin-7": torch.asin,
    "Asinh-9": torch.asinh,
    "Atan-7": torch.atan,
    "Atanh-9": torch.atanh,
    "BitwiseNot-18": torch.bitwise_not,
    "Ceil-1": torch.ceil,
    "Cos-7": torch.cos,
    "Cosh-9": torch.cosh,
    "Erf-9": lambda x: x.erf().to(x.dtype),
    "Exp-1": torch.exp,
    "Expm1-29": torch.expm1,
    "Floor-1": torch.floor,
    "HardSwish-14": functional.hardswish,
    "Identity-1": lambda x: x,
    "IsNaN-9": torch.isnan,
    "Log-1": torch.log,
    "Log1p-29": torch.log1p,
    "Mish-18": functional.mish,
    "Neg-1": torch.neg,
    "Not-1": torch.logical_not,
    "Reciprocal-1": torch.reciprocal,
    "Relu-1": torch.relu,
    "Round-11": torch.round,
    "Sigmoid-1": torch.sigmoid,
    "Sign-9": lambda x: torch.where(x.isnan(), x, x.sign()),
    "Sin-7": torch.sin,
    "Sinh-9": torch.sinh,
    "Softplus-1": functional.softplus,
    "Softsign-1": functional.softsign,
    "Sqrt-1": torch.sqrt,
    "Tan-7": torch.tan,
    "Tanh-1": torch.tanh,
}
# These take two inputs, or any number.
_COMBINING = {
    "Add-7": torch.add,
    "And-7": torch.logical_and,
    "BitwiseAnd-18": torch.bitwise_and,
    "BitwiseOr-18": torch.bitwise_or,
    "BitwiseXor-18": torch.bitwise_xor,
    "Equal-7": torch.eq,
    "Greater-7": torch.gt,
    "GreaterOrEqual-12": torch.ge,
    "Less-7": torch.lt,
    "LessOrEqual-12": torch.le,
    "Max-1": torch.maximum,
    "Min-1": torch.minimum,
    "Mul-7": torch.mul,
    "Or-7": torch.logical_or,
    "Sub-7": torch.sub,
    "Sum-1": torch.add,
    "Xor-7": torch.logical_xor,
}


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, /: function(x)


def _combining(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: reduce(function, inputs)


for _name, _function in _UNARY.items():
    lowering(_name)(_unary(_function))
for _name, _function in _COMBINING.items():
    lowering(_name)(_combining(_function))


def _divisor(a: Tensor, b: Tensor, run: RunState) -> Tensor:
    """Integers `b`, with 1 for the two divisors on which a processor may trap: 0 and -1."""
    if a.numel():
        run.expect(b == 0, 0, 0, lambda _: ValueError("integer division by zero"))
    return b.masked_fill((b == 0) | _is_minus_one(b), 1)


def _is_minus_one(x: Tensor) -> Tensor:
    return (x == -1) & (x < 0)  # torch takes -1 as 255 for a uint8.


@lowering("Div-7")
def divide(a: Tensor, b: Tensor, /, *, run: RunState) -> Tensor:
    if a.is_floating_point():
        return a / b
    return torch.where(_is_minus_one(b), -a, a.div(_divisor(a, b, run), rounding_mode="trunc"))


@lowering("Mod-10")
def mod(a: Tensor, b: Tensor, /, *, fmod: int, run: RunState) -> Tensor:
    b = b if a.is_floating_point() else _divisor(a, b, run)
    return a.fmod(b) if fmod else a.remainder(b)


@lowering("Pow-7", floats=True)
def power(x: Tensor, y: Tensor, /, *, run: RunState) -> Tensor:
    """torch multiplies where it is given a small exponent as a number."""
    if y.ndim == 0 and (known := run.known(y)) is not None and float(known) in (2, 3):
        return x.pow(float(known))
    common = torch.promote_types(x.dtype, y.dtype)
    return x.to(common).pow(y.to(common)).to(x.dtype)


@lowering("Clip-1", floats=True)
def clip_by_attributes(x: Tensor, /, *, min: float, max: float) -> Tensor:
    return widened(x).clamp(min, max).to(x.dtype)


@lowering("Clip-11")
def clip(
    x: Tensor, low: Tensor | None = None, high: Tensor | None = None, /, *, run: RunState
) -> Tensor:
    """A missing bound is the type's finite limit."""
    limits = (torch.finfo if x.is_floating_point() else torch.iinfo)(x.dtype)
    bounds = []
    for bound, limit in ((low, limits.min), (high, limits.max)):
        known = None if bound is None else run.known(bound)
        bounds.append(
            limit if bound is None else bound.reshape(()) if known is None else known.item()
        )
    if any(isinstance(bound, Tensor) for bound in bounds):
        return x.clamp_min(bounds[0]).clamp_max(bounds[1])
    return x.clamp(*bounds)


@lowering("Where-9")
def where(condition: Tensor, x: Tensor, y: Tensor, /) -> Tensor:
    return torch.where(condition, x, y)


@lowering("IsInf-10")
def is_inf(x: Tensor, /, *, detect_negative: int, detect_positive: int) -> Tensor:
    return x.isneginf() & bool(detect_negative) | x.isposinf() & bool(detect_positive)


# These two attributes concern only the 8-bit floats, which the back end refuses.
@lowering("Cast-6/24", ignores=("saturate", "round_mode"))
def cast(x: Tensor, /, *, to: int) -> Tensor:
    return x.to(torch_type(from_code(to)))


@lowering("CastLike-15/24", ignores=("saturate", "round_mode"))
def cast_like(x: Tensor, like: Tensor, /) -> Tensor:
    return x.to(like.dtype)


@lowering("LeakyRelu-1")
def leaky_relu(x: Tensor, /, *, alpha: float) -> Tensor:
    return functional.leaky_relu(x, alpha)


@lowering("PRelu-7")
def prelu(x: Tensor, slope: Tensor, /) -> Tensor:
    return torch.where(x < 0, x * slope.expand_as(x), x)


@lowering("ThresholdedRelu-10")
def thresholded_relu(x: Tensor, /, *, alpha: float) -> Tensor:
    return torch.where(x > alpha, x, 0)


@lowering("Elu-1", "Selu-1")
def elu(x: Tensor, /, *, alpha: float, gamma: float = 1) -> Tensor:
    return torch.ops.aten.elu(x, alpha, gamma)


@lowering("HardSigmoid-1")
def hard_sigmoid(x: Tensor, /, *, alpha: float, beta: float) -> Tensor:
    return (x * alpha).add_(beta).clamp_(0, 1)


@lowering("Swish-24", "com.microsoft.QuickGelu-1")
def swish(x: Tensor, /, *, alpha: float) -> Tensor:
    return functional.silu(x) if alpha == 1 else x * (x * alpha).sigmoid_()


@lowering("Gelu-20", "com.microsoft.Gelu-1")
def gelu(x: Tensor, /, *, approximate: str = "none") -> Tensor:
    if approximate != "none" or not x.is_cpu:
        return functional.gelu(x, approximate=approximate)
    # With AVX-512, torch's CPU kernel misses ONNX's tolerance below zero, and turns inf into NaN.
    wide = widened(x)
    return (wide * 0.5**0.5).erf_().add_(1).mul_(0.5).mul_(wide).to(x.dtype)


@lowering("com.microsoft.BiasGelu-1")
def bias_gelu(x: Tensor, bias: Tensor, /) -> Tensor:
    return gelu(x + bias)


@lowering("com.microsoft.FastGelu-1")
def fast_gelu(x: Tensor, bias: Tensor | None = None, /) -> Tensor:
    return functional.gelu(x if bias is None else x + bias, approximate="tanh")

"""MoE and QMoE: each token goes through the few feed-forward networks that its router chooses."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import require_choice, require_shape
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import leading, rank_of
from flowrt_kernels.ops.common.shape_rules import like_input
from flowrt_kernels.ops.linalg.matrices import matmul
from flowrt_kernels.ops.microsoft.blocks import decode_rows, per_byte
from flowrt_kernels.ops.microsoft.domain import microsoft_op, refuse
from flowrt_kernels.ops.pointwise.activations import gelu, softmax, swish
from flowrt_kernels.ops.quantization.packing import split_bytes
from flowrt_kernels.ops.quantization.weight_cache import Once, weights_at
from flowrt_kernels.registry import BatchAxis, Call, Shapes

# From an expert's number to its float32 matrix [outputs, inputs].
_Matrices = Callable[[int], Array]

_UNGATED: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu": partial(gelu, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}
_GATED = "swiglu", "geglu"


@dataclass(frozen=True)
class _Activation:
    """What lies between an expert's first layer, fc1, and its last, fc2. fc3 is beside fc1."""

    name: str
    fusion: int
    alpha: float
    beta: float
    limit: float
    limit_after: int
    has_fc3: bool

    def __post_init__(self) -> None:
        require_choice("activation_type", self.name, (*_UNGATED, *_GATED))
        require_choice("swiglu_fusion", self.fusion, (0, 1, 2))
        if self.name in _GATED and bool(self.fusion) == self.has_fc3:
            raise ValueError(f"{self.name} needs either fc3 or a swiglu_fusion of 1 or 2, not both")

    @property
    def is_fused(self) -> bool:
        """Whether fc1 computes both the gate and the value that it multiplies."""
        return self.name in _GATED and not self.has_fc3

    def __call__(self, gate: Array, value: Array | None) -> Array:
        if self.name in _UNGATED:
            gate = _UNGATED[self.name](gate)
            return gate if value is None else gate * value
        if value is None:
            interleaved = gate[:, ::2], gate[:, 1::2]
            gate, value = interleaved if self.fusion == 1 else np.split(gate, 2, axis=1)
        if self.name == "geglu":
            gate = gelu(gate, approximate="tanh")
        else:
            value = value.clip(-self.limit, self.limit) + self.beta
            if self.limit_after:
                gate = np.minimum(swish(gate, alpha=self.alpha), self.limit)
            else:
                gate = swish(np.minimum(gate, self.limit), alpha=self.alpha)
        product: Array = gate * value
        return product


def _layer_shapes(
    x: Array, router: Array, fc2_size: int, activation: _Activation
) -> list[tuple[int, int, int]]:
    """[experts, outputs, inputs] for fc1, fc2 and fc3. `fc2_size` is fc2's number of weights."""
    if x.ndim not in (2, 3) or router.ndim != 2:
        raise ValueError("the input must have rank 2 or 3, and router_probs rank 2")
    experts, hidden = router.shape[1], x.shape[-1]
    require_shape(router, "router_probs", (math.prod(x.shape[:-1]), experts))
    inner = fc2_size // max(experts * hidden, 1)
    first = 2 * inner if activation.is_fused else inner
    return [(experts, first, hidden), (experts, hidden, inner), (experts, inner, hidden)]


def _stacked(weights: Array, name: str, shape: tuple[int, int, int], packing: int = 1) -> Array:
    """Older exporters declare the last two sizes swapped, but store the same bytes."""
    experts, outputs, inputs = shape
    usual = experts, outputs, -(-inputs // packing)
    if weights.shape != (experts, inputs, outputs / packing):
        require_shape(weights, f"{name}_experts_weights", usual)
    if inputs % packing:
        raise ValueError(f"the {inputs} weights in a row of {name} do not fill whole bytes")
    return weights.reshape(usual)


def _top(scores: Array, k: int) -> Array:
    """Each token's `k` best experts. A tie goes to the later one, as in ONNX Runtime."""
    if not 1 <= k <= scores.shape[1]:
        raise ValueError(f"k must be from 1 to the number of experts, {scores.shape[1]}, got {k}")
    return np.argsort(scores, axis=1, kind="stable")[:, -k:]


def _normalized(shares: Array) -> Array:
    total = shares.sum(axis=1, keepdims=True)
    normalized: Array = np.divide(shares, total, out=np.zeros_like(shares), where=total != 0)
    return normalized


def _mix(
    x: Array,
    chosen: Array,
    shares: Array,
    layers: Sequence[_Matrices],
    biases: Sequence[Array | None],
    activation: _Activation,
) -> Array:
    """Each expert runs once, on the tokens that give it a positive share."""

    def project(layer: int, expert: int, rows: Array) -> Array:
        y, bias = matmul(rows, layers[layer](expert).T), biases[layer]
        return y if bias is None else y + widen(bias[expert])

    tokens = widen(x).reshape(len(chosen), x.shape[-1])
    y = np.zeros(tokens.shape, tokens.dtype)
    used = ~(shares <= 0)  # NaN is used, so that it shows in the result.
    for expert in np.unique(chosen[used]).tolist():
        rows, places = np.nonzero(used & (chosen == expert))
        routed = tokens[rows]
        value = project(2, expert, routed) if activation.has_fc3 else None
        inner = activation(project(0, expert, routed), value)
        y[rows] += shares[rows, places, None] * project(1, expert, inner)
    return narrow(y.reshape(x.shape), x.dtype)


def _check_biases(biases: Sequence[Array | None], shapes: Sequence[tuple[int, ...]]) -> None:
    for number, (bias, shape) in enumerate(zip(biases, shapes, strict=True), 1):
        require_shape(bias, f"fc{number}_experts_bias", shape[:2])


def _token_rows(call: Call) -> Iterator[BatchAxis]:
    """For an input of rank 3, the router's rows merge the batch with the sequence."""
    if rank_of(call) == 2:
        yield from leading(0, 1, 14)(call)


def _flops(node: Shapes, weights_each: int) -> int:
    """A token meets all the weights of `k` experts."""
    k: int = node.attributes.get("k", 1)
    return 2 * math.prod(node.output[:-1]) * k * weights_each


def _moe_flops(node: Shapes) -> int:
    return _flops(node, sum(math.prod(node.input(at)[1:]) for at in (2, 4, 6) if node.input(at)))


def _quantized_moe_flops(node: Shapes) -> int:
    get, weights_each = node.attributes.get, 0
    for name, at in (("fc1", 2), ("fc2", 5), ("fc3", 8)):
        bits = get(f"{name}_expert_weight_bits") or get("expert_weight_bits", 4)
        weights_each += math.prod(node.input(at)[1:]) * 8 // bits if node.input(at) else 0
    return _flops(node, weights_each)


def _widening(weights: Array) -> _Matrices:
    return cache(lambda expert: widen(weights[expert]))


@microsoft_op("MoE", infer=like_input, prepared=True, rows=_token_rows, flops=_moe_flops)
@weights_at(2, 4, 6)
def moe(
    once: Once,
    x: Array,
    router_probs: Array,
    fc1: Array,
    fc1_bias: Array | None = None,
    fc2: Array | None = None,
    fc2_bias: Array | None = None,
    fc3: Array | None = None,
    fc3_bias: Array | None = None,
    /,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
) -> Array:
    """Despite its name, `router_probs` holds logits."""
    refuse(use_sparse_mixer=use_sparse_mixer)
    if fc2 is None:
        raise ValueError("fc2_experts_weights is required")
    numbers = activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    activation = _Activation(activation_type, swiglu_fusion, *numbers, has_fc3=fc3 is not None)
    shapes = _layer_shapes(x, router_probs, fc2.size, activation)
    biases = fc1_bias, fc2_bias, fc3_bias
    _check_biases(biases, shapes)
    given = (fc1, fc2) if fc3 is None else (fc1, fc2, fc3)
    stacks = [_stacked(w, f"fc{at + 1}", shapes[at]) for at, w in enumerate(given)]
    layers = once(lambda: [_widening(stack) for stack in stacks])
    chosen = _top(widen(router_probs), k)
    shares = np.take_along_axis(softmax(widen(router_probs)), chosen, axis=1)
    shares = _normalized(shares) if normalize_routing_weights else shares
    return _mix(x, chosen, shares, layers, biases, activation)


def _decoding(
    name: str, packed: Array, scales: Array | None, zeros: Array | None, bits: int, block_size: int
) -> _Matrices:
    """An expert is decoded when it is first chosen, and kept."""
    if scales is None:
        raise ValueError(f"{name}_scales is required")
    if packed.dtype != np.uint8 or (zeros is not None and zeros.dtype != np.uint8):
        raise ValueError(f"the weights and zero points of {name} must be uint8")
    experts, outputs, width = packed.shape
    inputs = width * per_byte(bits)
    if block_size < 0 or inputs % (block_size or 1):
        raise ValueError(f"block_size must divide the {inputs} inputs of {name}, got {block_size}")
    blocks = inputs // block_size if block_size and scales.ndim == 3 else 1
    by_row = scales.ndim == 2
    require_shape(scales, f"{name}_scales", (experts, outputs), (experts, outputs, blocks))
    zero_bytes = (-(-outputs * bits // 8),) if by_row else (outputs, -(-blocks * bits // 8))
    require_shape(zeros, f"{name}_zero_points", (experts, *zero_bytes))
    if by_row and zeros is not None:
        # All rows' zero points share one run of bytes. Give each row a byte, as with blocks.
        zeros = split_bytes(zeros, bits)[:, :outputs]

    @cache
    def decode(expert: int) -> Array:
        codes = split_bytes(packed[expert], bits).reshape(outputs, blocks, inputs // blocks)
        own_zeros = None if zeros is None else zeros[expert]
        return decode_rows(codes, scales[expert], own_zeros, None, bits)

    return decode


@microsoft_op("QMoE", infer=like_input, prepared=True, rows=_token_rows, flops=_quantized_moe_flops)
@weights_at(2, 3, 5, 6, 8, 9, 11, 12, 13)
def quantized_moe(
    once: Once,
    x: Array,
    router_probs: Array,
    fc1: Array,
    fc1_scales: Array | None = None,
    fc1_bias: Array | None = None,
    fc2: Array | None = None,
    fc2_scales: Array | None = None,
    fc2_bias: Array | None = None,
    fc3: Array | None = None,
    fc3_scales: Array | None = None,
    fc3_bias: Array | None = None,
    fc1_zero_points: Array | None = None,
    fc2_zero_points: Array | None = None,
    fc3_zero_points: Array | None = None,
    router_weights: Array | None = None,
    fc1_global_scale: Array | None = None,
    fc2_global_scale: Array | None = None,
    fc1_act_scale: Array | None = None,
    fc2_act_scale: Array | None = None,
    fc1_act_block_scale: Array | None = None,
    fc2_act_block_scale: Array | None = None,
    /,
    *,
    accuracy_level: int = 0,  # the least precision allowed, which float32 always meets
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Array:
    """As on ONNX Runtime's CPU, `normalize_routing_weights` matters only to `router_weights`.

    Without that input, the shares are a softmax over the chosen experts' logits.
    """
    refuse(
        quant_type=quant_type != "int",
        fc1_global_scale=fc1_global_scale,
        fc2_global_scale=fc2_global_scale,
        fc1_act_scale=fc1_act_scale,
        fc2_act_scale=fc2_act_scale,
        fc1_act_block_scale=fc1_act_block_scale,
        fc2_act_block_scale=fc2_act_block_scale,
        use_sparse_mixer=use_sparse_mixer,
        weights_prepacked=weights_prepacked not in (-1, 0),
    )
    if fc2 is None:
        raise ValueError("fc2_experts_weights is required")
    numbers = activation_alpha, activation_beta, swiglu_limit, swiglu_limit_after_activation
    activation = _Activation(activation_type, swiglu_fusion, *numbers, has_fc3=fc3 is not None)
    own_bits = fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits
    bits = [own or expert_weight_bits for own in own_bits]
    shapes = _layer_shapes(x, router_probs, fc2.size * per_byte(bits[1]), activation)
    biases = fc1_bias, fc2_bias, fc3_bias
    _check_biases(biases, shapes)
    given = (fc1, fc2) if fc3 is None else (fc1, fc2, fc3)
    stacks = [
        _stacked(w, f"fc{at + 1}", shapes[at], per_byte(bits[at])) for at, w in enumerate(given)
    ]
    scales = fc1_scales, fc2_scales, fc3_scales
    zeros = fc1_zero_points, fc2_zero_points, fc3_zero_points
    layers = once(
        lambda: [
            _decoding(f"fc{at + 1}", stack, scales[at], zeros[at], bits[at], block_size)
            for at, stack in enumerate(stacks)
        ]
    )
    logits = widen(router_probs)
    chosen = _top(logits, k)
    if router_weights is None:
        shares = softmax(np.take_along_axis(logits, chosen, axis=1))
    else:
        require_shape(router_weights, "router_weights", logits.shape)
        shares = np.take_along_axis(widen(router_weights), chosen, axis=1)
        shares = _normalized(shares) if normalize_routing_weights else shares
    return _mix(x, chosen, shares, layers, biases, activation)

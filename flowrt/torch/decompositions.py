"""Spell out the fused operators that dynamo captures and torch's ONNX exporter lacks."""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

_KEY_PADDING = 1


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    scale_1: Tensor,
    shift_1: Tensor,
    scale_2: Tensor,
    shift_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls for inference. Any mask's nonzero entries hide."""

    def attend(x: Tensor) -> Tensor:
        parts = functional.linear(x, qkv_weight, qkv_bias).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
        scores = q @ k.transpose(2, 3) * (width // heads) ** -0.5
        if mask is not None:
            hidden = mask[:, None, None] if mask_type == _KEY_PADDING else mask
            bias = torch.zeros_like(hidden, dtype=x.dtype).masked_fill(hidden.bool(), -math.inf)
            scores = scores + bias
        merged = (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)
        return functional.linear(merged, out_weight, out_bias)

    def feed_forward(x: Tensor) -> Tensor:
        wide = functional.linear(x, up_weight, up_bias)
        active = functional.gelu(wide) if use_gelu else wide.relu()
        return functional.linear(active, down_weight, down_bias)

    for block, scale, shift in ((attend, scale_1, shift_1), (feed_forward, scale_2, shift_2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    return x


_DECOMPOSITIONS = {torch._transformer_encoder_layer_fwd: _encoder_layer}


class DecomposingInterpreter(fx.Interpreter):  # type: ignore[misc]
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return super().call_function(_DECOMPOSITIONS.get(target, target), args, kwargs)

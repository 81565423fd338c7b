"""DequantizePacked: the block formats of GGUF files.

A format is a record layout and a decoder from an array of records to one row of floats each.
Formats that index a large codebook (IQ1, IQ2 and IQ3) are refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from flowrt_kernels.dtypes import FLOAT32, Array, DType, from_code
from flowrt_kernels.ops.common.precision import narrow
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec

_NONLINEAR = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
# Twice the values of float4e2m1, so the scales that go with them are halved.
_DOUBLED_FLOAT4 = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12])


def _planes(packed: Array, bits: int, run: int) -> Array:
    """The fields of each `run` bytes: first the lowest of every byte, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Array = (packed.reshape(len(packed), -1, 1, run) >> shifts) & (2**bits - 1)
    return fields.reshape(len(packed), -1).astype(np.int16)


def _scaled(codes: Array, scales: Array) -> Array:
    """Each row of codes, in as many equal parts as it has scales, times those."""
    parts = codes.reshape(*scales.shape, -1).astype(FLOAT32)
    parts *= scales.astype(FLOAT32)[..., None]
    return parts.reshape(codes.shape)


def _codes4(block: Array) -> Array:
    return _planes(block["low"], 4, 16)


def _codes5(block: Array) -> Array:
    codes: Array = _codes4(block) + 16 * _planes(block["high"], 1, 1)
    return codes


def _with_minimums(block: Array, codes: Array, scales: Array, minimums: Array) -> Array:
    values = _scaled(codes, _scaled(scales, block["scale"]))
    offsets = _scaled(minimums, block["offset"])
    values -= offsets.repeat(codes.shape[1] // offsets.shape[1], axis=1)
    return values


def _q2_k(block: Array) -> Array:
    parts = block["parts"]
    return _with_minimums(block, _planes(block["low"], 2, 32), parts & 15, parts >> 4)


def _q3_k(block: Array) -> Array:
    codes = _planes(block["low"], 2, 32) + 4 * _planes(block["high"], 1, 32) - 4
    scales = _planes(block["parts"], 4, 8) + 16 * _planes(block["parts_high"], 2, 4) - 32
    return _scaled(codes, _scaled(scales, block["scale"]))


def _q4_k(block: Array, fifth_bits: Array | int = 0) -> Array:
    # Eight scales and eight minimums of six bits. The last four of each keep their top two bits
    # in the bytes of the first four.
    scales, minimums, shared = np.split(block["parts"], 3, axis=1)
    return _with_minimums(
        block,
        _planes(block["low"], 4, 32) + 16 * fifth_bits,
        np.hstack([scales & 63, (shared & 15) + 16 * (scales >> 6)]),
        np.hstack([minimums & 63, (shared >> 4) + 16 * (minimums >> 6)]),
    )


def _q6_k(block: Array) -> Array:
    codes = _planes(block["low"], 4, 64) + 16 * _planes(block["high"], 2, 32) - 32
    return _scaled(codes, _scaled(block["parts"].view(np.int8), block["scale"]))


def _q8(block: Array) -> Array:
    return _scaled(block["low"].view(np.int8), block["scale"])


def _iq4_xs(block: Array) -> Array:
    scales = _planes(block["parts"], 4, 1) + 16 * _planes(block["parts_high"], 2, 1) - 32
    return _scaled(_NONLINEAR[_codes4(block)], _scaled(scales, block["scale"]))


def _tq1_0(block: Array) -> Array:
    """A byte is a fraction of 256 whose first ternary digits are the codes."""

    def digits(field: str, count: int) -> Array:
        shifted = block[field][:, None] * 3 ** np.arange(count)[:, None] % 256
        found: Array = shifted.reshape(len(block), -1) * 3 // 256
        return found

    codes = np.hstack([digits("first", 5), digits("second", 5), digits("third", 4)])
    return _scaled(codes - 1, block["scale"])


def _mxfp4(block: Array) -> Array:
    scales = np.ldexp(np.float32(1), block["exponent"].astype(np.int32) - 128)
    return _scaled(_DOUBLED_FLOAT4[_codes4(block)], scales)


def _nvfp4(block: Array) -> Array:
    # The scales are float8e4m3 without a sign. Its NaN stands for zero, if the spare bit is clear.
    stored = block["parts"]
    scales = (stored & 127).view(ml_dtypes.float8_e4m3fn).astype(FLOAT32)
    scales[stored == 127], scales[stored == 255] = 0, 480
    return _scaled(_DOUBLED_FLOAT4[_planes(block["low"], 4, 8)], scales / 2)


@dataclass(frozen=True)
class _Format:
    elements: int
    fields: dict[str, int | str]
    """A number of bytes, or the type of one number."""
    decode: Callable[[Array], Array]

    @property
    def record(self) -> DType:
        layout: list[Any] = [
            (name, "u1", (kind,)) if isinstance(kind, int) else (name, kind, (1,))
            for name, kind in self.fields.items()
        ]
        return np.dtype(layout)


def _plain(codes: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda block: _scaled(codes(block), block["scale"])


def _shifted(codes: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda block: _scaled(codes(block), block["scale"]) + block["offset"]


_SCALE: dict[str, int | str] = {"scale": "<f2"}
_BOTH: dict[str, int | str] = {"scale": "<f2", "offset": "<f2"}
_FORMATS = {
    "q1_0": _Format(128, {**_SCALE, "low": 16}, _plain(lambda b: 2 * _planes(b["low"], 1, 1) - 1)),
    "q2_0": _Format(64, {**_SCALE, "low": 16}, _plain(lambda b: _planes(b["low"], 2, 1) - 1)),
    "q4_0": _Format(32, {**_SCALE, "low": 16}, _plain(lambda b: _codes4(b) - 8)),
    "q4_1": _Format(32, {**_BOTH, "low": 16}, _shifted(_codes4)),
    "q5_0": _Format(32, {**_SCALE, "high": 4, "low": 16}, _plain(lambda b: _codes5(b) - 16)),
    "q5_1": _Format(32, {**_BOTH, "high": 4, "low": 16}, _shifted(_codes5)),
    "q8_0": _Format(32, {**_SCALE, "low": 32}, _q8),
    "q8_1": _Format(32, {**_SCALE, "sums": 2, "low": 32}, _q8),
    "q2_k": _Format(256, {"parts": 16, "low": 64, **_BOTH}, _q2_k),
    "q3_k": _Format(256, {"high": 32, "low": 64, "parts": 8, "parts_high": 4, **_SCALE}, _q3_k),
    "q4_k": _Format(256, {**_BOTH, "parts": 12, "low": 128}, _q4_k),
    "q5_k": _Format(
        256,
        {**_BOTH, "parts": 12, "high": 32, "low": 128},
        lambda b: _q4_k(b, _planes(b["high"], 1, 32)),
    ),
    "q6_k": _Format(256, {"low": 128, "high": 64, "parts": 16, **_SCALE}, _q6_k),
    "q8_k": _Format(256, {"scale": "<f4", "low": 256, "sums": 32}, _q8),
    "iq4_nl": _Format(32, {**_SCALE, "low": 16}, _plain(lambda b: _NONLINEAR[_codes4(b)])),
    "iq4_xs": _Format(256, {**_SCALE, "parts_high": 2, "parts": 4, "low": 128}, _iq4_xs),
    "tq1_0": _Format(256, {"first": 32, "second": 16, "third": 4, **_SCALE}, _tq1_0),
    "tq2_0": _Format(256, {"low": 64, **_SCALE}, _plain(lambda b: _planes(b["low"], 2, 32) - 1)),
    "mxfp4": _Format(32, {"exponent": 1, "low": 16}, _mxfp4),
    "nvfp4": _Format(64, {"parts": 4, "low": 32}, _nvfp4),
}


def _format_for(name: str, shape: tuple[int, ...]) -> _Format:
    family, _, kind = name.partition(":")
    if family != "gguf" or kind not in _FORMATS:
        known = ", ".join(f"gguf:{kind}" for kind in _FORMATS)
        raise ValueError(f"the format {name!r} is not supported; these are: {known}")
    found = _FORMATS[kind]
    if not shape or min(shape) < 0 or shape[-1] % found.elements:
        raise ValueError(f"shape must end in a multiple of {found.elements}, got {list(shape)}")
    return found


def _infer(call: Call) -> Spec:
    shape = tuple(call.attributes["shape"])
    _format_for(call.attributes["format"], shape)
    return Spec(from_code(call.attributes["output_dtype"]), shape)


@op("DequantizePacked", since=29, infer=_infer)
def dequantize_packed(
    x: Array, /, *, format: str, shape: tuple[int, ...], output_dtype: int = 1
) -> Array:
    layout, dtype = _format_for(format, shape), from_code(output_dtype)
    length = math.prod(shape) // layout.elements * layout.record.itemsize
    if x.dtype != np.uint8 or x.shape != (length,):
        raise ValueError(f"{format} of shape {list(shape)} must be given as uint8[{length}]")
    if not length:
        return np.empty(shape, dtype)
    blocks = np.ascontiguousarray(x).view(layout.record)
    return narrow(layout.decode(blocks).reshape(shape), dtype)

"""Fourier transforms, their windows and the mel filter bank.

ONNX has no complex arithmetic: a signal's last axis holds a real part, and maybe an imaginary one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.fft  # Now, since NumPy would import it in the middle of a run.
from numpy.lib.stride_tricks import sliding_window_view

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array, from_code
from flowrt_kernels.ops.common.operands import fixed, replaced, require_shape, scalar, scalar_dim
from flowrt_kernels.ops.common.precision import narrow, widened
from flowrt_kernels.ops.common.row_rules import axes_except, leading
from flowrt_kernels.ops.common.shape_rules import normalize_axis, unknown_shape
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.specs import Spec


def _count(x: Array, name: str, least: int = 1) -> int:
    count: int = scalar(x, name)
    if count < least:
        raise ValueError(f"{name} must be at least {least}, got {count}")
    return count


def _as_numbers(signal: Array) -> Array:
    parts = signal.shape[-1]
    if parts not in (1, 2):
        raise ValueError(f"the last axis must be 1 (real) or 2 (complex), got {parts}")
    if parts == 2:
        signal = np.ascontiguousarray(signal).view(np.result_type(signal, np.complex64))
    return signal[..., 0]


def _as_parts(spectrum: Array) -> Array:
    return np.ascontiguousarray(spectrum)[..., None].view(spectrum.real.dtype)


def _signal_axis(axis: int, rank: int) -> int:
    if normalize_axis(axis, rank) == rank - 1:
        raise ValueError("axis must not be the last, which holds the real and imaginary parts")
    return axis % rank


def _infer_dft(call: Call) -> Spec:
    x, given_length, given_axis = call[0], call.optional(1), call.optional(2)
    onesided, inverse = call.attributes["onesided"], call.attributes["inverse"]
    to_real = onesided and inverse
    if x.shape is None:
        return Spec(x.dtype)
    parts = 1 if to_real else 2
    axis = call.attributes.get("axis", -2) if given_axis is None else scalar_dim(given_axis)
    if not isinstance(axis, int):
        same = given_length is None and not onesided
        leading = x.shape[:-1] if same else unknown_shape(len(x.shape) - 1)
        return Spec(x.dtype, (*(leading or ()), parts))
    axis = _signal_axis(axis, len(x.shape))
    if given_length is not None:
        length = scalar_dim(given_length)
    else:
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    bins = length // 2 + 1 if onesided and not inverse else length
    return Spec(x.dtype, (*replaced(x.shape[:-1], axis, bins), parts))


def _dft_rows(call: Call) -> Iterable[BatchAxis]:
    chosen = call.optional(2)
    axes = [call.attributes.get("axis", -2)] if chosen is None else fixed(chosen.dims)
    return [] if axes is None else axes_except(call, [*axes, -1])


@op("DFT", since=17, infer=_infer_dft, rows=_dft_rows)
@widened
def dft_by_attribute(
    x: Array, length: Array | None = None, /, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Array:
    axis = _signal_axis(axis, x.ndim)
    signal = _as_numbers(x)
    points = None if length is None else _count(length, "dft_length")
    if not onesided:
        return _as_parts((np.fft.ifft if inverse else np.fft.fft)(signal, points, axis))
    if np.iscomplexobj(signal) != bool(inverse):
        wanted = "inverse transform needs complex" if inverse else "transform needs real"
        raise ValueError(f"a one-sided {wanted} input")
    return _as_parts((np.fft.irfft if inverse else np.fft.rfft)(signal, points, axis))


@op("DFT", since=20, infer=_infer_dft, rows=_dft_rows)
def dft(
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    /,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    along = -2 if axis is None else scalar(axis, "axis")
    return dft_by_attribute(x, length, axis=along, inverse=inverse, onesided=onesided)


def _infer_stft(call: Call) -> Spec:
    signal, window, given_length = call[0], call.optional(2), call.optional(3)
    batch, samples = (signal.shape or (sizes.unknown(), sizes.unknown()))[:2]
    if given_length is not None:
        length = scalar_dim(given_length)
    elif window is not None:
        length = window.shape[0] if window.shape else sizes.unknown()
    else:
        length = samples
    step = scalar_dim(call[1])
    frames = sizes.unknown() if step == 0 else (samples - length) // step + 1
    bins = length // 2 + 1 if call.attributes["onesided"] else length
    return Spec(signal.dtype, (batch, frames, bins, 2))


@op("STFT", since=17, infer=_infer_stft, rows=leading(0))
@widened
def stft(
    x: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    /,
    *,
    onesided: int = 1,
) -> Array:
    if x.ndim not in (2, 3):
        raise ValueError(f"the signal must be [batch, length, 1 or 2], got rank {x.ndim}")
    signal = x if x.ndim == 2 else _as_numbers(x)  # PyTorch exports real signals with rank 2
    samples = signal.shape[1]
    if frame_length is not None:
        length = _count(frame_length, "frame_length")
    else:
        length = samples if window is None else window.size
    require_shape(window, "the window", (length,))
    if not 0 < length <= samples:
        raise ValueError(f"a frame must have 1 to {samples} samples, got {length}")
    frames = sliding_window_view(signal, length, 1)[:, :: _count(frame_step, "frame_step")]
    # In float32 a faint bin often cancels to exactly 0, and a model's `imaginary / real` is NaN.
    frames = frames * (np.ones(1) if window is None else window.astype(np.float64))
    spectrum = (np.fft.rfft if onesided and np.isrealobj(signal) else np.fft.fft)(frames)
    return _as_parts(spectrum[..., : length // 2 + 1] if onesided else spectrum).astype(x.dtype)


def _infer_window(call: Call) -> Spec:
    return Spec(from_code(call.attributes["output_datatype"]), (scalar_dim(call[0]),))


def _cosine_window(size: Array, weights: Sequence[float], periodic: int, code: int) -> Array:
    """The sum of `weights[k] * cos(k * angle)`, as the angle goes once round."""
    length = _count(size, "size", least=0)
    angles = 2 * np.pi * np.arange(length) / (length if periodic else length - 1)
    return narrow(np.cos(np.outer(angles, range(len(weights)))) @ weights, from_code(code))


def _declare_window(name: str, *weights: float) -> None:
    @op(name, since=17, infer=_infer_window)
    def kernel(size: Array, /, *, periodic: int = 1, output_datatype: int = 1) -> Array:
        return _cosine_window(size, weights, periodic, output_datatype)


_declare_window("HannWindow", 0.5, -0.5)
_declare_window("HammingWindow", 25 / 46, -21 / 46)
_declare_window("BlackmanWindow", 0.42, -0.5, 0.08)


@op("HammingWindow", since=29, infer=_infer_window)
def hamming_window(
    size: Array,
    /,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
) -> Array:
    return _cosine_window(size, (alpha, -beta), periodic, output_datatype)


def _infer_mel_weights(call: Call) -> Spec:
    shape = (scalar_dim(call[1]) // 2 + 1, scalar_dim(call[0]))
    return Spec(from_code(call.attributes["output_datatype"]), shape)


@op("MelWeightMatrix", since=17, infer=_infer_mel_weights)
def mel_weight_matrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Array,
    upper_edge_hertz: Array,
    /,
    *,
    output_datatype: int = 1,
) -> Array:
    """Triangles whose corners are evenly spaced in mels, and then moved down to whole bins."""
    bands, points = _count(num_mel_bins, "num_mel_bins", least=0), _count(dft_length, "dft_length")
    bins_per_hertz = (points + 1) / _count(sample_rate, "sample_rate")
    low = scalar(lower_edge_hertz, "lower_edge_hertz")
    high = scalar(upper_edge_hertz, "upper_edge_hertz")
    rows = np.arange(points // 2 + 1)[:, None]
    if not 0 <= low <= high or high * bins_per_hertz > len(rows):
        raise ValueError(f"the edges must rise from 0 to half the sample rate, got {low}, {high}")
    hertz = np.geomspace(700 + low, 700 + high, bands + 2, endpoint=False) - 700
    corners: Any = np.floor(hertz * bins_per_hertz)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(rows < peak, peak - left, right - peak).clip(min=1)
    return narrow((1 - np.abs(rows - peak) / slopes).clip(min=0), from_code(output_datatype))

"""Operators that draw random numbers.

A node gets its generator when the session is made. With a seed, every session therefore sees the
same stream, and each run continues it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import BOOL, Array, DType, from_code
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.ops.common.elementwise import require_float
from flowrt_kernels.ops.common.operands import require_sizes, scalar
from flowrt_kernels.ops.common.precision import narrow, widen
from flowrt_kernels.ops.common.row_rules import first_input
from flowrt_kernels.ops.common.shape_rules import like_input, like_input_or_dtype
from flowrt_kernels.registry import BatchAxis, Call, op
from flowrt_kernels.specs import Spec

_Shape = tuple[int, ...]

_default_seeds: np.random.RandomState | None = None


def set_default_seed(seed: int | None) -> None:
    """Make the nodes that have no seed repeatable in later sessions. None undoes that."""
    global _default_seeds
    _default_seeds = None if seed is None else _generator(seed)


def _generator(seed: float | None) -> np.random.RandomState:
    """NumPy keeps this class's streams the same in every release, unlike `Generator`'s."""
    if seed is None and _default_seeds is not None:
        seed = int(_default_seeds.randint(2**31))
    import_whole("numpy.random")
    return np.random.RandomState(None if seed is None else int(seed) % 2**32)


def _uniform(seed: float | None, low: float, high: float) -> Callable[[_Shape, DType], Array]:
    generator = _generator(seed)

    def draw(shape: _Shape, dtype: DType) -> Array:
        require_float(dtype)
        values = narrow(generator.uniform(low, high, shape), dtype)
        # Rounding may reach `high`, which the range leaves out.
        return np.where(values == dtype.type(high), dtype.type(low), values)

    return draw


def _normal(seed: float | None, mean: float, scale: float) -> Callable[[_Shape, DType], Array]:
    generator = _generator(seed)

    def draw(shape: _Shape, dtype: DType) -> Array:
        require_float(dtype)
        return narrow(mean + scale * generator.standard_normal(shape), dtype)

    return draw


def _type_or(code: int | None, default: DType) -> DType:
    return default if code is None else from_code(code)


def _infer_from_attributes(call: Call) -> Spec:
    require_sizes(call.attributes["shape"])
    return Spec(from_code(call.attributes["dtype"]), tuple(call.attributes["shape"]))


@op("RandomUniform", infer=_infer_from_attributes, pure=False, prepared=True)
def random_uniform(
    *, shape: _Shape, dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Callable[[], Array]:
    draw = _uniform(seed, low, high)
    return lambda: draw(shape, from_code(dtype))


@op("RandomUniformLike", infer=like_input_or_dtype, pure=False, prepared=True)
def random_uniform_like(
    like: Array | None,
    /,
    *,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Callable[[Array], Array]:
    draw = _uniform(seed, low, high)
    return lambda x: draw(x.shape, _type_or(dtype, x.dtype))


@op("RandomNormal", infer=_infer_from_attributes, pure=False, prepared=True)
def random_normal(
    *,
    shape: _Shape,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Callable[[], Array]:
    draw = _normal(seed, mean, scale)
    return lambda: draw(shape, from_code(dtype))


@op("RandomNormalLike", infer=like_input_or_dtype, pure=False, prepared=True)
def random_normal_like(
    like: Array | None,
    /,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Callable[[Array], Array]:
    draw = _normal(seed, mean, scale)
    return lambda x: draw(x.shape, _type_or(dtype, x.dtype))


@op("Bernoulli", since=15, infer=like_input_or_dtype, pure=False, prepared=True)
def bernoulli(
    probabilities: Array | None, /, *, dtype: int | None = None, seed: float | None = None
) -> Callable[[Array], Array]:
    generator = _generator(seed)
    return lambda p: narrow(generator.random_sample(p.shape) < widen(p), _type_or(dtype, p.dtype))


def _infer_multinomial(call: Call) -> Spec:
    batch = call[0].shape[0] if call[0].shape else sizes.unknown()
    return Spec(from_code(call.attributes["dtype"]), (batch, call.attributes["sample_size"]))


@op("Multinomial", since=7, infer=_infer_multinomial, pure=False, prepared=True)
def multinomial(
    log_weights: Array | None, /, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None
) -> Callable[[Array], Array]:
    if sample_size < 0:
        raise ValueError(f"sample_size must not be negative, got {sample_size}")
    generator = _generator(seed)

    def draw(logits: Array) -> Array:
        if logits.ndim != 2:
            raise ValueError(f"the input must be [batch, classes], got rank {logits.ndim}")
        logits = logits.astype(np.float64)
        peaks = logits.max(1, keepdims=True, initial=-np.inf)
        if not np.isfinite(peaks).all():
            raise ValueError("each row's largest log-probability must be finite")
        totals = np.exp(logits - peaks).cumsum(1)
        points = generator.random_sample((len(logits), sample_size)) * totals[:, -1:]
        drawn = np.empty(points.shape, from_code(dtype))
        for row, total in enumerate(totals):
            drawn[row] = total.searchsorted(points[row], "right")
        return drawn

    return draw


def _keep_all(x: Array, mask_type: DType, output_count: int) -> Array | tuple[Array, Array]:
    return (x, np.ones(x.shape, mask_type)) if output_count > 1 else x


def _infer_dropout(call: Call) -> tuple[Spec, Spec]:
    return like_input(call), Spec(BOOL, call[0].shape)


def _dropout_rows(call: Call) -> Iterable[BatchAxis]:
    training_mode = call.optional(2)
    return first_input(call) if training_mode is None or training_mode.dims == (False,) else []


@op("Dropout", infer=lambda call: [like_input(call)] * 2, rows=_dropout_rows)
def dropout_with_numeric_mask(
    x: Array, /, *, ratio: float = 0.5, is_test: int = 0, output_count: int
) -> Any:
    """Before opset 12 the runtime chooses the mode, and flowrt always chooses inference."""
    return _keep_all(x, x.dtype, output_count)


@op("Dropout", since=10, infer=_infer_dropout, rows=_dropout_rows)
def dropout_for_inference(x: Array, /, *, ratio: float = 0.5, output_count: int) -> Any:
    return _keep_all(x, BOOL, output_count)


@op("Dropout", since=12, infer=_infer_dropout, pure=False, prepared=True, rows=_dropout_rows)
def dropout(
    data: Array | None,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    /,
    *,
    seed: int | None = None,
    output_count: int,
) -> Callable[..., Any]:
    generator = _generator(seed)

    def drop(x: Array, ratio: Array | None = None, training_mode: Array | None = None) -> Any:
        if training_mode is None or not scalar(training_mode, "training_mode"):
            return _keep_all(x, BOOL, output_count)
        share = 0.5 if ratio is None else scalar(ratio, "ratio")
        if not 0 <= share < 1:
            raise ValueError(f"ratio must be in [0, 1), got {share}")
        mask = np.asarray(generator.random_sample(x.shape) >= share)
        return narrow(widen(x) * mask / (1 - share), x.dtype), mask

    return drop

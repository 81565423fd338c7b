"""Scan: a loop over the slices of tensors. In opset 8 it also loops over a batch axis."""

from collections.abc import Sequence

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.ops.common.operands import Item, replaced, zero
from flowrt_kernels.ops.common.shape_rules import normalize_axis
from flowrt_kernels.ops.control.iteration import (
    infer_iterations,
    require_outputs,
    stack,
    stacked_spec,
)
from flowrt_kernels.ops.tensor.rearrange import require_lengths
from flowrt_kernels.registry import Body, Call, op
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec, describe


def _infer_scan(call: Call) -> list[Spec]:
    given = [call[index] for index in range(len(call.inputs))]
    initial, inputs = _divide(given, call.attributes["num_scan_inputs"])
    axes = _each(call.attributes["scan_input_axes"], len(inputs), "scan_input_axes")
    steps, slices = _without_axes(inputs, axes)
    final, scanned = _infer_body(call, initial, slices)
    axes = _each(call.attributes["scan_output_axes"], len(scanned), "scan_output_axes")
    return final + [stacked_spec(s, steps, axis) for s, axis in zip(scanned, axes, strict=True)]


def _infer_body(
    call: Call, initial: Sequence[Spec], slices: Sequence[Spec]
) -> tuple[list[Spec], Sequence[Spec]]:
    def step(state: Sequence[Spec]) -> Sequence[Spec]:
        outputs: list[Spec] = call.attributes["body"](*state, *slices)
        require_outputs(len(outputs), call.output_count, len(state))
        return outputs

    return infer_iterations(step, initial)


def _without_axes(specs: Sequence[Spec], axes: Sequence[int]) -> tuple[Dim, list[Spec]]:
    """The size that these axes share, and the spec of one slice along each."""
    size: Dim = sizes.unknown()
    slices = []
    for spec, given in zip(specs, axes, strict=True):
        if spec.shape is None:
            slices.append(Spec(spec.dtype))
        else:
            axis = normalize_axis(given, len(spec.shape))
            size = size if isinstance(size, int) else spec.shape[axis]
            slices.append(Spec(spec.dtype, replaced(spec.shape, axis)))
    return size, slices


@op("Scan", since=9, infer=_infer_scan)
def scan(
    *given: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    state, inputs = _divide(given, num_scan_inputs)
    axes = _each(scan_input_axes, len(inputs), "scan_input_axes")
    strides = _strides(scan_input_directions, len(inputs), "scan_input_directions")
    inputs = [np.moveaxis(x, a, 0)[::s] for x, a, s in zip(inputs, axes, strides, strict=True)]
    if len(set(map(len, inputs))) > 1:
        raise ValueError(f"scan inputs must be equally long, got {[len(x) for x in inputs]}")
    specs = body.output_specs[len(state) :]
    axes = _each(scan_output_axes, len(specs), "scan_output_axes")
    strides = _strides(scan_output_directions, len(specs), "scan_output_directions")
    rows = []
    for step in range(len(inputs[0])):
        outputs = body(*state, *[x[step, ...] for x in inputs])
        state = outputs[: len(state)]
        rows.append(outputs[len(state) :])
    return *state, *(
        stack([row[index] for row in rows[::stride]], spec, axis)
        for index, (spec, axis, stride) in enumerate(zip(specs, axes, strides, strict=True))
    )


def _infer_batched_scan(call: Call) -> list[Spec]:
    given = [call[index] for index in range(1, len(call.inputs))]
    batch, samples = _without_axes(given, [0] * len(given))
    initial, inputs = _divide(samples, call.attributes["num_scan_inputs"])
    steps, slices = _without_axes(inputs, [0] * len(inputs))
    final, scanned = _infer_body(call, initial, slices)
    specs = [stacked_spec(spec, batch) for spec in final]
    # Any sample may be empty, so these are stacked as if there might be no step.
    for spec in (stacked_spec(spec, 0) for spec in scanned):
        specs.append(Spec(spec.dtype, spec.shape and (batch, steps, *spec.shape[1:])))
    return specs


@op("Scan", since=8, infer=_infer_batched_scan)
def batched_scan(
    sequence_lens: Array | None = None,
    /,
    *given: Array,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Array, ...]:
    """Scan outputs are padded with zeros past each sample's length."""
    initial, inputs = _divide(given, num_scan_inputs)
    leading = inputs[0].shape[:2]
    same_steps = len(leading) == 2 and all(x.shape[:2] == leading for x in inputs)
    if not same_steps or any(x.shape[:1] != leading[:1] for x in initial):
        raise ValueError(
            "inputs must share a batch axis, and scan inputs a sequence axis after it, "
            f"got {', '.join(map(describe, given))}"
        )
    batch, steps = leading
    lengths = np.full(batch, steps) if sequence_lens is None else sequence_lens
    require_lengths(lengths, batch, steps)
    samples = [
        scan(
            *(x[sample, ...] for x in initial),
            *(x[sample, :length] for x in inputs),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        for sample, length in enumerate(lengths.tolist())
    ]
    results = []
    for index, spec in enumerate(body.output_specs):
        parts = [sample[index] for sample in samples]
        if index >= len(initial):
            results.append(_padded_batch(parts, spec, steps))
        else:
            results.append(stack(parts, spec) if parts else initial[index])
    return tuple(results)


def _padded_batch(samples: Sequence[Array], element: Spec, steps: int) -> Array:
    longest = max(samples, key=len, default=stack([], element))
    result = np.full((len(samples), steps, *longest.shape[1:]), zero(longest.dtype))
    for row, sample in zip(result, samples, strict=True):
        if len(sample):
            if sample.shape[1:] != longest.shape[1:]:
                given = f"{describe(sample)} and {describe(longest)}"
                raise ValueError(f"a scan output must have one shape in all samples, got {given}")
            row[: len(sample)] = sample
    return result


def _divide(given: Sequence[Item], num_scan_inputs: int) -> tuple[Sequence[Item], Sequence[Item]]:
    """The initial state, and the scan inputs."""
    if not 1 <= num_scan_inputs <= len(given):
        raise ValueError(f"num_scan_inputs must be from 1 to {len(given)}, got {num_scan_inputs}")
    return given[:-num_scan_inputs], given[-num_scan_inputs:]


def _each(values: Sequence[int], count: int, name: str) -> Sequence[int]:
    if values and len(values) != count:
        raise ValueError(f"{name} must have {count} entries, got {list(values)}")
    return values or [0] * count


def _strides(directions: Sequence[int], count: int, name: str) -> list[int]:
    if not set(directions) <= {0, 1}:
        raise ValueError(f"{name} must hold only 0 and 1, got {list(directions)}")
    return [-1 if backwards else 1 for backwards in _each(directions, count, name)]

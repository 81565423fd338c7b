"""Convolutions and resampling of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import MAX_SIZE, Axis
from flowrt.formats.webnn.datatypes import BYTES, FLOATS
from flowrt.formats.webnn.operation import operation
from flowrt.formats.webnn.ops.checks import (
    Layout,
    checked_axes,
    moved_last,
    require_length,
    require_positive,
    require_rank,
    require_shape,
    to_layout,
)
from flowrt_kernels.dtypes import FLOAT32
from flowrt_kernels.ops.common.elementwise import differ
from flowrt_kernels.sizes import Dim, Shape


@dataclass(frozen=True)
class Window:
    """A window that slides over the height and the width."""

    size: Sequence[Dim]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[int]
    """Top, bottom, left, right. ONNX lists both beginnings first."""

    def __post_init__(self) -> None:
        require_length(2, strides=self.strides, dilations=self.dilations)
        require_length(4, padding=self.pads)
        require_positive(strides=self.strides, dilations=self.dilations, window=self.size)

    @property
    def spans(self) -> list[Dim]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilations, strict=True)]

    @property
    def attributes(self) -> dict[str, Any]:
        pads = (*self.pads[::2], *self.pads[1::2])
        return {"strides": tuple(self.strides), "dilations": tuple(self.dilations), "pads": pads}

    def padding(self, axis: int) -> int:
        return sum(self.pads[2 * axis : 2 * axis + 2])

    def max_offsets(self, image: Shape) -> list[Dim]:
        """How far the window can move along each axis."""
        room = [image[axis] + self.padding(axis) - self.spans[axis] for axis in (0, 1)]
        if any(isinstance(distance, int) and distance < 0 for distance in room):
            raise ValueError(
                f"the window spans {self.spans}, which is larger than the input's "
                f"{list(image)} with its padding"
            )
        return room


def _require_channels(x: Term, wanted: Dim, filters: Dim, groups: int) -> None:
    if groups == 0 or differ(filters % groups, 0):
        raise ValueError(f"groups must divide the filter's {filters} channels, got {groups}")
    if differ(x.shape[1], wanted):
        raise ValueError(
            f"the input has {x.shape[1]} channels, but with groups={groups} the filter "
            f"takes {wanted} input channels"
        )


@operation(FLOATS)
def conv2d(
    input: Term,
    filter: Term,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    groups: int = 1,
    input_layout: Layout = "nchw",
    filter_layout: Literal["oihw", "hwio", "ohwi", "ihwo"] = "oihw",
    bias: Term | None = None,
) -> Term:
    require_rank(4, input=input, filter=filter)
    x, w = to_layout(input, input_layout, "nchw"), to_layout(filter, filter_layout, "oihw")
    window = Window(w.shape[2:], strides, dilations, pads)
    window.max_offsets(x.shape[2:])
    _require_channels(x, w.shape[1] * groups, w.shape[0], groups)
    require_shape(w.shape[:1], bias=bias)
    y = x.apply("Conv", w, bias, group=groups, **window.attributes)
    return to_layout(y, "nchw", input_layout)


@operation(FLOATS)
def conv_transpose2d(
    input: Term,
    filter: Term,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    pads: Sequence[int] = (0, 0, 0, 0),
    output_padding: Sequence[int] = (0, 0),
    output_sizes: Sequence[int] | None = None,
    groups: int = 1,
    input_layout: Layout = "nchw",
    filter_layout: Literal["iohw", "hwoi", "ohwi"] = "iohw",
    bias: Term | None = None,
) -> Term:
    require_rank(4, input=input, filter=filter)
    require_length(2, output_padding=output_padding, output_sizes=output_sizes)
    x, w = to_layout(input, input_layout, "nchw"), to_layout(filter, filter_layout, "iohw")
    window = Window(w.shape[2:], strides, dilations, pads)
    _require_channels(x, w.shape[0], w.shape[0], groups)
    require_shape([w.shape[1] * groups], bias=bias)
    extra = _output_padding(x.shape[2:], window, output_padding, output_sizes)
    y = x.apply("ConvTranspose", w, bias, group=groups, output_padding=extra, **window.attributes)
    return to_layout(y, "nchw", input_layout)


def _output_padding(
    image: Shape, window: Window, given: Sequence[int], wanted: Sequence[int] | None
) -> tuple[Dim, ...]:
    strides = window.strides
    least = [(image[i] - 1) * strides[i] + window.spans[i] - window.padding(i) for i in (0, 1)]
    extra = tuple(given) if wanted is None else (wanted[0] - least[0], wanted[1] - least[1])
    if not all(isinstance(n, int) and 0 <= n < s for n, s in zip(extra, strides, strict=True)):
        fault = "output_padding" if wanted is None else f"output_sizes {list(wanted)} less {least}"
        raise ValueError(f"{fault} must be from 0 to below the strides {list(strides)}")
    require_positive(**{"the output's sizes": [least[0] + extra[0], least[1] + extra[1]]})
    return extra


@operation(FLOATS + BYTES)
def resample2d(
    input: Term,
    sizes: Sequence[int] | None = None,
    scales: Sequence[float] = (1.0, 1.0),
    mode: Literal["nearest-neighbor", "linear"] = "nearest-neighbor",
    axes: Sequence[Axis] | None = None,
) -> Term:
    require_rank(4, input=input)
    require_length(2, sizes=sizes, scales=scales, axes=axes or None)
    require_positive(sizes=sizes, scales=scales)
    x, back = moved_last(input, checked_axes(axes or (2, 3), 4))
    target: Sequence[Dim] = sizes or [*map(_scaled, x.shape[2:], scales)]
    require_positive(**{"the output's sizes": target})
    how = {"mode": "linear" if mode == "linear" else "nearest"}
    y = x.cast(FLOAT32).apply(
        "Resize", None, None, x.assembly.sizes([*x.shape[:2], *target]), **how
    )
    rounded = y.apply("Round") if x.dtype in BYTES else y
    return rounded.cast(x.dtype).transposed(back)


def _scaled(size: Dim, scale: float) -> Dim:
    if scale > MAX_SIZE:
        raise ValueError(f"a scale of {scale} makes a size past the limit of {MAX_SIZE:,}")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    numerator, denominator = float(np.float32(scale)).as_integer_ratio()
    return size * numerator // denominator

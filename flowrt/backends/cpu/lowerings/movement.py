"""Operators that move elements without changing them. Most only make a view.

The NumPy kernels work out the resulting shapes, on stand-ins that hold no data.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from flowrt.backends.cpu.lowerings.concat_in_place import as_channel_concat
from flowrt.backends.cpu.lowerings.registry import Lowered, Site, lowering
from flowrt.backends.cpu.runtime.shape_only import shape_only_array
from flowrt_kernels.dtypes import INT64, STRING, Array, DType
from flowrt_kernels.registry import Operator
from flowrt_kernels.simd.kernels.movement import copy, gather
from flowrt_kernels.simd.kernels.movement.concat import concatenate
from flowrt_kernels.simd.kernels.movement.pad import pad
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

_Finish = Callable[[Tape, View, Any], View | list[View]]

_PAD_MODES = ("constant", "edge", "reflect", "wrap")
_ZERO = np.zeros((), np.float32)


def _is_plain_data(site: Site, index: int = 0) -> bool:
    dtype = site.spec(index).dtype
    return dtype is not None and dtype != STRING


def _view(site: Site, finish: _Finish, wrap: Callable[[View], Any]) -> Lowered | None:
    node = site.node
    if not _is_plain_data(site):
        return None
    kernel = node.operator.bind(node.attributes, len(node.outputs), list)

    def launch(tape: Tape, x: View, *parameters: Array | None) -> View | list[View]:
        return finish(tape, x, kernel(wrap(x), *parameters))

    return Lowered(launch, node.inputs[:1], node.inputs[1:], free=True)


def _shape_only(x: View) -> Array:
    return shape_only_array(x.shape)


@lowering("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(site: Site) -> Lowered | None:
    node = site.node
    attributes = tuple(node.attributes.items())

    def launch(tape: Tape, x: View, given: Array | None = None) -> View:
        stored = None if given is None else (given.dtype, given.shape, given.tobytes())
        return copy.reshape(tape, x, _new_shape(node.operator, attributes, x.shape, stored))

    usable = _is_plain_data(site)
    return Lowered(launch, node.inputs[:1], node.inputs[1:], free=True) if usable else None


@lru_cache(maxsize=256)
def _new_shape(
    operator: Operator,
    attributes: tuple[tuple[str, Any], ...],
    shape: Shape,
    stored: tuple[DType, Shape, bytes] | None,
) -> Shape:
    """Remembered, because each layer of a model asks the same."""
    given = [np.frombuffer(stored[2], stored[0]).reshape(stored[1])] if stored else []
    return tuple(operator.bind(dict(attributes), 1, list)(shape_only_array(shape), *given).shape)


@lowering("Expand")
def expand(site: Site) -> Lowered | None:
    return _view(site, lambda tape, x, result: x.broadcast_to(result.shape), _shape_only)


@lowering("Split")
def split(site: Site) -> Lowered | None:
    axis = site.node.attribute("axis")
    return _view(
        site, lambda tape, x, parts: x.split(axis, [p.shape[axis] for p in parts]), _shape_only
    )


class _Sliceable:
    """A view, as far as the Slice kernel looks at an array."""

    def __init__(self, view: View) -> None:
        self.view, self.shape, self.ndim = view, view.shape, view.ndim

    def __getitem__(self, index: tuple[slice, ...]) -> "_Sliceable":
        view = self.view
        for axis, part in enumerate(index):
            if part.step is not None:
                view = view.slice(axis, part.start, part.stop, part.step)
        return _Sliceable(view)


@lowering("Slice")
def slice_(site: Site) -> Lowered | None:
    return _view(site, lambda tape, x, result: result.view, _Sliceable)


@lowering("Transpose")
def transpose(site: Site) -> Lowered | None:
    perm = site.node.attribute("perm")

    def launch(tape: Tape, x: View) -> View:
        if perm is None:
            return x.transpose(range(x.ndim)[::-1])
        return x.transpose(perm if min(perm, default=0) >= 0 else [*map(x.axis, perm)])

    return Lowered(launch, site.inputs(0), free=True) if _is_plain_data(site) else None


@lowering("Concat")
def concat(site: Site) -> Lowered | None:
    axis = site.node.attribute("axis")
    if not _is_plain_data(site):
        return None
    planned = as_channel_concat(site.graph, site.node)
    return Lowered(
        lambda tape, *parts: concatenate(tape, parts, axis, planned),
        site.node.inputs,
        free=True,
        kind=None if planned else site.kind,
    )


@lowering("Gather")
def take(site: Site) -> Lowered | None:
    axis, index = site.node.attribute("axis"), site.spec(1).constant
    if not _is_plain_data(site):
        return None
    if index is not None and index.ndim == 0 and index.dtype.kind == "i":
        return Lowered(
            lambda tape, x: gather.select(x, axis, int(index)), site.inputs(0), free=True
        )
    if site.spec(1).dtype != INT64:
        return None
    return Lowered(lambda tape, x, i: gather.gather(tape, x, i, axis), site.inputs(0, 1), free=True)


@lowering("GatherElements")
def take_elements(site: Site) -> Lowered | None:
    if not _is_plain_data(site) or site.spec(1).dtype != INT64:
        return None
    launch = partial(gather.gather_elements, axis=site.node.attribute("axis"))
    return Lowered(launch, site.inputs(0, 1), free=True)


@lowering("Pad")
def padding(site: Site) -> Lowered | None:
    node, rank, mode = site.node, site.spec(0).rank, site.node.attribute("mode")
    if node.operator.since < 11 or rank is None or not site.is_float32(0, 2) or node.input(3):
        return None
    pads = site.spec(1).constant
    if pads is None or pads.shape != (2 * rank,) or (pads < 0).any() or mode not in _PAD_MODES:
        return None
    if node.input(2) and site.spec(2).size != 1:
        return None
    borders = list(zip(pads[:rank].tolist(), pads[rank:].tolist(), strict=True))

    def launch(tape: Tape, x: View, value: View | None) -> View:
        fill = tape.constant(_ZERO) if value is None else copy.reshape(tape, value, ())
        return pad(tape, x, borders, mode, fill)

    return Lowered(launch, site.inputs(0, 2), free=True)


@lowering("DepthToSpace")
def depth_to_space(site: Site) -> Lowered | None:
    side, mode = site.node.attribute("blocksize"), site.node.attribute("mode")
    if not _is_plain_data(site) or side < 1 or mode not in ("DCR", "CRD") or site.spec(0).rank != 4:
        return None

    def launch(tape: Tape, x: View) -> View:
        batch, channels, height, width = x.shape
        depth = channels // side**2
        parts = (side, side, depth) if mode == "DCR" else (depth, side, side)
        blocks = copy.reshape(tape, x, (batch, *parts, height, width))
        pixels = blocks.transpose((0, 4, 1, 5, 2, 3) if mode == "DCR" else (0, 4, 2, 5, 3, 1))
        grown = copy.reshape(tape, pixels, (batch, height * side, width * side, depth))
        return grown.transpose((0, 3, 1, 2))

    return Lowered(launch, site.inputs(0), free=True)

"""Operators that move elements without changing them. Most only make a view.

The NumPy kernels work out the resulting shapes, on arrays that hold no data.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from operator import mul
from typing import Any

import numpy as np

from flowrt.backends.cpu.lowerings.concat_in_place import as_channel_concat
from flowrt.backends.cpu.lowerings.matrices import tied_table
from flowrt.backends.cpu.lowerings.registry import Lowered, Refusal, Site, lowering
from flowrt.backends.cpu.runtime.shape_only import shape_only_array
from flowrt_kernels.dtypes import FLOAT32, INT64, STRING, Array, DType
from flowrt_kernels.ops.internal.fused import Term
from flowrt_kernels.ops.tensor.slicing import tile_counts
from flowrt_kernels.registry import Operator
from flowrt_kernels.simd.kernels.movement import copy, gather
from flowrt_kernels.simd.kernels.movement.concat import concatenate
from flowrt_kernels.simd.kernels.movement.pad import pad
from flowrt_kernels.simd.kernels.pointwise import elementwise
from flowrt_kernels.simd.kernels.pointwise.formula import assemble
from flowrt_kernels.simd.kernels.products.large import gather_columns
from flowrt_kernels.simd.kernels.products.storage import LEAST_NARROWED, narrowest
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import Shape, View

_Finish = Callable[[Tape, View, Any], View | list[View]]

_PAD_MODES = ("constant", "edge", "reflect", "wrap")


def _require_numbers(site: Site) -> None:
    dtype = site.spec(0).dtype
    site.require(dtype is not None, "its input is not known to be a tensor of one type")
    site.require(dtype != STRING, "its input is text")


def _require_indices(site: Site) -> None:
    site.require(site.spec(1).dtype in (np.int32, INT64), "its indices are not int32 or int64")


def _view(site: Site, finish: _Finish, wrap: Callable[[View], Any]) -> Lowered:
    """The NumPy kernel runs on `wrap(x)`, and `finish` turns its result into views of `x`."""
    node = site.node
    _require_numbers(site)
    kernel = node.operator.bind(node.attributes, len(node.outputs), list)

    def launch(tape: Tape, x: View, *parameters: Array | None) -> View | list[View]:
        return finish(tape, x, kernel(wrap(x), *parameters))

    return Lowered(launch, node.inputs[:1], node.inputs[1:], free=True)


def _shape_only(x: View) -> Array:
    return shape_only_array(x.shape)


@lowering("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(site: Site) -> Lowered:
    node = site.node
    _require_numbers(site)
    attributes = tuple(node.attributes.items())

    def launch(tape: Tape, x: View, given: Array | None = None) -> View:
        stored = None if given is None else (given.dtype, given.shape, given.tobytes())
        return copy.reshape(tape, x, _new_shape(node.operator, attributes, x.shape, stored))

    return Lowered(launch, node.inputs[:1], node.inputs[1:], free=True)


@lru_cache(maxsize=256)
def _new_shape(
    operator: Operator,
    attributes: tuple[tuple[str, Any], ...],
    shape: Shape,
    stored: tuple[DType, Shape, bytes] | None,
) -> Shape:
    """Cached, because each layer of a model asks the same. `stored` is the second input."""
    given = [np.frombuffer(stored[2], stored[0]).reshape(stored[1])] if stored else []
    return tuple(operator.bind(dict(attributes), 1, list)(shape_only_array(shape), *given).shape)


@lowering("Expand")
def expand(site: Site) -> Lowered:
    return _view(site, lambda tape, x, result: x.broadcast_to(result.shape), _shape_only)


@lowering("Tile")
def tile(site: Site) -> Lowered:
    _require_numbers(site)
    site.require(site.node.operator.since >= 6, "the vector kernel takes Tile from opset 6 on")

    def launch(tape: Tape, x: View, repeats: Array) -> View:
        counts = tile_counts(repeats, x.ndim)
        shape = [size for pair in zip(counts, x.shape, strict=True) for size in pair]
        copies = x.restrided(tuple(shape), tuple([s for step in x.strides for s in (0, step)]))
        return copy.reshape(tape, copies, tuple(map(mul, counts, x.shape)))

    return Lowered(launch, site.inputs(0), site.inputs(1), free=True)


@lowering("Split")
def split(site: Site) -> Lowered:
    axis = site.node.attribute("axis")
    return _view(
        site, lambda tape, x, parts: x.split(axis, [p.shape[axis] for p in parts]), _shape_only
    )


class _Sliceable:
    """Wraps a view in the few parts of an array that NumPy's Slice kernel uses."""

    def __init__(self, view: View) -> None:
        self.view, self.shape, self.ndim = view, view.shape, view.ndim

    def __getitem__(self, index: tuple[slice, ...]) -> "_Sliceable":
        view = self.view
        for axis, part in enumerate(index):
            if part.step is not None:
                view = view.slice(axis, part.start, part.stop, part.step)
        return _Sliceable(view)


@lowering("Slice")
def slice_(site: Site) -> Lowered:
    return _view(site, lambda tape, x, result: result.view, _Sliceable)


@lowering("Transpose")
def transpose(site: Site) -> Lowered:
    _require_numbers(site)
    perm = site.node.attribute("perm")

    def launch(tape: Tape, x: View) -> View:
        if perm is None:
            return x.transpose(range(x.ndim)[::-1])
        return x.transpose(perm if min(perm, default=0) >= 0 else [*map(x.axis, perm)])

    return Lowered(launch, site.inputs(0), free=True)


@lowering("Concat")
def concat(site: Site) -> Lowered:
    axis = site.node.attribute("axis")
    _require_numbers(site)
    planned = as_channel_concat(site.graph, site.node)
    return Lowered(
        lambda tape, *parts: concatenate(tape, parts, axis, planned),
        site.node.inputs,
        free=True,
        kind=None if planned else site.kind,
    )


@lowering("Gather")
def take(site: Site) -> Lowered:
    axis, index = site.node.attribute("axis"), site.spec(1).constant
    _require_numbers(site)
    if index is not None and index.ndim == 0 and index.dtype.kind == "i":
        return Lowered(
            lambda tape, x: gather.select(x, axis, int(index)), site.inputs(0), free=True
        )
    _require_indices(site)
    if axis in (0, -2) and (tied := tied_table(site)):
        return Lowered(
            lambda tape, i: gather_columns(tape, tied, gather.as_int64(tape, i)), site.inputs(1)
        )
    if (table := _narrow_table(site)) is not None:
        widen = assemble([Term("ToFloat", (0,))], [table.dtype])

        def launch(tape: Tape, indices: View) -> View:
            rows = gather.gather(tape, tape.constant(table), indices, axis)
            return elementwise.evaluate(tape, widen, [rows])

        return Lowered(launch, site.inputs(1), held=[table])
    return Lowered(lambda tape, x, i: gather.gather(tape, x, i, axis), site.inputs(0, 1), free=True)


def _narrow_table(site: Site) -> Array | None:
    """The first input in 16 bits, if it was computed from such a constant, as by a Cast."""
    weight = site.weight(0)
    if (
        weight is None
        or not weight.steps
        or weight.dtype != FLOAT32
        or weight.size < LEAST_NARROWED
    ):
        return None
    return site.weights.form(weight, "narrow", lambda w: None if (t := narrowest(w)) is w else t)


@lowering("GatherElements")
def take_elements(site: Site) -> Lowered:
    _require_numbers(site)
    _require_indices(site)
    launch = partial(gather.gather_elements, axis=site.node.attribute("axis"))
    return Lowered(launch, site.inputs(0, 1), free=True)


@lowering("Pad")
def padding(site: Site) -> Lowered:
    node, rank, mode = site.node, site.rank(0), site.node.attribute("mode")
    site.require(node.operator.since >= 11, "the vector kernel takes Pad from opset 11 on")
    _require_numbers(site)
    zero = np.zeros((), site.spec(0).dtype)
    site.require_type(zero.dtype, 2)
    site.require(not node.input(3), "it names the axes to pad")
    if (pads := site.spec(1).constant) is None:
        raise Refusal("its pads are not constant")
    site.require(pads.shape == (2 * rank,) and mode in _PAD_MODES, "its pads or mode are not valid")
    site.require((pads >= 0).all(), "it has negative pads")
    site.require(not node.input(2) or site.spec(2).size == 1, "its fill value is not one number")
    borders = list(zip(pads[:rank].tolist(), pads[rank:].tolist(), strict=True))

    def launch(tape: Tape, x: View, value: View | None) -> View:
        fill = tape.constant(zero) if value is None else copy.reshape(tape, value, ())
        return pad(tape, x, borders, mode, fill)

    return Lowered(launch, site.inputs(0, 2), free=True)


@lowering("DepthToSpace")
def depth_to_space(site: Site) -> Lowered:
    side, mode = site.node.attribute("blocksize"), site.node.attribute("mode")
    _require_numbers(site)
    valid = side >= 1 and mode in ("DCR", "CRD") and site.rank(0) == 4
    site.require(valid, "its blocksize, mode or rank is not valid")

    def launch(tape: Tape, x: View) -> View:
        batch, channels, height, width = x.shape
        depth = channels // side**2
        parts = (side, side, depth) if mode == "DCR" else (depth, side, side)
        blocks = copy.reshape(tape, x, (batch, *parts, height, width))
        pixels = blocks.transpose((0, 4, 1, 5, 2, 3) if mode == "DCR" else (0, 4, 2, 5, 3, 1))
        grown = copy.reshape(tape, pixels, (batch, height * side, width * side, depth))
        return grown.transpose((0, 3, 1, 2))

    return Lowered(launch, site.inputs(0), free=True)

"""Check a call's feeds against the model's inputs, and put them in the form that kernels take."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from flowrt.api.ort_value import OrtValue, dlpack_device
from flowrt.device.tensors import DeviceTensor
from flowrt.errors import InvalidArgument, MissingInput
from flowrt.graph.model import Model
from flowrt.partition.variant import Variant
from flowrt_kernels import sizes
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.dtypes import STRING, Array, DType, display_name
from flowrt_kernels.sizes import Size
from flowrt_kernels.specs import Spec, Value, describe, read_only

USUAL = Variant()
_SHAPES_REMEMBERED = 256

Shapes = Mapping[str, tuple[int, ...]]


class FeedChecker:
    def __init__(self, model: Model) -> None:
        self._declared = model.inputs
        self._defaults = frozenset(model.defaults)
        self._scalars = {name for name, spec in model.inputs.items() if spec.shape == ()}
        self._absent = {
            name: None
            for name, spec in model.inputs.items()
            if spec.kind == "optional" and name not in model.defaults
        }
        self._required = model.inputs.keys() - self._defaults - self._absent.keys()
        numbers: dict[object, int] = {}
        self._declarations = {
            name: numbers.setdefault(
                (spec.shape, spec.element and spec.element.shape), len(numbers)
            )
            for name, spec in model.inputs.items()
        }
        self._seen = BoundedCache[Variant](_SHAPES_REMEMBERED)

    def check(
        self, feeds: Mapping[str, Any], devices: Collection[str] = ()
    ) -> tuple[dict[str, Value], Variant]:
        """Read-only values for all inputs, and the variant of the model that suits them.

        A tensor on one of `devices` stays there. One on any other is copied to the host.
        """
        self.check_names(feeds)
        values = {
            name: _clean(name, self._declared[name], feed, devices)
            for name, feed in feeds.items()
            if name in self._declared
        }
        shapes = tuple([(name, getattr(value, "shape", None)) for name, value in values.items()])
        variant = self._seen.peek(shapes)
        if variant is None:
            variant = self.variant_for(values, {n: s for n, s in shapes if s is not None})
            self._seen.put(shapes, variant)
        return self._absent | values if self._absent else values, variant

    def values(self, feeds: Mapping[str, Any]) -> dict[str, Value]:
        return self.check(feeds)[0]

    def shapes(self, feeds: Mapping[str, Any]) -> Shapes:
        """The shapes of some of the inputs, given as arrays or as tuples of sizes."""
        if feeds.keys() - self._declared.keys():
            self.check_names(dict.fromkeys(self._required) | dict(feeds))
        shapes = {}
        for name, feed in feeds.items():
            declared = self._declared.get(name)
            if declared is None or declared.kind != "tensor":
                continue
            if _is_shape(feed, declared):
                shapes[name] = tuple(map(int, feed))
            else:
                shapes[name] = _tensor(name, declared.dtype, feed).shape
        return shapes

    def check_names(self, feeds: Mapping[str, Any]) -> None:
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise TypeError(f"feeds must map input names to arrays, got {type(feeds).__name__}")
        if self._required <= feeds.keys() <= self._declared.keys():
            return
        wanted = [name for name in self._declared if name not in self._defaults]
        known = f"the model's inputs are {_listed(wanted)}"
        missing = [name for name in wanted if name in self._required and name not in feeds]
        # Callers pass None for inputs that only some models have, and ONNX Runtime lets them.
        unknown = [name for name in feeds if name not in self._declared and feeds[name] is not None]
        if not missing and not unknown:
            return
        faults = [f"no input is named {_listed(unknown)}"] if unknown else []
        if missing:
            faults.append(f"nothing was fed for {_listed(missing)}")
        raise (MissingInput if missing else InvalidArgument)("; ".join([*faults, known]))

    def variant_for(self, names: Collection[str], shapes: Shapes) -> Variant:
        # Inputs that are declared and fed alike, as a decoder's many caches are, are checked once.
        distinct: dict[tuple[int, tuple[int, ...]], str] = {}
        for name, shape in shapes.items():
            distinct.setdefault((self._declarations[name], shape), name)
        typical = {name: shape for (_, shape), name in distinct.items()}
        for name, shape in typical.items():
            declared = self._declared[name]
            _check_shape(name, declared.element or declared, shape)
        variant = Variant(
            overridden=self._defaults.intersection(names),
            empty=any(0 in shape for shape in shapes.values()),
            untied=self.disagreement(typical) is not None,
            unshaped=frozenset(n for n in self._scalars.intersection(names) if shapes.get(n) != ()),
        )
        return USUAL if variant == USUAL else variant

    def disagreement(self, shapes: Shapes) -> str | None:
        """Where two sizes that share a name were fed different values."""
        first: dict[Size, tuple[str, int]] = {}
        for name, shape in shapes.items():
            for dim, size in zip(self._declared[name].shape or (), shape, strict=False):
                if isinstance(dim, Size) and not sizes.is_unknown(dim):
                    other, other_size = first.setdefault(dim, (name, size))
                    if size != other_size:
                        return f"{dim} is {other_size} in input {other!r} but {size} in {name!r}"
        return None


def _is_shape(feed: Any, declared: Spec) -> bool:
    """A tuple of sizes is a shape. So is a list of them, unless it could be the input's values."""
    spelled = isinstance(feed, tuple) or (isinstance(feed, list) and declared.rank != 1)
    return spelled and all(isinstance(size, int | np.integer) and size >= 0 for size in feed)


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _check_shape(name: str, declared: Spec, shape: tuple[int, ...]) -> None:
    # As in ONNX Runtime, a scalar takes any shape: many models declare one to mean "not known".
    if not declared.shape:
        return
    given = f"it is declared {declared}, and got shape {list(shape)}"
    if len(shape) != len(declared.shape):
        raise InvalidArgument(
            f"input {name!r} must have rank {len(declared.shape)}, not {len(shape)}: {given}"
        )
    for axis, (dim, size) in enumerate(zip(declared.shape, shape, strict=True)):
        if isinstance(dim, int) and dim != size:
            raise InvalidArgument(
                f"input {name!r} must have size {dim} on axis {axis}, not {size}: {given}"
            )


def _clean(name: str, declared: Spec, feed: Any, devices: Collection[str] = ()) -> Value:
    if type(feed) is OrtValue:
        feed = feed._value
    elif (
        type(feed) is not np.ndarray and not isinstance(feed, DeviceTensor) and dlpack_device(feed)
    ):
        feed = OrtValue.from_dlpack(feed)._value
    if declared.kind == "tensor":
        stays = devices and isinstance(feed, DeviceTensor) and feed.device in devices
        if stays and feed.dtype == declared.dtype:
            return feed
        return read_only(_tensor(name, declared.dtype, feed))
    element = declared.element or Spec()
    if declared.kind == "optional":
        return None if feed is None else _clean(name, element, feed)
    if declared.kind == "sequence" and isinstance(feed, list | tuple):
        return [_clean(name, element, item) for item in feed]
    if declared.kind == "map" and isinstance(feed, list) and len(feed) == 1:
        feed = feed[0]
    if declared.kind == "map" and isinstance(feed, Mapping):
        keys = _tensor(name, declared.key, list(feed.keys())).tolist()
        values = _tensor(name, element.dtype, list(feed.values())).tolist()
        return dict(zip(keys, values, strict=True))
    raise InvalidArgument(f"input {name!r} must be a {declared}, got {describe(feed)}")


def _tensor(name: str, dtype: DType | None, feed: Any) -> Array:
    """Plain Python values take the declared type. Arrays must already have it."""
    if type(feed) is np.ndarray and feed.dtype == dtype != STRING and feed.flags.aligned:
        return feed
    if hasattr(feed, "__array__"):
        array = np.asarray(feed)
    elif isinstance(feed, list | tuple | int | float | str):
        try:
            array = np.array(feed, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(f"input {name!r} is not a tensor of {dtype}: {error}") from error
    else:
        raise InvalidArgument(f"input {name!r} must be an array, got {describe(feed)}")
    if dtype == STRING and array.dtype.kind in "OUST":
        return _strings(name, array)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if dtype is not None and native != dtype:
        raise InvalidArgument(
            f"input {name!r} must be {display_name(dtype)}, got {array.dtype.name}; "
            f"convert it with .astype({'str' if dtype == STRING else repr(dtype.name)})"
        )
    return np.require(array, native, "A")


def _strings(name: str, array: Array) -> Array:
    try:
        texts = [v.decode() if isinstance(v, bytes) else str(v) for v in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"input {name!r} holds bytes that are not UTF-8: {error}") from error
    return np.array(texts, STRING).reshape(array.shape)

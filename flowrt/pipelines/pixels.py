"""The step before an image model: resize, crop and scale as its folder says."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrt.errors import InvalidArgument
from flowrt.pipelines.folder import ModelFolder, setting
from flowrt.pipelines.images import check_size, pillow
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import Spec

if TYPE_CHECKING:
    from PIL.Image import Image

_FILE = "preprocessor_config.json"
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # Pillow's numbers
_BILINEAR, _BICUBIC = map(_FILTERS.index, ("bilinear", "bicubic"))
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_COMMON = {
    "do_resize": True,
    "size": 224,
    "resample": _BILINEAR,
    "crop_pct": None,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "rescale_offset": False,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "include_top": False,
    "do_flip_channel_order": False,
}
_CROPPED = {"do_center_crop": True, "resample": _BICUBIC}
# Older files leave out what their class in transformers takes for granted.
_FAMILIES: dict[str, dict[str, Any]] = {
    "vit": {},
    "siglip": {"resample": _BICUBIC},
    "deit": _CROPPED | {"size": 256},
    "beit": _CROPPED | {"size": 256},
    "clip": _CROPPED | _CLIP,
    "chineseclip": _CROPPED | _CLIP,
    "bit": _CROPPED | _CLIP,
    "convnext": {"size": 384, "crop_pct": 224 / 256},
    "levit": _CROPPED | _IMAGENET | {"crop_pct": 224 / 256},
    "poolformer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "mobilenetv1": {"size": 256, "do_center_crop": True},
    "mobilenetv2": {"size": 256, "do_center_crop": True},
    "mobilevit": {"do_center_crop": True, "crop_size": 256}
    | {"do_normalize": False, "do_flip_channel_order": True},
    "efficientnet": {"size": 346, "resample": 0, "crop_size": 289, "include_top": True},
    "segformer": _IMAGENET | {"size": 512},
}
# For these a plain number as `size` is a square. For the others it is the shortest edge.
_SQUARE = ("", "vit", "siglip", "deit", "beit", "efficientnet", "segformer")


class PixelInputs:
    """`given` overrides the file's keys. `defaults` gets what the folder left open."""

    def __init__(
        self, folder: ModelFolder, spec: Spec, given: Mapping[str, Any], defaults: list[str]
    ) -> None:
        pillow()
        if not isinstance(given, Mapping) or given.keys() - _COMMON.keys():
            raise InvalidArgument(f"preprocessor takes {', '.join(_COMMON)}; got {given!r}")
        shape = spec.shape or (None,) * 4
        self._channels_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
        self._is_grey = shape[3 if self._channels_last else 1] == 1
        self._dtype = spec.dtype or np.dtype(np.float32)
        saved = {key: value for key, value in folder.json(_FILE).items() if value is not None}
        family = _family(saved)
        timm = setting(folder.json("config.json"), "pretrained_cfg", dict, "config.json")
        # The recipes that are not transformers' crop as torchvision does.
        self._round: Callable[[float], int] = math.floor if saved else round
        if not saved and timm:
            saved = _from_timm(timm, defaults)
        elif not saved:
            saved = _usual(shape[1:3] if self._channels_last else shape[2:], self._dtype, given)
            if shown := {key: value for key, value in saved.items() if key not in given}:
                defaults.append(f"preprocessor={shown}")
        elif family and family not in _FAMILIES:
            defaults.append(f"the usual resizing and scaling in place of {family}'s own")
        self._configure(_COMMON | _FAMILIES.get(family, {}) | saved | dict(given), family)

    def _configure(self, config: Mapping[str, Any], family: str) -> None:
        def does(key: str) -> bool:
            return bool(setting(config, key, bool, _FILE))

        size = _size(config, "size", family in _SQUARE) if does("do_resize") else None
        self._crop = _square(_size(config, "crop_size", True)) if does("do_center_crop") else None
        share = setting(config, "crop_pct", float, _FILE)
        if share is not None and not 0.1 <= share <= 1:
            raise InvalidArgument(f"'crop_pct' in {_FILE} must be from 0.1 to 1, got {share}")
        if family == "convnext" and isinstance(size, int) and size >= 384:
            size = _square(size)
        elif share and size:
            if family == "convnext" or not self._crop:
                self._crop = _square(size)
            width, height = _square(size)
            scaled = int(width / share), int(height / share)
            size = scaled[0] if width == height else scaled
        self._size = size
        self._resample = setting(config, "resample", int, _FILE)
        if self._resample not in range(len(_FILTERS)):
            raise InvalidArgument(f"'resample' in {_FILE} must be one of Pillow's filters, 0 to 5")
        # All the scaling comes down to one product and one sum.
        scale, shift = 1.0, 0.0
        if does("do_rescale"):
            scale = setting(config, "rescale_factor", float, _FILE) or 1.0
            shift = -1.0 if does("rescale_offset") else 0.0
        mean, deviation = (self._per_channel(config, key) for key in ("image_mean", "image_std"))
        if not deviation.all():
            raise InvalidArgument(f"'image_std' in {_FILE} has a zero")
        divisor = deviation ** (does("do_normalize") + does("include_top"))
        self._scale = (scale / divisor).astype(np.float32)
        self._shift = ((shift - mean * does("do_normalize")) / divisor).astype(np.float32)
        self._is_bgr = does("do_flip_channel_order")

    def _per_channel(self, config: Mapping[str, Any], key: str) -> Array:
        try:
            values = np.broadcast_to(np.array(config[key], np.float64), 3)
        except (ValueError, TypeError):
            raise InvalidArgument(f"{key!r} in {_FILE} must be one number or three") from None
        return values[: 1 if self._is_grey else 3, None, None]

    def __call__(self, image: Image) -> Array:
        if self._size:
            size = (
                self._size if isinstance(self._size, tuple) else _keeping_shape(image, self._size)
            )
            check_size(size, f"resized from {image.width:,} by {image.height:,}, the image")
            image = image.resize(size, self._resample)
        if self._crop:
            sides = zip(image.size, self._crop, strict=True)
            left, top = (self._round((whole - kept) / 2) for whole, kept in sides)
            image = image.crop((left, top, left + self._crop[0], top + self._crop[1]))
        values = np.asarray(image.convert("L") if self._is_grey else image)
        planes = np.atleast_3d(values).transpose(2, 0, 1)
        pixels: Array = np.ascontiguousarray(planes) * self._scale + self._shift
        pixels = pixels[::-1] if self._is_bgr else pixels
        pixels = pixels.transpose(1, 2, 0) if self._channels_last else pixels
        return pixels.astype(self._dtype, copy=False)


def _family(saved: Mapping[str, Any]) -> str:
    name = str(saved.get("image_processor_type") or saved.get("feature_extractor_type") or "")
    return name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor").lower()


def _usual(sides: Any, dtype: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe of most ImageNet models, at the size that the model states."""
    height, width = (side if isinstance(side, int) else 224 for side in sides)
    usual: dict[str, Any] = {"size": {"height": height, "width": width}}
    if not given.keys() & {"size", "crop_size", "do_center_crop"}:
        usual["crop_pct"] = 224 / 256
    if dtype.kind in "iu":
        return usual | {"do_rescale": False, "do_normalize": False}
    return usual | _IMAGENET


def _from_timm(config: Mapping[str, Any], defaults: list[str]) -> dict[str, Any]:
    """timm keeps its recipe in config.json, under other names."""
    share = setting(config, "crop_pct", float, "config.json") or 224 / 256
    mode, interpolation = config.get("crop_mode", "center"), config.get("interpolation", "bicubic")
    match config.get("input_size"):
        case [_, int(height), int(width)] if interpolation in _FILTERS and 0.1 <= share <= 2:
            size = {"height": int(height / share), "width": int(width / share)}
        case _:
            raise InvalidArgument(
                "'pretrained_cfg' in config.json needs an input_size of three numbers, a crop_pct "
                f"from 0.1 to 2, and an interpolation among {', '.join(_FILTERS)}"
            )
    if mode == "center" and height == width:
        size = {"shortest_edge": size["height"]}
    elif mode != "squash":
        defaults.append(f"a plain resize and crop in place of timm's {mode!r}")
    recipe = {"size": size, "resample": _FILTERS.index(interpolation), "do_center_crop": True}
    scaling = {f"image_{key}": config[key] for key in ("mean", "std") if key in config}
    return recipe | {"crop_size": [height, width]} | _IMAGENET | scaling


def _size(config: Mapping[str, Any], key: str, is_square: bool) -> int | tuple[int, int]:
    """The shortest edge, or the width and the height."""
    size: int | tuple[int, int] = 0
    match config[key]:
        case int(side):
            size = _square(side) if is_square else side
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            size = width, height
        case {"shortest_edge": int(side), **others} if not any(others.values()):
            size = side
    if min(_square(size)) < 1:
        raise InvalidArgument(
            f"{key!r} in {_FILE} must be a number, a shortest_edge, or a height and a width; "
            f"got {config[key]!r}"
        )
    check_size(_square(size), f"{key!r} in {_FILE}")
    return size


def _square(size: int | tuple[int, int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def _keeping_shape(image: Image, shortest: int) -> tuple[int, int]:
    longest = int(shortest * max(image.size) / min(image.size))
    return (shortest, longest) if image.width <= image.height else (longest, shortest)

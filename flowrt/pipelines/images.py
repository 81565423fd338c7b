"""Read an image from a path, a URL, bytes or an array, upright and in RGB."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from flowrt.datasets.tables.storage import list_files, locate, reaching
from flowrt.display.names import shorten
from flowrt.errors import InvalidArgument
from flowrt.formats import urls
from flowrt.pipelines.extras import require

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**27
MAX_IMAGE_BYTES = 256 * 2**20
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm")
# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def pillow(module: str = "Image") -> Any:
    return require(f"PIL.{module}", "Pillow", "images")


def folder_paths(location: Any) -> list[str] | None:
    """The images in a folder and its subfolders, or those that match a `*`, or else None."""
    if not isinstance(location, str | os.PathLike):
        return None
    root = locate(location)
    with reaching(root.name):
        if not (root.fs.isdir(root.path) or ("*" in root.name and not root.fs.exists(root.path))):
            return None
        _, files = list_files(root, SUFFIXES)
        names = [file.name for file in files if file.name.lower().endswith(SUFFIXES)]
    if not names:
        raise InvalidArgument(f"there are no images in {root.name!r}")
    return names


def is_colour_array(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.ndim == 3 and data.shape[2] in (3, 4)


def load_image(source: Any, *, allow_paths: bool) -> Image:
    if isinstance(source, Mapping):  # as Hugging Face's data sets store an image
        source = source.get("bytes") or source.get("path")
    label = "the image"
    if isinstance(source, str | os.PathLike):
        if not allow_paths:
            raise InvalidArgument("an image must be given as its bytes here, not by a name")
        label, source = _read(source)
    if not isinstance(source, bytes | bytearray | memoryview | np.ndarray | pillow().Image):
        got = "null" if source is None else f"{type(source).__name__}, not a path or bytes"
        raise InvalidArgument(f"the image is {got}")
    try:
        image = _upright_rgb(_open(source, label))
        return image.copy() if image is source else image
    except (InvalidArgument, MemoryError):
        raise
    except pillow().UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise InvalidArgument(f"{label} is damaged, or is none of {formats}") from None
    except pillow().DecompressionBombError:
        raise InvalidArgument(f"{label} is over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Each of Pillow's decoders has its own classes.
        raise InvalidArgument(f"{label} is damaged: {error}") from error


def _read(location: str | os.PathLike[str]) -> tuple[str, bytes]:
    try:
        file = locate(location)
        with file.open() as stream:
            return repr(file.name), stream.read(MAX_IMAGE_BYTES + 1)
    except (OSError, ValueError) as error:
        if isinstance(error, ConnectionError | TimeoutError):
            raise  # The storage is at fault, so the row must not be skipped.
        name = urls.shown(os.fspath(location))
        raise InvalidArgument(f"cannot read {shorten(name, 200)!r}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    """fsspec calls every failure over HTTP a missing file, and keeps the truth as the cause."""
    if not isinstance(error, FileNotFoundError):
        return getattr(error, "strerror", None) or str(error)
    cause = error.__cause__
    if (status := getattr(cause, "status", None)) not in (None, 404):
        return f"the server answered with status {status}"
    if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
        return str(cause) or type(cause).__name__
    return "no such file"


def _open(source: Any, label: str) -> Image:
    """Reads only the header, so that an enormous image is refused before it takes memory."""
    library = pillow()
    if isinstance(source, library.Image):
        image = source
    elif isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or not (source.ndim == 2 or is_colour_array(source)):
            got = f"{source.dtype}{list(source.shape)}"
            raise InvalidArgument(f"each image array must be uint8[height, width, 3], got {got}")
        image = library.fromarray(source)
    elif len(source) > MAX_IMAGE_BYTES:
        raise InvalidArgument(f"{label} is over the limit of {MAX_IMAGE_BYTES:,} bytes")
    else:
        library.init()
        image = library.open(io.BytesIO(source), formats=[f for f in _FORMATS if f in library.OPEN])
    check_size(image.size, label)
    return cast("Image", image)


def check_size(size: tuple[int, int], label: str) -> None:
    if not 0 < size[0] * size[1] <= MAX_PIXELS:
        limit = f"the limit is {MAX_PIXELS:,}" if all(size) else "it is empty"
        raise InvalidArgument(f"{label} has {size[0]:,} by {size[1]:,} pixels; {limit}")


def _upright_rgb(image: Image) -> Image:
    """Pillow's `exif_transpose` also rewrites the other tags, and fails on a camera's odd ones."""
    image.load()
    upright = image
    if turn := _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1)):
        upright = image.transpose(pillow().Transpose[turn])
        upright.info = {}  # so that nobody turns it again
    if upright.mode.startswith("I"):
        # Pillow would clip 16-bit grey to 255, which leaves nearly all of it white.
        upright = pillow().fromarray((np.asarray(upright).clip(0, 65535) >> 8).astype(np.uint8))
    return upright if upright.mode == "RGB" else upright.convert("RGB")

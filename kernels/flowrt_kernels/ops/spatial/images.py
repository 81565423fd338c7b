"""ImageDecoder, through Pillow."""

import io
from functools import cache

import numpy as np

from flowrt_kernels import sizes
from flowrt_kernels.dtypes import Array
from flowrt_kernels.interrupts import import_whole, uninterrupted
from flowrt_kernels.ops.common.operands import require_choice
from flowrt_kernels.registry import Call, op
from flowrt_kernels.specs import Spec, describe

# Only those that ONNX lists: some of Pillow's other readers start outside programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")
_CHANNELS = {"RGB": 3, "BGR": 3, "Grayscale": 1}


def _channels(pixel_format: str) -> int:
    require_choice("pixel_format", pixel_format, _CHANNELS)
    return _CHANNELS[pixel_format]


def _infer(call: Call) -> Spec:
    channels = _channels(call.attributes["pixel_format"])
    return Spec(np.dtype(np.uint8), (sizes.unknown(), sizes.unknown(), channels))


@cache
def _import_pillow() -> None:
    """Import Pillow with its decoders, which it would otherwise import during a run."""
    uninterrupted(import_whole("PIL.Image").init)


@op("ImageDecoder", since=20, infer=_infer)
def image_decoder(encoded: Array, /, *, pixel_format: str = "RGB") -> Array:
    """As ONNX specifies, a stream that cannot be decoded gives an empty image."""
    try:
        _import_pillow()
        from PIL import Image
    except ImportError:
        raise ImportError("decoding images needs Pillow: pip install pillow") from None

    channels = _channels(pixel_format)
    if encoded.ndim != 1 or encoded.dtype != np.uint8:
        raise ValueError(f"the stream must be a list of bytes, got {describe(encoded)}")
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded.tobytes()), formats=_FORMATS)
        if image.mode.startswith("I"):  # 16 bits a sample, which `convert` would clip
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        pixels = np.atleast_3d(np.asarray(image.convert("RGB" if channels == 3 else "L")))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return np.empty((0, 0, channels), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels

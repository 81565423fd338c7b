"""Recognize the files that are often mistaken for a model, to say what arrived instead."""

import re

from flowrt.formats.extents import Bytes

_HEAD_BYTES = 256
_LFS_POINTER = rb"(\xef\xbb\xbf)?version https://git-lfs"
LFS_ADVICE = "it is a Git LFS pointer; fetch the real file with `git lfs pull`"

_SIGNATURES = {
    rb"\Z": "it is empty",
    _LFS_POINTER: LFS_ADVICE,
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)": (
        "it is an HTML or XML page; download the file itself, not the page that shows it"
    ),
    rb"....ORTM": "it is in ONNX Runtime's .ort format; use the .onnx file that it was made from",
    rb"....TFL3": "it is a TensorFlow Lite model; convert it to ONNX",
    rb"PK\x03\x04": "it is a zip archive or a PyTorch checkpoint; unpack it, or export it to ONNX",
    rb"\x80[\x02-\x05]": "it is a pickle or a PyTorch checkpoint; export the model to ONNX",
    rb"\x1f\x8b": "it is compressed with gzip; unpack it",
    rb"\x89HDF": "it is an HDF5 file, such as a Keras model; convert it to ONNX",
    rb"GGUF": "it is a GGUF file; use an ONNX export of the model",
    rb'....\0\0\0\0\{"': "it is a safetensors file, which holds no graph; export the model to ONNX",
    rb"\x93NUMPY": "it is a NumPy array",
    rb"\s*<?\s*ir_version\s*:": "it is ONNX as text; convert it with onnx.load and onnx.save",
    rb'\s*\{\s*"': "it is JSON",
}


def recognize(content: Bytes) -> str | None:
    """For bytes that did not parse: what kind of file they are, and what to do about it."""
    head = _head(content)
    for pattern, advice in _SIGNATURES.items():
        if re.match(pattern, head, re.DOTALL):
            return advice
    # Writers put a model's first field, its IR version, first.
    return None if head.startswith(b"\x08") else f"it begins with {head[:24]!r}"


def is_lfs_pointer(content: Bytes) -> bool:
    return re.match(_LFS_POINTER, _head(content)) is not None


def _head(content: Bytes) -> bytes:
    return content.read(0, min(content.size, _HEAD_BYTES)).tobytes()

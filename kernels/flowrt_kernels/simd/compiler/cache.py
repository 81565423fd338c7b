"""Object code on disk. A cache that is damaged, read-only or missing only costs time."""

import functools
import hashlib
import logging
import os
from pathlib import Path

from flowrt_kernels.interrupts import import_whole

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """Raises RuntimeError where there is neither a setting nor a home."""
    if chosen := os.environ.get("FLOWRT_CACHE"):
        return Path(chosen).expanduser()
    return Path(import_whole("platformdirs").user_cache_dir("flowrt", appauthor=False))


def made_directory() -> Path:
    directory().mkdir(mode=0o755, parents=True, exist_ok=True)
    return directory()


def read(key: str) -> bytes | None:
    try:
        stored = (directory() / key).read_bytes()
    except (OSError, RuntimeError):
        return None
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    """Others may read what is written, as when root warms an image. Only the owner may write."""
    try:
        folder = made_directory()
        unfinished = folder / f"{key}.{os.urandom(8).hex()}.part"
        try:
            unfinished.touch(mode=0o644)
            unfinished.write_bytes(_checksum(key, code) + code)
            unfinished.replace(folder / key)
        finally:
            unfinished.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:
        _warn_once(getattr(error, "strerror", None) or repr(error))


@functools.cache
def _warn_once(cause: str) -> None:
    logging.getLogger("flowrt.compile").warning(
        "flowrt cannot write its kernel cache (%s), so every process compiles again: "
        "set FLOWRT_CACHE to a folder that it can write",
        cause,
    )


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()

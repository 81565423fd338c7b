"""Calls that set up parts of ONNX Runtime that flowrt does not have. None changes an answer."""

from typing import Any

from flowrt import OrtMemoryInfo

__all__ = [
    "OrtArenaCfg",
    "create_and_register_allocator",
    "preload_dlls",
    "set_global_thread_pool_sizes",
]


class OrtArenaCfg:
    def __init__(self, *settings: Any) -> None:
        """flowrt plans its buffers, and has no arena to size."""


def create_and_register_allocator(memory: OrtMemoryInfo, arena: OrtArenaCfg | None) -> None:
    """Sessions have no allocator to share."""


def preload_dlls(*libraries: Any, **named_libraries: Any) -> None:
    """flowrt loads no CUDA libraries."""


def set_global_thread_pool_sizes(
    intra_op_num_threads: int = 0, inter_op_num_threads: int = 0
) -> None:
    """Each session's own `num_threads` decides."""

"""Build a large graph without Python's collector of cycles."""

from contextlib import AbstractContextManager

from flowrt_kernels.collector import collector_paused

# A smaller graph gains little, and its garbage may hold large weights.
_LARGE = 10_000


def collector_paused_if_large(node_count: int) -> AbstractContextManager[None]:
    """Around work that makes many lasting objects for each node."""
    return collector_paused(node_count >= _LARGE)

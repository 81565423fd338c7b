"""Python's collector of cycles visits every object again and again while a large graph is built."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A smaller graph gains little, and its garbage may hold large weights.
_LARGE = 10_000


@contextmanager
def collector_paused(node_count: int) -> Iterator[None]:
    """Around work that makes many lasting objects for each node."""
    pausing = node_count >= _LARGE and gc.isenabled()
    try:
        if pausing:
            gc.disable()
        yield
    finally:
        if pausing:
            _promote_all()
            gc.enable()


def _promote_all() -> None:
    """Move every object to the oldest generation, which saves a visit in each younger one."""
    if not gc.get_freeze_count():  # What the program itself froze must stay so.
        gc.freeze()
        gc.unfreeze()

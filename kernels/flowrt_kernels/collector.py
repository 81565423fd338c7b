"""Python's collector of cycles visits every new object again and again, to no end where they last.

Imports, compiles and large graphs make such objects by the hundred thousand.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused(pause: bool = True) -> Iterator[None]:
    """Garbage that the block makes stays until the next full collection."""
    pausing = pause and gc.isenabled()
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

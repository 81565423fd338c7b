"""Pausing the collector leaves it as it was found."""

import gc
import weakref

import pytest

from flowrt.graph.large import collector_paused_if_large


class Cycle:
    def __init__(self):
        self.itself = self


def test_it_resumes_after_an_error_and_frees_what_was_left():
    with pytest.raises(KeyError), collector_paused_if_large(100_000):
        assert not gc.isenabled()
        garbage = weakref.ref(Cycle())
        raise KeyError
    assert gc.isenabled()
    gc.collect()
    assert garbage() is None


def test_a_small_graph_does_not_pause_it():
    with collector_paused_if_large(100):
        assert gc.isenabled()


def test_the_programs_own_choices_stand():
    gc.disable()
    try:
        with collector_paused_if_large(100_000):
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
    gc.freeze()
    try:
        with collector_paused_if_large(100_000):
            pass
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()

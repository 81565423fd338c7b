"""Other processes share the compiling, and nothing depends on them."""

import logging
import os
import subprocess
import sys

import psutil
import pytest

from flowrt_kernels.simd.compiler import batch, cache, pool
from flowrt_kernels.simd.compiler.kernel import BY_MODULE
from flowrt_kernels.simd.kernels.products import storage, subnormals

MODULES = [storage.__name__, subnormals.__name__]


@pytest.fixture
def compiled_here(monkeypatch, tmp_path, caplog):
    """Fills an empty cache while this process claims nothing, and counts what it compiled."""
    monkeypatch.setenv("FLOWRT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(batch, "available_cores", lambda: 2)
    monkeypatch.setattr(batch, "_BYTES_PER_PROCESS", 1)
    monkeypatch.setattr(pool.Pool, "claim", lambda *_: False)
    batch._close_pool()
    caplog.set_level(logging.INFO, "flowrt.compile")

    def compiled_here():
        assert batch.compile_modules(MODULES) == 2
        assert all(kernel.cached() for module in MODULES for kernel in BY_MODULE[module])
        assert len(list(cache.directory().iterdir())) == 2
        return caplog.text.count("compiling the")

    return compiled_here


def test_another_process_leaves_its_kernels_in_the_cache(compiled_here):
    assert compiled_here() == 0


def test_what_another_process_fails_to_compile_is_compiled_here(compiled_here, monkeypatch):
    monkeypatch.setenv("FLOWRT_LANES", "3")
    assert compiled_here() == 2


def test_a_missing_interpreter_only_costs_time(compiled_here, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert compiled_here() == 2


def test_a_frozen_program_is_not_started_again(compiled_here, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert compiled_here() == 2


def test_one_thread_asked_for_means_one_process(compiled_here, monkeypatch):
    monkeypatch.setattr(batch, "requested_threads", lambda: 1)
    assert compiled_here() == 2


def test_each_module_is_claimed_once(tmp_path):
    assert [pool.claim(tmp_path, module) for module in "aba"] == [True, True, False]


AHEAD = """
import time, psutil
from flowrt_kernels.simd.compiler import batch
from flowrt_kernels.simd.kernels.products import storage, subnormals
batch.available_cores, batch.requested_threads = lambda: 2, lambda: None
storage._narrow.expect()
subnormals._scan.load()
while not storage._narrow.cached():
    time.sleep(0.05)
print(*(child.pid for child in psutil.Process().children()))
"""


def test_expected_kernels_compile_ahead_and_nothing_outlives_the_program(tmp_path):
    environment = os.environ | {"FLOWRT_CACHE": str(tmp_path)}
    [child] = subprocess.check_output(
        [sys.executable, "-c", AHEAD], env=environment, timeout=600
    ).split()
    assert not psutil.pid_exists(int(child))
    assert [path for path in tmp_path.iterdir() if path.is_dir()] == []


def test_a_first_run_ends_the_pool_even_if_nothing_is_missing(compiled_here):
    before = set(psutil.Process().children())
    batch._offer([], 1)
    started = set(psutil.Process().children()) - before
    batch.load_expected()
    assert started and not any(process.is_running() for process in started)


def test_a_process_that_is_sent_nothing_exits(tmp_path):
    program = f"from {pool.__name__} import *; import {pool.__name__} as p; p._IDLE_SECONDS = 0.1"
    command = [sys.executable, "-c", f"{program}; next(claimed_from_input(Path()))"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=tmp_path) as process:
        assert process.wait(240) == 0

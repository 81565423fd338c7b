"""The compile cache is never stale and never fatal."""

import logging
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from flowrt_kernels.simd.compiler import batch, cache, families, fingerprint, host, integers

SOURCE = """
from typing import NamedTuple
from flowrt_kernels.simd.compiler.kernel import inline, routine

FACTOR = 2

class Pair(NamedTuple):
    first: int
    second: int

@inline
def helper(x: int, extra: int = 0) -> int:
    return Pair(x, 0).first * FACTOR + extra + 1

@routine
def answer(x: int) -> int:
    return helper(x)
"""

BFLOAT16_SOURCE = """
from flowrt_kernels.simd.compiler.integers import ByteVector, add_bfloat16_products
from flowrt_kernels.simd.compiler.kernel import routine
from flowrt_kernels.simd.compiler.language import splat, total

@routine
def answer(x: int) -> int:
    pairs = ByteVector(splat(float(x)))
    return int(total(add_bfloat16_products(splat(100.0), pairs, pairs)))
"""


@pytest.fixture
def answer(monkeypatch, tmp_path, caplog):
    """Defines the routine afresh, as a new process would. Gives its result and if it compiled."""
    monkeypatch.setenv("FLOWRT_CACHE", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "flowrt.compile")

    def answer(source=SOURCE):
        module = types.ModuleType("example")
        exec(source, vars(module))
        caplog.clear()
        return module.answer.call(10), "compiling the example.answer kernel" in caplog.text

    return answer


def test_it_compiles_once_whatever_happens_round_the_kernel(answer):
    assert answer() == (21, True)
    assert answer() == (21, False)
    assert answer("# A comment\nOTHER = 1\n" + SOURCE) == (21, False)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("FACTOR = 2", "FACTOR = 3", 31),
        ("+ 1", "+ 2", 22),
        ("+ 1", "- 1", 19),
        ("extra: int = 0", "extra: int = 5", 26),
        ("first: int\n    second", "second: int\n    first", 1),
        ("helper(x: int", "helper(x: bool", 3),
    ],
)
def test_a_change_to_anything_that_it_uses_compiles_again(answer, old, new, expected):
    answer()
    assert answer(SOURCE.replace(old, new)) == (expected, True)


def test_another_width_has_other_keys(monkeypatch):
    here = fingerprint._toolchain()
    monkeypatch.setattr(host, "LANES", 2)
    assert fingerprint._toolchain.__wrapped__() != here


def test_another_processor_compiles_again(answer, monkeypatch):
    monkeypatch.setattr(host, "PORTABLE", "")
    answer()
    monkeypatch.setattr(host, "FEATURES", host.FEATURES | {"sse4a": False, "sve": False})
    assert answer() == (21, True)


def test_code_for_a_family_serves_its_members_and_no_others(answer, monkeypatch):
    with monkeypatch.context() as building:
        building.setattr(host, "PORTABLE", host.FAMILY)
        assert answer() == (21, True)
    assert answer() == (21, False)
    monkeypatch.setattr(host, "FAMILY", "another")
    assert answer() == (21, True)


def test_a_processor_belongs_to_the_best_family_whose_features_it_has():
    for name, family in families.FAMILIES.items():
        features = dict.fromkeys(family.features, True)
        assert families.family_of(features | {"other": True}) == name
        for lacking in features:
            assert families.family_of(features | {lacking: False}) != name


def test_the_families_name_every_feature_that_kernels_ask_about():
    named = {feature for family in families.FAMILIES.values() for feature in family.features}
    source = "".join(file.read_text() for file in Path(host.__file__).parents[1].rglob("*.py"))
    assert {"f16c"} <= set(re.findall(r'host\.has\("([\w.]+)"\)', source)) <= named


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"?"])
def test_a_damaged_file_is_replaced(answer, damage):
    answer()
    [file] = cache.directory().iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [answer(), answer()] == [(21, True), (21, False)]


def test_it_works_where_nothing_can_be_written(answer, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "replace", refuse)  # Permission bits would not stop root.
    assert [answer(), answer()] == [(21, True), (21, True)]
    assert not list(cache.directory().iterdir())
    cache.directory().rmdir()
    cache.directory().write_text("not a folder")
    assert answer() == (21, True)


@pytest.mark.linux
def test_it_works_without_a_home(answer, monkeypatch):
    def unknown(user):
        raise KeyError(user)

    for name in ("FLOWRT_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    with pytest.raises(RuntimeError):
        cache.directory()
    assert answer() == (21, True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")
def test_the_usual_folder_follows_xdg(monkeypatch, tmp_path):
    for name in ("FLOWRT_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache.directory() == tmp_path / ".cache" / "flowrt"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    assert cache.directory() == tmp_path / "other" / "flowrt"


def test_after_warming_no_kernel_needs_numba():
    program = f"import sys, {batch.__name__} as b; n = b.load_modules(b.all_modules())"
    program += "; print(n, 'numba' in sys.modules)"
    count = batch.compile_modules(batch.all_modules())
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == [str(count), "False"], done.stderr


@pytest.mark.skipif(os.name != "posix", reason="it reads permission bits")
def test_others_can_read_it_but_not_write_it(answer):
    before = os.umask(0)
    try:
        answer()
    finally:
        os.umask(before)
    [file] = cache.directory().iterdir()
    assert [path.stat().st_mode & 0o777 for path in (file.parent, file)] == [0o755, 0o644]


def test_a_cache_that_cannot_be_written_is_reported_once(answer, caplog):
    cache._warn_once.cache_clear()
    cache.directory().write_text("not a folder")
    answer()
    assert "set FLOWRT_CACHE" in caplog.text
    answer()
    assert "set FLOWRT_CACHE" not in caplog.text


def test_forcing_bfloat16_products_still_compiles_for_this_processor(answer, monkeypatch):
    """LLVM aborts on an instruction that the processor lacks, and the cache ignores this flag."""
    monkeypatch.setattr(integers, "HAS_BFLOAT16_PRODUCTS", True)
    assert answer(BFLOAT16_SOURCE) == (200 * host.LANES, True)

"""Reading ahead changes no bytes, and leaves nothing behind."""

import threading

import numpy as np
import onnx
import pytest

import flowrt
from flowrt.errors import Fail
from flowrt.formats import read_ahead
from flowrt.formats.extents import Extent, FileBytes
from flowrt.formats.read_ahead import ReadAhead
from tests.clusters import eventually
from tests.support import assert_match, normal, options, parse

SIZE = 2**18
CONTENT = np.random.default_rng(0).integers(0, 256, 4 * SIZE, np.uint8)


@pytest.fixture
def reads(monkeypatch):
    """The offset of each finished read, and whether the main thread made it."""
    made, read_into = [], FileBytes.read_into

    def noted(self, content, offset):
        read_into(self, content, offset)
        made.append((offset, threading.current_thread() is threading.main_thread()))
        return content

    monkeypatch.setattr(FileBytes, "read_into", noted)
    return made


@pytest.fixture
def file(tmp_path):
    CONTENT.tofile(tmp_path / "weights")
    return FileBytes(tmp_path / "weights")


def test_it_reads_once_up_to_its_limit_and_drops_the_rest(file, reads, monkeypatch):
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", 3 * SIZE)
    with ReadAhead(enabled=True) as ahead:
        extents = [ahead.add(Extent(file, n * SIZE, SIZE)) for n in range(4)]
        eventually(lambda: len(reads) == 3)
        np.testing.assert_array_equal(extents[0].read(), CONTENT[:SIZE])
        np.testing.assert_array_equal(file.read(SIZE, 9), CONTENT[SIZE : SIZE + 9])
    assert reads == [(0, False), (SIZE, False), (2 * SIZE, False), (SIZE, True)]
    assert file.ahead == {}
    assert "flowrt-read" not in [thread.name for thread in threading.enumerate()]


def test_a_changed_file_is_reported_by_whoever_needs_the_weight(file, tmp_path):
    (tmp_path / "weights").write_bytes(b"short")
    with ReadAhead(enabled=True) as ahead, pytest.raises(Fail, match="has changed"):
        ahead.add(Extent(file, 0, SIZE)).read()


@pytest.mark.parametrize("threads", [1, 2])
def test_a_session_starts_a_thread_only_if_it_may_use_one(tmp_path, monkeypatch, threads):
    started, serve = [], ReadAhead._serve
    monkeypatch.setattr(ReadAhead, "_serve", lambda self: started.append(serve(self)))
    x, w = normal(1, 2048), normal(2048, 2100)
    onnx.save(parse("g (float[1,2048] x) => (y) { y = MatMul(x, w) }", w=w), tmp_path / "m.onnx")
    session = flowrt.InferenceSession(tmp_path / "m.onnx", options(num_threads=threads))
    assert_match(session.run(None, {"x": x}), [x @ w])
    assert len(started) == threads - 1

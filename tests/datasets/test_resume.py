"""A job that is killed, interrupted or out of space ends as an unbroken one does."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from filelock import FileLock
from numpy.testing import assert_array_equal

from flowrt.datasets.job_state import read_state
from flowrt.datasets.staging import Staging
from flowrt.datasets.tables.storage import locate
from flowrt.errors import Fail
from tests.datasets.test_formats import read_result
from tests.support import normal, parse

X = normal(6000, 4)
MODEL = "g (float[N,4] x) => (float[N,4] y, float[N,4] z) { y = Add(x, b)\n z = Neg(x) }"
WORK = Path(".out.flowrt-partial")
JOB = ["map", "m.onnx", "-i", "x.npy", "-o", "out", "--json"]
COMMAND = [sys.executable, "-m", "flowrt", *JOB, "--batch-size", "1"]


class Crash(BaseException):
    pass


@pytest.fixture(autouse=True)
def files(flowrt_command):
    np.save("x.npy", X)
    onnx.save(parse(MODEL, b=np.float32([1, 2, 3, 4])), "m.onnx")


@pytest.fixture
def unfinished(flowrt_command, monkeypatch):
    append = Staging.append

    def crash_later(staging, *batch):
        if staging.rows == 96:
            raise Crash
        append(staging, *batch)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Staging, "append", crash_later)
        flowrt_command(*JOB)


def assert_finished(destination="out"):
    assert_array_equal(read_result(destination, "y"), X + np.float32([1, 2, 3, 4]))
    assert_array_equal(read_result(destination, "z"), -X)


def journalled():
    journal = WORK / "journal"
    return journal.read_bytes().count(b"\n") if journal.exists() else 0


def heed_ctrl_c():
    """A shell's `&` has it ignored, and children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.linux
def test_kills_and_ctrl_c_lose_no_finished_batch(flowrt_command):
    chance, safe = random.Random(0), 0
    for sent in (signal.SIGINT, signal.SIGKILL):
        goal = safe + chance.randrange(1, 50)
        with subprocess.Popen(
            COMMAND, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
        ) as process:
            while journalled() < goal:
                assert process.poll() is None
                time.sleep(0.002)
            process.send_signal(sent)
            said = process.stderr.read()
        assert process.returncode != 0
        assert "Traceback" not in said
        assert ("same command resumes" in said) == (sent == signal.SIGINT)
        assert not Path("out").exists()
        assert journalled() >= goal
        safe = journalled()
    assert json.loads(flowrt_command(*JOB, "--batch-size", "1").out)["resumed_rows"] == safe
    assert_finished()


@pytest.mark.linux
def test_a_full_disk_in_the_middle_of_a_batch(flowrt_command):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    flowrt_command("run", "m.onnx", "-i", "x.npy")
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_001, limits[1]))
    try:
        failed = flowrt_command(*JOB)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert failed.code == 1
    assert "File too large" in failed.err
    assert not Path("out").exists()
    assert json.loads(flowrt_command(*JOB).out)["resumed_rows"] == (50_001 - 128) // 512 * 32
    assert_finished()


@pytest.mark.parametrize("destination", ["out", "out.zarr", "out.parquet"])
def test_a_crash_at_any_rename_while_replacing_old_results(
    flowrt_command, monkeypatch, destination
):
    job = [*JOB, "-o", destination, "--overwrite", "--batch-size", "3000"]
    np.save("old.npy", X[:5])
    replace = Path.replace
    for survived in range(20):
        assert flowrt_command("map", "m.onnx", "-i", "old.npy", *job[4:]).code == 0
        allowed = iter(range(survived))

        def mortal(path, target, allowed=allowed):
            is_the_jobs = path.parent.name.endswith("partial") or Path(target).suffix == ".old"
            if is_the_jobs and next(allowed, None) is None:
                raise Crash
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", mortal)
            try:
                flowrt_command(*job)
                break
            except Crash:
                assert len({len(np.load(path)) for path in Path().glob("out/*.npy")}) <= 1
        assert json.loads(flowrt_command(*job).out)["resumed_rows"] == (6000 if survived else 0)
        assert_finished(destination)
    assert 2 < survived < 19


def test_rows_that_never_reached_the_disk_are_computed_again(flowrt_command, unfinished):
    with (WORK / "1.rows").open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\0")
    assert json.loads(flowrt_command(*JOB).out)["resumed_rows"] == 64
    assert_finished()


@pytest.mark.parametrize("what", ["model", "input", "batch size", "choice of outputs"])
def test_another_job_is_not_resumed(flowrt_command, unfinished, what):
    shutil.copy("m.onnx", "other.onnx")
    last_differs = X.copy()
    last_differs[-1, -1] += what == "input"
    np.save("other.npy", last_differs)
    if what == "model":
        onnx.save(parse(MODEL, b=np.float32([1, 2, 3, 5])), "other.onnx")
    extra = {"batch size": ["--batch-size", "5"], "choice of outputs": ["--only", "z"]}
    other = ["map", "other.onnx", "-i", "other.npy", *JOB[4:], *extra.get(what, [])]
    assert f"had another {what}." in flowrt_command(*other).err
    assert journalled() == 3
    assert json.loads(flowrt_command(*other, "--overwrite").out)["resumed_rows"] == 0


def test_other_external_weights_are_another_model(flowrt_command):
    from flowrt.api.identity import model_digest
    from flowrt.formats import load_model

    stored = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx.load("m.onnx"), "m.onnx", **stored)
    before = model_digest(load_model("m.onnx"))
    Path("weights").write_bytes(bytes(16))
    assert model_digest(load_model("m.onnx")) != before


def test_finished_results_are_replaced_only_on_request(flowrt_command):
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    np.save("out/z.npy", [1])
    assert "pass --overwrite" in flowrt_command(*JOB).err
    assert np.load("out/z.npy").tolist() == [1]
    assert flowrt_command(*JOB, "--overwrite").code == 0
    assert sorted(path.name for path in Path("out").iterdir()) == ["notes.txt", "y.npy", "z.npy"]
    assert_finished()


def on_the_last_batch(monkeypatch, action):
    append = Staging.append

    def append_and_act(staging, *batch):
        append(staging, *batch)
        if staging.is_complete:
            action()

    monkeypatch.setattr(Staging, "append", append_and_act)


def test_a_result_that_appears_during_the_job_is_not_replaced(flowrt_command, monkeypatch):
    Path("out").mkdir()
    on_the_last_batch(monkeypatch, lambda: np.save("out/z.npy", [1]))
    for _ in range(2):
        assert "pass --overwrite" in flowrt_command(*JOB).err
        assert np.load("out/z.npy").tolist() == [1]
    assert json.loads(flowrt_command(*JOB, "--overwrite").out)["resumed_rows"] == len(X)
    assert_finished()


@pytest.mark.parametrize("harmless", [Path("x.npy").touch, Path("x.npy").unlink])
def test_an_input_that_is_touched_or_moved_costs_no_results(flowrt_command, monkeypatch, harmless):
    on_the_last_batch(monkeypatch, harmless)
    assert flowrt_command(*JOB).code == 0
    assert_finished()


def test_an_input_that_changes_during_the_job_gives_no_results(flowrt_command, monkeypatch):
    on_the_last_batch(monkeypatch, lambda: np.save("x.npy", -X))
    assert "'x.npy' changed" in flowrt_command(*JOB).err
    assert not Path("out").exists()
    assert not WORK.exists()


def test_two_jobs_do_not_share_a_destination(flowrt_command, unfinished):
    with FileLock(WORK / "lock"):
        assert "another job is writing" in flowrt_command(*JOB, "--overwrite").err
    assert journalled() == 3


@pytest.mark.parametrize(("state", "cause"), [('{"version": 3}', "newer"), ("{", "damaged")])
def test_state_that_cannot_be_read_is_left_alone(flowrt_command, unfinished, state, cause):
    (WORK / "state.json").write_text(state)
    assert cause in flowrt_command(*JOB).err
    assert journalled() == 3


def test_a_job_left_by_format_version_1_resumes(flowrt_command):
    shutil.copytree(
        Path(__file__).parents[1] / "data" / "map-v1",
        ".",
        dirs_exist_ok=True,
        copy_function=shutil.copyfile,
    )
    Path("partial").rename(WORK)
    assert json.loads(flowrt_command(*JOB, "--batch-size", "2").out)["resumed_rows"] == 4
    assert_array_equal(read_result("out", "z"), -np.load("x.npy"))


def test_a_state_that_cannot_be_migrated_is_called_damaged(tmp_path):
    (tmp_path / "state.json").write_text('{"version": 1, "job": {}}')
    state = locate(tmp_path / "state.json"), 2, set(), lambda stored: stored["job"]["model"]
    with pytest.raises(Fail, match="is damaged; pass --overwrite"):
        read_state(*state, overwrite=False)
    assert read_state(*state, overwrite=True) == {}

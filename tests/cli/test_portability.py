"""What differs between systems: names of files, open files, consoles and spawned workers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import flowrt
from flowrt.formats import extents
from tests.clusters import local_cluster
from tests.support import parse

X = np.arange(100, dtype=np.float32)


def save_negation(output="y"):
    onnx.save(parse(f'g (float[N] x) => ("{output}") {{ "{output}" = Neg(x) }}'), "m.onnx")
    pq.write_table(pa.table({"other": 2 * X, "values": X}), "t.parquet")


@pytest.mark.parametrize(
    ("name", "on_windows"), [("y:0", "y%3A0"), ("a*?|", "a%2A%3F%7C"), ("Con", "%43on")]
)
def test_an_output_gets_a_name_that_the_system_allows(flowrt_command, name, on_windows):
    save_negation(name)
    source = f"x={Path('t.parquet').absolute()}:values"  # On Windows, it has a drive letter.
    assert not flowrt_command("map", "m.onnx", "-i", source, "-o", "out").code
    [written] = Path("out").iterdir()
    assert written.name == f"{on_windows if os.name == 'nt' else name}.npy"
    assert_array_equal(np.load(written), -X)
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "out", "t.parquet"]


def test_spawned_workers_write_parts(flowrt_command):
    save_negation()
    with local_cluster(n_workers=1) as cluster:
        job = "map m.onnx -i x=t.parquet:values -o out --part-rows 32 --scheduler"
        assert not flowrt_command(*job.split(), cluster.scheduler_address).code
    assert_array_equal(pq.read_table("out")["y"], -X)
    assert not Path("out/_flowrt").exists()


def test_a_model_that_is_read_on_demand_can_be_deleted(tmp_path):
    path = tmp_path / "m.onnx"
    path.write_bytes(bytes(100))
    opened = extents.open_file(path, "the model", copy_up_to=0)
    path.unlink()
    if os.name == "nt":
        with pytest.raises(flowrt.errors.Fail, match="changed or gone"):
            opened.read(0, 10)
    else:
        assert opened.read(0, 10).tobytes() == bytes(10)


def test_a_console_that_lacks_a_character_gets_its_escape(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_negation("\u4e2d")
    np.save("x.npy", X)
    command = [sys.executable, "-m", "flowrt", "run", "m.onnx", "-i", "x.npy"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u4e2d" in printed

"""A job resumes exactly when all that it reads, and all that decides its results, is the same."""

import hashlib
import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal

from flowrt.datasets.staging import Staging
from tests.datasets.test_resume import Crash, on_the_last_batch
from tests.support import parse

X = np.arange(8, dtype=np.float32)
NEG = "g (float[N] x) => (float[N] y) { y = Neg(x) }"
STATE = Path(".y.npy.flowrt-partial/state.json")


@pytest.fixture
def job(flowrt_command, monkeypatch):
    """Runs `flowrt map`. With `stop`, it crashes after four rows."""
    onnx.save(parse(NEG), "m.onnx")
    append = Staging.append

    def crash_later(staging, *batch):
        if staging.rows == 4:
            raise Crash
        append(staging, *batch)

    def run(source, *flags, stop=False):
        command = ["map", "m.onnx", "-i", f"x={source}", "-o", "y.npy", "--batch-size", 2, "--json"]
        if not stop:
            return flowrt_command(*command, *flags)
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(Staging, "append", crash_later)
            print(flowrt_command(*command, *flags).err)
        return None

    return run


def assert_resumed(done, rows=4):
    assert done.code == 0, done.err
    assert json.loads(done.out)["resumed_rows"] == rows
    assert_array_equal(np.load("y.npy"), -X)


def assert_refused(done, what):
    assert f"had another {what}." in done.err
    assert not Path("y.npy").exists()


def table(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name)


def link(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).unlink(missing_ok=True)
    Path(name).symlink_to(Path(target).absolute())


def store(kind, folder, values):
    """Write the values into `folder`, and return what `view` must link to, by name."""
    if kind.startswith("zarr"):
        options = {"chunks": (2,), "overwrite": True, "shards": (4,) if "shards" in kind else None}
        if kind == "zarr 2":
            options |= {"zarr_format": 2}
        # Given as `data`, some values of a sharded array are lost by Zarr 3.0.
        zarr.create_array(folder, shape=values.shape, dtype=values.dtype, **options)[:] = values
        return {path.name: path for path in Path(folder).iterdir()}
    table(f"{folder}/part.parquet", x=values)
    return {"day": folder} if kind == "folder" else {"a.parquet": f"{folder}/part.parquet"}


def view(kind, folder, values=X):
    for name, target in store(kind, folder, values).items():
        link(f"view/{name}", target)


KINDS = ["file", "folder", "zarr", "zarr 2", "zarr shards"]
LAST_DIFFERS = X + (X == 7)


@pytest.mark.parametrize("kind", KINDS)
def test_what_lies_behind_links_counts(job, kind):
    view(kind, "first")
    job("view", stop=True)
    shutil.copytree("view", "copy")
    store(kind, "first", LAST_DIFFERS)
    assert_refused(job("view"), "input")
    view(kind, "second", LAST_DIFFERS)
    assert_refused(job("view"), "input")
    for path in Path("copy").iterdir():
        link(f"view/{path.name}", path)
    assert_resumed(job("view"))


@pytest.mark.parametrize("kind", ["folder", "zarr"])
def test_a_link_that_is_retargeted_during_the_job_gives_no_results(job, monkeypatch, kind):
    view(kind, "first")
    shutil.copytree("first", "second")
    for name, target in store(kind, "second", X[::-1]).items():
        on_the_last_batch(monkeypatch, lambda n=name, t=target: link(f"view/{n}", t))
    for file in [*Path("first").rglob("*"), *Path("second").rglob("*")]:
        os.utime(file, (1, 1))
    assert "'view' changed" in job("view").err
    assert not Path("y.npy").exists()


@pytest.mark.parametrize("kind", ["folder", "zarr"])
def test_files_that_are_not_read_and_loops_of_links_do_not_count(job, kind):
    view(kind, "first")
    job("view", stop=True)
    for name in ("_SUCCESS", ".DS_Store"):
        Path("view", name).write_text("new")
    table("sibling.parquet", x=X)
    for name, target in {"a": "view", "b": "view", "up": ".", "self": "view/self"}.items():
        link(f"view/{name}", target)
    link("first/back", "view")
    assert_resumed(job("view"))


def test_the_names_that_order_the_files_count(job):
    table("view/1.parquet", x=X[:4])
    table("view/9.parquet", x=X[4:])
    job("view", stop=True)
    Path("view/1.parquet").rename("view/10.parquet")
    assert_refused(job("view"), "input")


@pytest.mark.parametrize("version", [2, 3])
def test_the_array_of_a_zarr_group_and_its_metadata_count(job, version):
    group = zarr.open_group("g.zarr", zarr_format=version)
    for name, values in {"a": X, "b": -X}.items():
        group.create_array(name, shape=(8,), dtype="f4", chunks=(1,), fill_value=0)[:] = values
    job("g.zarr:a", stop=True)
    assert_refused(job("g.zarr:b"), "input")
    metadata = Path("g.zarr/a", "zarr.json" if version == 3 else ".zarray")
    original = metadata.read_text()
    metadata.write_text(json.dumps(json.loads(original) | {"fill_value": 5}))
    assert_refused(job("g.zarr:a"), "input")
    metadata.write_text(original)
    group["b"][:] = 1
    assert_resumed(job("g.zarr:a"))


def test_the_chosen_column_counts(job):
    table("t.parquet", x=X, other=-X)
    job("t.parquet", stop=True)
    assert_refused(job("t.parquet:other"), "input")
    assert_resumed(job("t.parquet:x"))


def test_which_input_gets_which_file_and_one_without_rows_count(job):
    inputs = "float[N] x, float[N] z, float k"
    onnx.save(parse(f"g ({inputs}) => (float[N] y) {{ t = Sub(z, x)\n y = Mul(t, k) }}"), "m.onnx")
    for name, values in {"x": X, "z": 0 * X, "one": np.float32(1), "two": np.float32(2)}.items():
        np.save(name, values)
    job("x.npy", "-i", "z=z.npy", "-i", "k=one.npy", stop=True)
    assert_refused(job("z.npy", "-i", "z=x.npy", "-i", "k=one.npy"), "input")
    assert_refused(job("x.npy", "-i", "z=z.npy", "-i", "k=two.npy"), "input")
    assert_resumed(job("x.npy", "-i", "z=z.npy", "-i", "k=one.npy"))


@pytest.mark.parametrize(
    "change", ["--device=cpu", "--place=*=cpu", "--wafer-dtype=float16", "--fabric=b.toml"]
)
def test_each_choice_of_device_counts(job, change):
    np.save("x.npy", X)
    for name in "ab":
        Path(f"{name}.toml").write_text(f'version = 1\nname = "{name}"')
    flags = ["--device=wse", "--fabric=a.toml"]
    job("x.npy", *flags, stop=True)
    assert_refused(job("x.npy", *flags, change), "device")


def test_the_models_nodes_count(job):
    np.save("x.npy", X)
    job("x.npy", stop=True)
    onnx.save(parse(NEG.replace("Neg", "Abs")), "m.onnx")
    assert_refused(job("x.npy"), "model")


@pytest.mark.parametrize("place", ["initializer", "default", "subgraph", "attribute"])
def test_external_data_counts_wherever_the_model_uses_it(job, place):
    node = {
        "subgraph": """w = If(c) <then_branch = a () => (float[1] p) <float[1] p = {1}> {},
                                  else_branch = b () => (float[1] q) <float[1] q = {1}> {}>""",
        "attribute": "w = ConstantOfShape <value = float[1] {1}> (n)",
    }.get(place, "")
    inputs = "float[N] x, float[1] w" if place == "default" else "float[N] x"
    weights = {"c": True, "n": [1]} | ({} if node else {"w": np.float32([1])})
    model = parse(f"g ({inputs}) => (float[N] y) {{ {node}\n y = Mul(x, w) }}", **weights)
    tensor = model.graph.initializer[-1]
    if node:
        attribute = model.graph.node[0].attribute[0]
        tensor = attribute.g.initializer[0] if place == "subgraph" else attribute.t
    tensor.ClearField("raw_data")
    tensor.ClearField("float_data")
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value="w.bin")
    Path("m.onnx").write_bytes(model.SerializeToString())
    np.save("x.npy", X)
    np.float32(-1).tofile("w.bin")
    job("x.npy", stop=True)
    np.float32(2).tofile("w.bin")
    assert_refused(job("x.npy"), "model")
    np.float32(-1).tofile("w.bin")
    assert_resumed(job("x.npy"))


def test_an_input_behind_a_link_is_not_overwritten(job):
    view("folder", "first")
    assert "over the input" in job("view", "-o", "first/part.parquet", "--overwrite").err


def rewrite_as_the_first_release():
    """The state of a job over `view`, as flowrt 0.1.0 stored it."""
    digest = hashlib.blake2b(digest_size=16)
    for file in sorted(filter(Path.is_file, Path("view").rglob("*"))):
        digest.update(repr(file.parts[1:]).encode() + hashlib.blake2b(file.read_bytes()).digest())
    identity = json.loads(STATE.read_text())["job"]
    identity["model"], identity["input"]["x"][0] = identity["model"][0], digest.hexdigest()
    STATE.write_text(json.dumps({"version": 1, "job": identity}))
    time.sleep(0.05)  # File times advance in ticks.


@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("kind", ["file", "folder", "zarr"])
def test_state_of_the_first_release_resumes_over_unchanged_input_only(job, kind, changed):
    view(kind, "first")
    Path("view/_SUCCESS").touch()
    job("view", stop=True)
    rewrite_as_the_first_release()
    if changed:
        store(kind, "first", LAST_DIFFERS)
        assert_refused(job("view"), "input")
    else:
        assert_resumed(job("view"))


def test_state_of_the_first_release_notices_a_retargeted_link_among_several(job):
    store("folder", "first", X)
    store("folder", "second", LAST_DIFFERS)
    link("latest", "first")
    link("view/day", "latest")
    job("view", stop=True)
    rewrite_as_the_first_release()
    link("latest", "second")
    assert_refused(job("view"), "input")


def test_state_of_the_first_release_for_other_rows_is_computed_again(job):
    table("view/z.parquet", x=X)
    view("folder", "first", -X)
    job("view", stop=True)
    rewrite_as_the_first_release()
    Path("view/day").unlink()
    assert_resumed(job("view"), rows=0)


@pytest.mark.parametrize(("first", "then"), [("vector", "numpy"), ("numpy", "vector")])
def test_the_choice_of_kernels_counts(job, first, then):
    np.save("x.npy", X)
    job("x.npy", f"--kernels={first}", stop=True)
    assert ("kernels" in STATE.read_text()) == (first == "numpy")
    assert_refused(job("x.npy", f"--kernels={then}"), "choice of kernels")
    assert_resumed(job("x.npy", f"--kernels={first}"))


@pytest.mark.parametrize(("first", "then"), [("float32", "int8"), ("int8", "float32")])
def test_the_precision_counts(job, first, then):
    np.save("x.npy", X)
    job("x.npy", f"--precision={first}", stop=True)
    assert ("precision" in STATE.read_text()) == (first == "int8")
    assert_refused(job("x.npy", f"--precision={then}"), "precision")
    assert_resumed(job("x.npy", f"--precision={first}"))

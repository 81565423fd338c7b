"""What an export writes, and what it refuses."""

import os
import re
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from flowrt import errors
from flowrt.cgen.bench import STRICT_FLAGS, Bench
from flowrt.cgen.export import export
from flowrt.cgen.lowering import lowered_operators
from flowrt.cgen.names import Names, comment
from flowrt.cgen.settings import Settings, Storage
from tests.cgen.support import COMPILER, FLAGS, needs_compiler
from tests.support import assert_match, normal, parse, run

DEMO = Path(str(files("flowrt") / "demo" / "digits.onnx"))
HOSTILE = [
    *("*/ int broken; /*", 'a"); abort(); ("', "line\nbreak\\", "??/", "%n%s", "{{ 1/0 }}@"),
    *("int", "expf", "NAN", "work", "weights", "run", "main", "9", "_", "ü", "é", "x" * 300),
    *("x" * 301, "a.b", "a/b", "A_B", "a_b_2"),
]


def hostile_model():
    """Each name is used for an input, a node, a weight and an output."""

    def declare(name):
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2])

    nodes = [helper.make_node("Add", [n, f"{n} "], [f" {n}"], name=n) for n in HOSTILE]
    weights = [numpy_helper.from_array(normal(2, seed=i), f"{n} ") for i, n in enumerate(HOSTILE)]
    outputs = [declare(f" {name}") for name in HOSTILE]
    graph = helper.make_graph(nodes, HOSTILE[0], list(map(declare, HOSTILE)), outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])


@needs_compiler
@pytest.mark.parametrize(
    ("stem", "weights"), [("in", "inline"), ("w", "source"), ("2 math-h", "binary")]
)
def test_no_name_breaks_out_or_collides(tmp_path, stem, weights):
    model, feeds = hostile_model(), {n: normal(2, seed=i + 50) for i, n in enumerate(HOSTILE)}
    done = export(model, tmp_path / f"{stem}.c", Settings(weights=weights, testbench=True))
    bench = Bench(done, tmp_path, [*COMPILER, *STRICT_FLAGS, "-pedantic"])
    assert_match(bench.run(feeds), run(model, feeds), 0)
    for role in ("source", "header", "testbench"):
        code = re.sub(r"/\*.*?\*/", "", done.files[role].read_text("ascii"), flags=re.DOTALL)
        assert "int broken" not in code
        assert "abort(" not in code


@pytest.mark.parametrize("text", HOSTILE)
def test_names_become_plain_words(text):
    assert re.fullmatch(r"in(_[A-Za-z0-9]+)+", Names().claim("in", text))
    assert not set(comment(text)) & set('*?\\"\n@')


@needs_compiler
@pytest.mark.parametrize("weights", list(Storage))
def test_the_demo_model_is_clean_and_matches(tmp_path, weights):
    feeds = {"images": np.abs(normal(3, 1, 8, 8))}
    done = export(DEMO, tmp_path / "digits.c", Settings({"batch": 3}, weights))
    (tmp_path / "build").mkdir()
    bench = Bench(done, tmp_path / "build", [*COMPILER, *FLAGS])
    assert_match(bench.run(feeds), run(DEMO, feeds))


@needs_compiler
def test_the_stated_memory_is_true_and_only_libm_is_called(tmp_path):
    done = export(DEMO, tmp_path / "digits.c", Settings({"batch": 1}, Storage.BINARY))
    assert done.files["weights"].stat().st_size == done.weight_bytes
    (tmp_path / "main.c").write_text(f"""#include "digits.h"
        typedef char same[sizeof(digits_workspace) == DIGITS_WORKSPACE_BYTES ? 1 : -1];
        typedef char told[DIGITS_WORKSPACE_BYTES == {done.workspace_bytes} ? 1 : -1];""")
    subprocess.run([*COMPILER, *STRICT_FLAGS, "-c", "main.c"], cwd=tmp_path, check=True)
    included = re.findall(
        r"#include <(.*)>", "".join(map(Path.read_text, tmp_path.glob("d*.[ch]")))
    )
    assert set(included) == {"math.h", "stdbool.h", "stddef.h", "stdint.h"}


@needs_compiler
def test_weights_of_another_export_are_refused(tmp_path):
    def exported(name, seed):
        model = parse("g (float[4] x) => (y) { y = Add(x, w) }", w=normal(4, seed=seed))
        return export(model, tmp_path / name, Settings(weights=Storage.BINARY, testbench=True))

    ours, other = exported("a.c", 0), exported("b.c", 1)
    other.files["weights"].replace(ours.files["weights"])
    with pytest.raises(errors.Fail, match="the weights are from another export"):
        Bench(ours, tmp_path, COMPILER).run({"x": normal(4)})


def test_buffers_are_reused_and_equal_steps_share_a_function(tmp_path):
    steps = " ".join(f"x{n + 1} = Sin(x{n})" for n in range(30))
    done = export(parse(f"g (float[1024] x0) => (x30) {{ {steps} }}"), tmp_path / "m.c", Settings())
    assert done.workspace_bytes == 2 * 4096
    assert done.files["source"].read_text().count("static void") == 1


def test_every_process_writes_the_same_bytes(tmp_path):
    def written(seed):
        (folder := tmp_path / seed).mkdir()
        command = [sys.executable, "-m", "flowrt", "export-c", DEMO, "--output", folder / "m.c"]
        flags = ["--dim", "batch=2", "--weights", "binary", "--testbench"]
        subprocess.run([*command, *flags], env={**os.environ, "PYTHONHASHSEED": seed}, check=True)
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    first = written("1")
    assert len(first) == 4
    assert first == written("2")


def test_everything_unsupported_is_listed_in_one_error(tmp_path):
    model = parse("""g (float[2,2] x, int64[2] shape, bool c, string[1] s, seq(float[2]) many)
                       => (a, b, d, e, s, many) {
        [first] a = Det(x)
        r = Reshape(x, shape)
        n = Neg(r)
        b = NonZero(n)
        [second] d = Det(n)
        e = If(c) <then_branch = t () => (float[2,2] u) { u = RandomNormalLike(x) },
                   else_branch = f () => (float[2,2] v) { v = Abs(x) }>
    }""")
    with pytest.raises(errors.NotImplemented) as refusal:
        export(model, tmp_path / "m.c", Settings())
    lines = str(refusal.value).splitlines()[1:]
    assert [line.split(":")[0].strip() for line in lines] == [
        *("Det", "NonZero", "RandomNormalLike", "Reshape", "input", "input")
    ]
    assert "'first', 'second'" in lines[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("dims", "error", "message"),
    [
        ({}, errors.InvalidArgument, r"give --dim n=SIZE --dim x\[1\]=SIZE"),
        ({"m": 1}, errors.InvalidArgument, "no free size is named 'm'"),
        ({"n": 2**20, "x[1]": 2**20}, errors.NotImplemented, "the limit is 2,147,483,647"),
    ],
)
def test_sizes_must_be_fixed_and_within_the_limit(tmp_path, dims, error, message):
    with pytest.raises(error, match=message):
        export(parse("g (float[n,?] x) => (y) { y = Abs(x) }"), tmp_path / "m.c", Settings(dims))


@pytest.mark.parametrize(
    ("node", "weight"),
    [("Gather(x, w)", np.int64([0, 1])), ("InstanceNormalization(x, w, w)", normal(5))],
)
def test_a_fault_that_would_read_past_a_tensor_is_refused(tmp_path, node, weight):
    model = parse(f"g (float[1,3,4] x) => (y) {{ y = {node} }}", w=weight)
    with pytest.raises(errors.InvalidGraph):
        export(model, tmp_path / "m.c", Settings())


def test_a_header_of_the_users_is_not_replaced(tmp_path):
    settings, header = Settings({"batch": 1}), tmp_path / "m.h"
    header.write_text("int mine;")
    with pytest.raises(errors.InvalidArgument, match="is not from an export"):
        export(DEMO, tmp_path / "m.c", settings)
    assert header.read_text() == "int mine;"
    header.unlink()
    export(DEMO, tmp_path / "m.c", settings)
    assert export(DEMO, tmp_path / "m.c", settings).files["header"] == header


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[2] / "docs" / "reference/exported-c.md").read_text()
    names = {op.rpartition(".")[2] for op in lowered_operators() if not op.startswith("flowrt.")}
    assert names - set(re.findall(r"\w+", manual)) == set()

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import flowrt
from flowrt import webnn
from flowrt.errors import FlowrtError, InvalidGraph, NoSuchFile
from flowrt.formats import load_model
from flowrt.formats.hub import HubFile
from flowrt.formats.webnn import document
from tests.support import assert_match, run
from tests.webnn import networks
from tests.webnn.helpers import new_context

STORED = Path(__file__).parents[1] / "data" / "webnn" / "classifier.webnn"

HEADER = 'webnn_graph "sample" v1 {\n'
INPUTS = '  inputs { x: f32[dyn("rows", 4), 2]; }\n'
CONSTS = "  consts { w: f32[2, 2] @scalar(0.5); b: f32[2] @bytes([0,0,128,63, 0,0,0,64]); }\n"
NODES = "  nodes {\n    t = gemm(x, w, c=b);\n    [y, z] = split(t, splits=2, axis=1);\n  }\n"
OUTPUTS = "  outputs { y; z; }\n"
TEXT = HEADER + INPUTS + CONSTS + NODES + OUTPUTS + "}\n"
FEEDS = {"x": np.array([[2, 4]], np.float32)}

TWIN = {
    "format": "webnn-graph-json",
    "version": 1,
    "inputs": {"x": {"dataType": "float32", "shape": [{"name": "rows", "maxSize": 4}, 2]}},
    "consts": {
        "w": {"dataType": "float32", "shape": [2, 2], "init": {"kind": "scalar", "value": 0.5}},
        "b": {
            "dataType": "float32",
            "shape": [2],
            "init": {"kind": "inlineBytes", "bytes": [0, 0, 128, 63, 0, 0, 0, 64]},
        },
    },
    "nodes": [
        {"id": "y", "op": "gemm", "inputs": ["x", "w"], "options": {"c": "b"}},
        {
            "id": "parts",
            "op": "split",
            "inputs": ["y"],
            "options": {"splits": 2, "axis": 1},
            "outputs": ["p", "q"],
        },
    ],
    "outputs": {"z": "q", "y": "p"},
}

SPELLINGS = {
    "plain": TEXT,
    "Windows line ends": TEXT.replace("\n", "\r\n"),
    "old Mac line ends": TEXT.replace("\n", " # note\r"),
    "byte-order mark": "\ufeff" + TEXT,
    "comments": '# "é\n' + TEXT.replace("\n", " # } ;\n").replace("63,", "63, # ]\n") + "# end",
    "one line": re.sub(r"\s+", "", TEXT),
    "blocks reordered": HEADER + OUTPUTS + NODES + CONSTS + INPUTS + "}",
    "blocks repeated": TEXT.replace("    [y", "} consts {} nodes { [y").replace("y; z;", "y, z"),
    "quantized": TEXT.replace("v1", "v2 @quantized"),
    "operand by quoted name": TEXT.replace("c=b", 'c="b"'),
    "operand by load order": TEXT.replace("c=b", "c=1"),
    "operand by builder index": TEXT.replace("b:", "operand_2:").replace("c=b", "c=2"),
    "operand by position": TEXT.replace("c=b", "b"),
    "defaults spelled out": TEXT.replace("c=b", 'c=b, label="", alpha=1e0, beta=null'),
    "names of any kind": TEXT.replace("w:", "/a.b::c:").replace(" w,", " /a.b::c,"),
    "keywords as names": TEXT.replace("t =", "nodes =").replace("(t,", "(nodes,"),
    "an alias": TEXT.replace("t = gemm(x, w, c=b);", "[s] = gemm(x, w, c=b); t = s;"),
    "JSON": json.dumps(TWIN, indent=1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_reads_the_same_from_a_file_and_from_bytes(name, tmp_path):
    path = tmp_path / "sample.webnn"
    path.write_bytes(SPELLINGS[name].encode())
    for source in (path, path.read_bytes()):
        assert [y.tolist() for y in run(source, FEEDS)] == [[[4]], [[5]]]


def test_a_session_has_the_files_names_and_sizes():
    session = flowrt.InferenceSession(TEXT.encode())
    assert [(arg.name, arg.shape) for arg in session.get_inputs() + session.get_outputs()] == [
        ("x", ["rows", 2]),
        ("y", ["rows", 1]),
        ("z", ["rows", 1]),
    ]
    assert session.run(["t"], FEEDS)[0].tolist() == [[4, 5]]
    assert session.get_modelmeta().graph_name == "sample"


def test_a_file_that_the_first_release_wrote_still_opens():
    assert_match(run(STORED, {"pixels": networks.PIXELS}), networks.classifier_in_numpy())


def test_a_loaded_graph_is_saved_as_it_was_even_over_itself(tmp_path):
    builder, path = webnn.MLGraphBuilder.new_uncompiled(), tmp_path / "net.webnn"
    builder.save(networks.classifier(builder)[0], path)
    first = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    webnn.MLGraph.load(path).save(path)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == first
    assert first.keys() == {"net.webnn", "net.safetensors"}


@pytest.mark.parametrize("name", ["operand_1", "true", "nodes", "constant_0", "a.b/c"])
def test_an_awkward_name_survives_saving(name, tmp_path):
    builder = webnn.MLGraphBuilder.new_uncompiled()
    x, two = builder.input(name, [1, 1]), builder.constant([[2.0]])
    builder.save({"y": builder.gemm(x, two, c=two)}, tmp_path / "a.webnn")
    assert run(tmp_path / "a.webnn", {name: np.float32([[5]])})[0].tolist() == [[12]]


@pytest.mark.parametrize(
    ("output", "file", "message"),
    [
        ("a b", "a.webnn", "cannot hold the name 'a b'"),
        ("x", "a.webnn", "both named 'x'"),
        ("y", "a.safetensors", "must end in .webnn"),
    ],
)
def test_what_cannot_be_saved_writes_nothing(output, file, message, tmp_path):
    builder = webnn.MLGraphBuilder.new_uncompiled()
    y = builder.add(builder.input("x", [1]), builder.constant([1.0]))
    with pytest.raises(ValueError, match=message):
        builder.save({output: y}, tmp_path / file)
    assert not any(tmp_path.iterdir())


def test_four_bit_constants_are_packed_low_half_first(tmp_path):
    builder = webnn.MLGraphBuilder.new_uncompiled()
    packed = builder.constant([-8, 7, -1], data_type="int4")
    builder.save({"y": builder.cast(packed, "int8")}, tmp_path / "a.webnn")
    assert (tmp_path / "a.safetensors").read_bytes().endswith(b"\x78\x0f")
    assert run(tmp_path / "a.webnn", {})[0].tolist() == [-8, 7, -1]


WEIGHTS = np.arange(100, dtype=np.float32)


@pytest.fixture
def weighted(tmp_path):
    path = tmp_path / "net.webnn"
    path.write_text(HEADER + "consts { a.w: f32[100]; } nodes { y = neg(a.w); } outputs { y; } }")
    return path


@pytest.mark.parametrize(
    ("file", "key", "dtype"),
    [("net", "a.w", np.float32), ("model", "a_w", np.float32), ("net", "a.w", ml_dtypes.bfloat16)],
)
def test_weights_are_found_in_safetensors(weighted, file, key, dtype):
    tensors = {"other": np.ones(3, np.int64), key: WEIGHTS.astype(dtype)}
    save_file(tensors, weighted.with_name(f"{file}.safetensors"))
    assert_match(run(weighted, {}), [-WEIGHTS])


def test_weights_are_found_in_a_blob_with_a_manifest(weighted):
    blob, manifest = weighted.with_name("b.bin"), weighted.with_name("manifest.json")
    blob.write_bytes(b"odd" + WEIGHTS.tobytes())
    manifest.write_text(json.dumps({"tensors": {"a.w": {"byteOffset": 3, "byteLength": 400}}}))
    graph = webnn.MLGraph.load(weighted, manifest, blob)
    assert_match([new_context().compute(graph, {})["y"]], [-WEIGHTS])
    blob = blob.rename(weighted.with_suffix(".weights"))
    assert_match(run(weighted, {}), [-WEIGHTS])
    blob.write_bytes(b"short")
    with pytest.raises(InvalidGraph, match="outside the 5 bytes"):
        load_model(weighted)


def test_a_graph_on_the_hub_brings_its_weights(weighted, monkeypatch):
    def download(file):
        if file.path.name == "model.safetensors":
            save_file({"a.w": WEIGHTS}, weighted.with_name(file.path.name))
        if not weighted.with_name(file.path.name).exists():
            raise NoSuchFile(str(file))
        return weighted.with_name(file.path.name)

    monkeypatch.setattr(HubFile, "download", download)
    assert_match(run("hf://owner/repo/net.webnn", {}), [-WEIGHTS])


def test_the_command_line_takes_the_file(tmp_path):
    np.save(tmp_path / "x.npy", networks.PIXELS)
    flags = ["--input", f"pixels={tmp_path / 'x.npy'}", "--output", tmp_path / "y.npz"]
    subprocess.run([sys.executable, "-m", "flowrt", "run", STORED, *flags], check=True)
    assert_match(list(np.load(tmp_path / "y.npz").values()), networks.classifier_in_numpy())


def test_wrong_weights_are_refused_by_name(weighted):
    with pytest.raises(NoSuchFile, match=r"none of 'net\.safetensors'"):
        load_model(weighted)
    with pytest.raises(InvalidGraph, match="pass its path"):
        load_model(weighted.read_bytes())
    sidecar = weighted.with_suffix(".safetensors")
    for tensors, message in [
        ({"b": WEIGHTS}, "holds no tensor 'a.w'"),
        ({"a.w": WEIGHTS.reshape(10, 10)}, r"declared float32\[100\], but .* F32\[10, 10\]"),
        ({"a.w": WEIGHTS.astype(np.int32)}, r"holds I32\[100\]"),
    ]:
        save_file(tensors, sidecar)
        with pytest.raises(InvalidGraph, match=f"line 2, column 10, constant 'a.w': .*{message}"):
            load_model(weighted)
    sidecar.write_bytes(sidecar.read_bytes()[:-1])
    with pytest.raises(InvalidGraph, match=r"'net\.safetensors' is damaged"):
        load_model(weighted)


DAMAGE = [
    ("v1", "v3", "line 1, column 22: it has version 3"),
    ("c=b);", "c=b)", "line 6, column 5: expected ';'"),
    ("z; }\n}\n", "z", "line 8, .*the end of the file, which may be truncated"),
    ("f32[2]", "f64[2]", "line 3, column 42: a type is one of f32"),
    ("0.5", ".5", "line 3, column 33: expected a number, found '.5"),
    ("gemm", "gem", "line 5, column 9, gem: .*did you mean gemm"),
    ("(x, w", "(x, z", "line 5, .*no operand 'z' is defined before it"),
    ("c=b", "c=b, alfa=2", "line 5, .*no option 'alfa'"),
    ("c=b", "c=b, c=b", "line 5, column 25: 'c' is given twice"),
    ("c=b", "b, c=b", "line 5, .*c is given twice"),
    ("c=b", "c=3", "line 5, .*no operand has the number 3"),
    ("splits=2", "2", "line 6, .*give other arguments as key=value"),
    ("splits=2", "splits=1", "line 6, .*gives 1 results, but 2 are named"),
    ("t =", "w =", "line 5, .*'w' is defined twice"),
    ("f32[2, 2]", "f32[3, 2]", "line 5, .*inner dimensions must match"),
    ("f32[2, 2]", "i8[2, 2]", "line 3, .*int8 cannot hold 0.5"),
    ("f32[2, 2]", "f32[-2, 2]", "line 3, .*from 0 to"),
    ("f32[2, 2]", "f32[99999, 99999]", "line 3, .*past the limit"),
    ("0,64", "0,640", "line 3, .*from 0 to 255"),
    (",0,64", "", "line 3, .*needs 8 bytes, but it holds 6"),
    ("y; z;", "y; y;", "line 8, column 16, output 'y': it is listed twice"),
    ("y; z;", "", "lists no outputs"),
    ("c=b", "c=" + "[" * 10**5, "line 5, .*nest past the limit of 16"),
    ("0.5", "9" * 10**5, "line 3, .*past the limit of 400 digits"),
    ("gemm", "\x1b[2J", r"line 5, column 9: .*found '\\x1b\[2J"),
    (TEXT, "", "it is empty"),
    (TEXT, "<html>", "an HTML or XML page"),
    (TEXT, '{"a": 1,,}', "line 1, column 9: Expecting"),
    (TEXT, '{"a":' * 10**5, "nest too deeply"),
    (TEXT, '{"a": 1}', "lacks .format"),
]


@pytest.mark.parametrize(("old", "new", "message"), DAMAGE, ids=[case[2] for case in DAMAGE])
def test_damage_is_refused_with_its_place_and_cause(old, new, message, tmp_path):
    assert old in TEXT
    (tmp_path / "bad.webnn").write_text(TEXT.replace(old, new))
    with pytest.raises(InvalidGraph, match=rf"bad\.webnn'.*{message}"):
        flowrt.InferenceSession(tmp_path / "bad.webnn")


def test_other_encodings_and_excess_are_refused(tmp_path, monkeypatch):
    path = tmp_path / "bad.webnn"
    path.write_text(TEXT, encoding="utf-16")
    with pytest.raises(InvalidGraph, match="line 1, column 1: it is not UTF-8"):
        load_model(path)
    with path.open("wb") as file:
        file.truncate(document.MAX_FILE_BYTES + 1)
    with pytest.raises(InvalidGraph, match="past the limit of 67,108,864 bytes"):
        load_model(path)
    with pytest.raises(InvalidGraph, match="line 2: the text is past the limit of 1,000,000"):
        load_model((HEADER + "outputs {" + "y;" * 10**6).encode())
    monkeypatch.setattr(document, "MAX_TOKENS", 50)
    with pytest.raises(ValueError, match="past the limit of 50 tokens"):
        builder = webnn.MLGraphBuilder.new_uncompiled()
        builder.save(networks.classifier(builder)[0], path)


ODD_TOKENS = '0 -1 1.5 1e999 4294967295 99999999999999999999 null true "" "x" [] [[1]] {} {a:1}'


def mutated(text, chance):
    tokens = re.findall(r'"[^"]*"|[\w.]+|\s+|.', text)
    words = [index for index, token in enumerate(tokens) if re.match(r'[\w"]', token)]
    for _ in range(chance.randint(1, 2)):
        at, other = chance.choice(words), tokens[chance.choice(words)]
        tokens[at] = chance.choice([other, other, chance.choice(ODD_TOKENS.split()), ""])
    raw = bytearray("".join(tokens).encode())
    if chance.random() < 0.1:
        raw[chance.randrange(len(raw))] = chance.randrange(256)
    return raw[: chance.randrange(len(raw))] if chance.random() < 0.05 else raw


@pytest.mark.parametrize("text", [TEXT, json.dumps(TWIN), STORED.read_text()], ids=range(3))
def test_a_mutated_file_compiles_or_is_refused_with_a_place(text, tmp_path):
    chance, path, refused = random.Random(8), tmp_path / STORED.name, 0
    shutil.copy(STORED.with_suffix(".safetensors"), tmp_path)
    for _ in range(250):
        path.write_bytes(mutated(text, chance))
        try:
            flowrt.InferenceSession(path)
        except InvalidGraph as error:
            assert re.match(r"'.*\.webnn'(, .+: .| lists no outputs)", str(error))
            refused += 1
    assert 125 < refused < 250


def test_mutated_weights_load_or_are_refused(tmp_path):
    chance, original = random.Random(8), STORED.with_suffix(".safetensors").read_bytes()
    path, refused = Path(shutil.copy(STORED, tmp_path)), 0
    for _ in range(150):
        raw = bytearray(original)
        raw[chance.randrange(400)] = chance.choice(b'0123456789",[]\0\xff')
        path.with_suffix(".safetensors").write_bytes(raw)
        try:
            load_model(path)
        except FlowrtError as error:
            assert "classifier.safetensors" in str(error)
            refused += 1
    assert refused > 75

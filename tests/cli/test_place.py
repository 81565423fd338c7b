import json
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from tests.backends.wse.contest_files import GRAPH, saved
from tests.backends.wse.decoders import CONFIG, decoder
from tests.backends.wse.wafers import convnet, detector, embedder, fabric
from tests.support import normal, parse

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def model(tmp_path):
    onnx.save(convnet()[0], tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_place_prints_modelled_figures_and_draws_them(flowrt_command, model, tmp_path):
    shown = flowrt_command("place", model, "--fabric", fabric(tmp_path, 2, 2), "-o", "f.png")
    assert shown.code == 0 and "too small to pay for its transfers" in shown.err
    for figure in ("latency", "throughput", "utilization", "bottleneck"):
        assert f"Modelled {figure}" in shown.out
    assert "2 epochs" in shown.out
    assert (tmp_path / "f.png").read_bytes().startswith(b"\x89PNG")


def test_the_picture_holds_every_kernel_and_route_and_keeps_names_as_text(flowrt_command, tmp_path):
    model, name = convnet()[0], '<script>&"\x1b'
    model.graph.node[0].name = name
    onnx.save(model, tmp_path / "m.onnx")
    shown = flowrt_command("place", "m.onnx", "--device", "wse3", "-o", "f.svg", "--json")
    (summary,) = json.loads(shown.out)["floorplans"].values()
    assert summary["modelled"] and summary["device"] == "WSE-3"
    picture = ElementTree.parse(tmp_path / "f.svg")
    drawn = [rect.get("data-nodes") for rect in picture.iter(f"{SVG}rect") if rect.get("data-node")]
    assert sorted(map(json.loads, drawn)) == sorted(p["nodes"] for p in summary["placements"])
    assert [name, "stem_relu"] in map(json.loads, drawn)
    assert len(list(picture.iter(f"{SVG}polyline"))) == 3 * len(summary["routes"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "cpu"], "--device must be one of wse"),
        (["--output", "x.paint"], "must end in .svg"),
        (["--check", "x.paint"], "needs a .kgraph"),
        (["--wafer-dtype", "int8"], "wafer_dtype must be"),
        (["--fabric", "absent.toml"], "absent.toml"),
        (["--place", "stem"], "takes PATTERN=DEVICE"),
        (["--place", "absent=cpu"], "matches no node"),
        (["--decode"], "needs a model with a key-value cache"),
        (["--context", "1"], "context must be 2 to"),
        (["--decode", "--input", "x.npy"], "takes no --input"),
    ],
)
def test_a_mistake_gets_its_cause(flowrt_command, model, arguments, cause):
    shown = flowrt_command("place", model, *arguments)
    assert shown.code == 1 and cause in shown.err and not shown.out


def test_a_model_with_nothing_for_the_wafer_says_why(flowrt_command, tmp_path):
    onnx.save(parse("g (float[8] x) => (float[8] y) { y = Atan(x) }"), tmp_path / "m.onnx")
    shown = flowrt_command("place", "m.onnx")
    assert shown.code == 1 and "no wafer kernel for Atan" in shown.err


def test_a_contest_graph_is_solved_written_and_checked(flowrt_command, tmp_path):
    graph = saved(tmp_path, GRAPH)
    solved = flowrt_command("place", graph, "--effort", 0, "--output", "x.paint", "--json")
    checked = flowrt_command("place", graph, "--check", "x.paint", "--json")
    assert json.loads(solved.out) == json.loads(checked.out)
    assert json.loads(solved.out)["kernels"] == 3
    broken = flowrt_command("place", saved(tmp_path, GRAPH.replace("dblock[ 2] f=8", "dblock[ 2]")))
    assert broken.code == 1 and "small.kgraph" in broken.err


def test_the_demo_says_that_it_splits_its_model(flowrt_command, tmp_path):
    shown = flowrt_command("demo").out
    assert "explicit placement" in shown and "Modelled latency" in shown
    assert shown.index("digits/s on this CPU") < shown.index("wse")
    assert (tmp_path / "flowrt-demo" / "floorplan.svg").exists()


def test_a_model_that_only_moves_data_has_nothing_to_place(flowrt_command):
    onnx.save(parse("g (float[2,4] x) => (float[4,2] y) { y = Transpose(x) }"), "m.onnx")
    shown = flowrt_command("place", "m.onnx")
    assert shown.code == 1 and "nothing to place" in shown.err and not shown.out


def test_a_contest_graph_refuses_a_models_flags(flowrt_command, tmp_path):
    shown = flowrt_command("place", saved(tmp_path, GRAPH), "--fabric", fabric(tmp_path, 2, 2))
    assert shown.code == 1 and "sets its own sizes and fabric" in shown.err


def placed(flowrt_command, model, *arguments):
    onnx.save(model, "m.onnx")
    shown = flowrt_command("place", "m.onnx", "--json", *arguments)
    assert shown.code == 0, shown.err
    return json.loads(shown.out)


def test_a_detector_is_placed_at_the_sizes_that_its_input_gives(flowrt_command, tmp_path):
    sizes = "--dim", "H=32", "--dim", "W=48", "--fabric", fabric(tmp_path, 20, 20)
    assert placed(flowrt_command, detector(), *sizes)["arithmetic_on_wafer"] > 0.95


def test_sizes_that_leave_nodes_empty_are_pointed_out(flowrt_command, tmp_path):
    text = "g (float[1,1,T] x) => (float[1,2,?] y) { e = Exp(x) [wide] y = Conv(e, w) }"
    onnx.save(parse(text, w=normal(2, 1, 129)), "m.onnx")
    shown = flowrt_command("place", "m.onnx", "--fabric", fabric(tmp_path, 4, 4))
    assert "leave out 1 node, from 'wide' on" in shown.err
    assert "yes, but these sizes leave 1 node empty" in shown.out


def test_place_takes_a_placement(flowrt_command, tmp_path):
    def inputs(*rules):
        summary = placed(flowrt_command, embedder(), "--fabric", fabric(tmp_path, 30, 30), *rules)
        (floorplan,) = summary["floorplans"].values()
        return sum(route["source"] is None for route in floorplan["routes"])

    assert (inputs(), inputs("--place", "add*=wse")) == (1, 3)


@pytest.mark.minilm
def test_minilm_sends_one_embedding_to_the_wafer_unaided(flowrt_command, model_path):
    shown = flowrt_command("place", model_path("minilm"), "--json")
    assert json.loads(shown.out)["total"]["samples_per_second"] >= 65_000


def test_it_says_whether_a_model_fits(flowrt_command, tmp_path):
    layers = parse(
        "g (float[1,64] x) => (float[1,64] y) { a = MatMul(x, u) [last] y = MatMul(a, v) }",
        u=normal(64, 64),
        v=normal(64, 64, seed=1),
    )

    def on(cores, *flags):
        return placed(flowrt_command, layers, "--fabric", fabric(tmp_path, cores, 1, 9000), *flags)

    roomy, tight = on(4), on(2)
    assert (roomy["fits"], tight["fits"]) == (True, False)
    assert (roomy["total"]["weight_bytes"], roomy["total"]["memory_bytes"]) == (32_768, 36_000)
    assert roomy["total"]["fewest_cores"] == tight["total"]["fewest_cores"] == 4
    assert "1.82 times the memory" in tight["fits_reason"] and "float16" in tight["fits_reason"]
    assert on(2, "--place", "last=cpu")["fits_reason"] == "but 50% of its arithmetic is on the CPU"


def test_a_layer_that_fits_nowhere_is_not_called_a_fit(flowrt_command, tmp_path):
    model = parse(
        "g (float[1,64] x) => (float[1,64] y) { a = MatMul(x, u) y = Exp(a) }", u=normal(64, 64)
    )
    summary = placed(flowrt_command, model, "--fabric", fabric(tmp_path, 2, 1, 2000))
    assert not summary["fits"] and "1 node would not fit even alone" in summary["fits_reason"]


def test_a_quantized_model_gets_one_total_and_the_true_reason(flowrt_command, tmp_path):
    layer = """q{0}, s{0}, z{0} = DynamicQuantizeLinear(x{0}) p{0} = MatMulInteger(q{0}, w, z{0})
        f{0} = Cast<to=1>(p{0}) x{1} = Mul(f{0}, s{0})"""
    layers = " ".join(layer.format(n, n + 1) for n in range(14))
    model = parse(
        f"g (float[4,64] x0) => (float[4,64] x14) {{ {layers} }}", w=np.eye(64, dtype="i1")
    )
    small = "--fabric", fabric(tmp_path, 4, 4)
    summary = placed(flowrt_command, model, *small)
    latencies = [part["latency_seconds"] for part in summary["floorplans"].values()]
    assert len(latencies) == 14 and summary["total"]["latency_seconds"] == sum(latencies)
    shown = flowrt_command("place", "m.onnx", *small)
    assert len(shown.out.splitlines()) < 40 and shown.out.count("Modelled latency") == 1
    assert "no: most of its arithmetic" in shown.out and "no 8-bit or 4-bit" in shown.out
    assert "refuses most" in shown.err and "too small" not in shown.err


def test_a_decoder_gets_tokens_a_second(flowrt_command, tmp_path):
    small = "--fabric", fabric(tmp_path, 20, 20)
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(CONFIG), newline="\r\n")
    onnx.save(decoder("grouped")[0], "m.onnx")
    for source in (["config.json"], ["m.onnx", "--decode"]):
        shown = flowrt_command("place", *source, *small, "--context", 9, "-o", "f.svg")
        assert "tokens/s for one request" in shown.out and "kept on the wafer" in shown.out
    for size, cause in (("N=4", "one token of one request"), ("M=4", "no free size is named")):
        assert cause in flowrt_command("place", "m.onnx", "--decode", "--dim", size).err
    assert "Try --decode" in flowrt_command("place", "m.onnx", *small).err

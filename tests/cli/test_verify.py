import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from flowrt.backends.cpu.lowerings import registry
from flowrt.backends.cpu.rewrites import fusions
from flowrt.passes import bypass, pipeline, rule
from flowrt.passes.rules import epilogues
from flowrt_kernels.ops.internal.int8_linear import int8_linear
from flowrt_kernels.registry import Operator
from tests.observe.models import layers
from tests.support import normal, parse


@pytest.fixture
def verify(flowrt_command, tmp_path):
    def verdict(*arguments, model=None):
        onnx.save(model or layers(3), tmp_path / "m.onnx")
        result = flowrt_command("verify", "m.onnx", "--json", *arguments)
        found = json.loads(result.out)
        assert result.code == (0 if found["match"] else 1)
        return found

    return verdict


@rule("Sin")
def drop_second_sine(graph, node):
    return bypass(node, node.inputs[0]) if "layer.1" in node.name else None


@pytest.fixture
def wrong_rewrite(monkeypatch):
    monkeypatch.setattr(pipeline, "PIPELINE", [*pipeline.PIPELINE, [drop_second_sine]])


@pytest.mark.parametrize(
    "arguments", ["", "--against onnxruntime --stages 2", "--place *=wse --against cpu"]
)
def test_a_right_model_passes(verify, arguments):
    found = verify(*arguments.split())
    assert found["match"]
    assert [*found["errors"]] == ["/net/layer.2/Sin_output_0"]


@pytest.mark.parametrize("against", ["numpy", "onnxruntime"])
def test_a_wrong_rewrite_is_named(verify, wrong_rewrite, against):
    found = verify("--against", against)
    assert (found["cause"], found["rewrites"]) == ("rewrite", ["drop_second_sine"])
    assert found["first"]["tensor"] == "/net/layer.2/Relu_output_0"


def test_the_message_gives_the_remedy(flowrt_command, wrong_rewrite, tmp_path):
    onnx.save(layers(3), tmp_path / "m.onnx")
    result = flowrt_command("verify", "m.onnx")
    assert result.code == 1
    assert 'options.disabled_rewrites = {"drop_second_sine"}' in result.out


def plant_wrong_fusion(monkeypatch):
    """It only applies after make_linear, and asking for the product would hide it."""

    @rule("Add")
    def lose_bias(graph, add):
        proposal = epilogues.fuse_bias.start(graph)(add)
        if proposal is None:
            return None
        return replace(proposal, new=[replace(n, inputs=n.inputs[:2]) for n in proposal.new])

    stages = [(lose_bias, *s) if epilogues.fuse_bias in s else s for s in fusions.STAGES]
    monkeypatch.setattr(fusions, "STAGES", stages)


def test_a_wrong_fusion_is_blamed_and_not_the_rule_before_it(verify, monkeypatch):
    plant_wrong_fusion(monkeypatch)
    found = verify()
    assert found["rewrites"] == ["lose_bias"]
    assert found["first"]["tensor"] == "/net/layer.0/Relu_output_0"


def test_two_wrong_rewrites_are_both_named(verify, monkeypatch, wrong_rewrite):
    plant_wrong_fusion(monkeypatch)
    assert verify()["rewrites"] == ["drop_second_sine", "lose_bias"]


def test_a_wrong_vector_kernel_is_not_blamed_on_the_rewrite_that_leads_to_it(verify, monkeypatch):
    lower = registry.find_lowering(epilogues.LINEAR)

    def forget_activation(site):
        if "layer.1" in site.node.name:
            site = replace(site, node=replace(site.node, attributes={"transposed": 0}))
        return lower(site)

    monkeypatch.setitem(registry._lowerings, epilogues.LINEAR, forget_activation)
    found = verify()
    assert (found["cause"], found["rewrites"]) == ("kernel", [])
    assert found["first"]["tensor"] == "/net/layer.1/Relu_output_0"
    assert found["step"] == "node '/net/layer.1/dense/MatMul' (flowrt.Linear) on cpu:0"


def test_a_wrong_numpy_operator_shows_against_onnxruntime(verify, monkeypatch):
    bind = Operator.bind
    monkeypatch.setattr(
        Operator, "bind", lambda op, *rest: np.cos if op.name == "Sin" else bind(op, *rest)
    )
    found = verify("--against", "onnxruntime", "--kernels", "numpy")
    assert (found["cause"], found["first"]["node"]) == ("operator", "node '/net/layer.0/Sin' (Sin)")


def test_half_precision_on_the_wafer_needs_a_tolerance(verify):
    half = ["--place", "*=wse", "--wafer-dtype", "bfloat16", "--against", "cpu"]
    found = verify(*half)
    assert found["cause"] == "kernel"
    assert "layer.0" in found["step"]
    assert verify(*half, "--tolerance", "0.1")["match"]


def test_random_numbers_are_not_a_fault(verify):
    text = "g (float[9] x) => (float[9] y) { r = RandomNormalLike(x) y = Add(x, r) }"
    found = verify(model=parse(text))
    assert (found["cause"], found["first"]["tensor"]) == ("random", "r")


def test_external_weights_reach_onnxruntime(flowrt_command, tmp_path):
    (tmp_path / "far").mkdir()
    model = parse("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, tmp_path / "far" / "m.onnx", save_as_external_data=True)
    assert flowrt_command("verify", "far/m.onnx", "--against", "onnxruntime").code == 0


@pytest.mark.parametrize("against", ["numpy", "onnxruntime"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("minilm", marks=pytest.mark.minilm),
        pytest.param("resnet50", marks=pytest.mark.heavy),
        pytest.param("vit", marks=pytest.mark.heavy),
    ],
)
def test_the_real_models_pass(flowrt_command, model_path, name, against):
    assert flowrt_command("verify", model_path(name), "--against", against).code == 0


@pytest.mark.parametrize("against", ["", "--against=numpy", "--against=onnxruntime"])
def test_a_lower_precision_is_measured_and_does_not_fail(flowrt_command, tmp_path, against):
    x, w = normal(9, 128), normal(128, 128, seed=1)
    body = "y = MatMul(x, w)\n size = Shape(y)"
    model = parse(f"g (float[N,128] x) => (float[] y, int64[] size) {{ {body} }}", w=w)
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    command = "verify", "m.onnx", "--precision=int8", "-i", "x=x.npy", *against.split()
    result = flowrt_command(*command, "--json")
    found, y, exact = json.loads(result.out), int8_linear(x, w), x @ w
    error = abs(y - exact).max() / abs(exact).max()
    distance = 1 - (y * exact).sum(dtype=float) / np.sqrt((y**2.0).sum() * (exact**2.0).sum())
    assert result.code == 0
    assert found["errors"] == {"y": pytest.approx(error, rel=1e-3), "size": 0}
    assert found["cosines"] == {"y": pytest.approx(1 - distance, abs=1e-6), "size": None}
    text = flowrt_command(*command)
    assert text.code == 0
    assert f"{error:.1e}" in text.out

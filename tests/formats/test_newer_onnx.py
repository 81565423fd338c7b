"""A newer onnx package does not widen what flowrt accepts."""

import subprocess
import sys

import onnx
import pytest
from onnx import defs

from flowrt import errors
from flowrt.formats import load_model
from flowrt.formats.onnx.versions import NEWEST_IR_VERSION, NEWEST_OPSETS
from flowrt_kernels import registry
from tests.support import parse

UNDER_A_NEWER_ONNX = """
import numpy as np, onnx, onnx.parser, pytest
from onnx import defs

for domain, (first, last) in defs.C.schema_version_map().items():
    defs.C.set_domain_to_version(domain, first, last + 1)
onnx.IR_VERSION += 1

import flowrt.backend
from flowrt.formats import load_model
from flowrt.formats.onnx.versions import NEWEST_IR_VERSION as IR, NEWEST_OPSETS

def load(node, ir=IR, standard=NEWEST_OPSETS[""], ml=NEWEST_OPSETS["ai.onnx.ml"]):
    header = f'<ir_version: {ir}, opset_import: ["": {standard}, "ai.onnx.ml": {ml}]>'
    load_model(onnx.parser.parse_model(header + "g (float[1] x) => (float[1] y) {" + node + "}"))

for node, newer in [
    ("y = Neg(x)", {"ir": onnx.IR_VERSION}),
    ("y = Neg(x)", {"standard": defs.onnx_opset_version()}),
    ("y = Constant<value_floats = [1.0]>()", {"standard": defs.onnx_opset_version()}),
    ("y = ai.onnx.ml.Binarizer(x)", {"ml": defs.onnx_ml_opset_version()}),
]:
    load(node)
    with pytest.raises(flowrt.errors.Fail, match="the newest that flowrt implements"):
        load(node, **newer)

node = onnx.helper.make_node("Neg", ["x"], ["y"])
assert flowrt.backend.run_node(node, [np.int64([1])])[0].tolist() == [-1]
"""


def test_later_opsets_and_ir_versions_are_refused():
    subprocess.run([sys.executable, "-c", UNDER_A_NEWER_ONNX], check=True, timeout=120)


def test_the_limits_are_those_of_the_onnx_that_the_suite_checks_against():
    assert {name: last for name, (_, last) in defs.C.schema_version_map().items()} == NEWEST_OPSETS
    assert onnx.IR_VERSION == NEWEST_IR_VERSION


def test_a_new_operator_of_a_preview_domain_is_not_expanded(monkeypatch):
    domain = "ai.onnx.preview"
    schema = next(s for s in defs.get_all_schemas() if s.domain == domain)
    monkeypatch.delitem(registry.all_operators(), (domain, schema.name))
    monkeypatch.setattr("flowrt.formats.onnx.operators._standard_function", pytest.fail)
    with pytest.raises(errors.NotImplemented, match=schema.name):
        load_model(parse(f"g (float[1] x) => (float[1] y) {{ y = {domain}.{schema.name}(x) }}"))


def test_a_later_element_type_or_attribute_is_refused():
    model = parse("g (float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.input[0].type.tensor_type.elem_type = max(onnx.TensorProto.DataType.values()) + 1
    with pytest.raises(errors.InvalidGraph, match="element type"):
        load_model(model)
    with pytest.raises(errors.InvalidGraph, match="unknown attribute 'later'"):
        load_model(parse("g (float[1] x) => (float[1] y) { y = Neg<later = 1>(x) }"))

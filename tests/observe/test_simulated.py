"""A back end other than the wafer gets modelled times and a picture through `SimulatedBackend`."""

import json

import numpy as np
import onnx.parser

import flowrt
from flowrt.extend import Span

MODEL = """<ir_version: 10, opset_import: ["": 21]>
g (float[N,4] x) => (float[N,4] y) { [flip] y = Neg(x) }"""


class Toy:
    """The back end, its program and its floorplan in one. A row takes it a modelled second."""

    def refuses(self, graph, node):
        return None

    def cost(self, graph, node, sizes):
        return 0.0

    def compile(self, partition, weights):
        [self.node] = partition.graph
        return self

    def run(self, inputs, context):
        return [-inputs[0]]

    def floorplan(self, program, sizes, names, shared):
        self.span = Span(names[program.node], "negator", 0, 0.0, float(sizes["N"]))
        return self

    def spans(self):
        return [self.span]

    def lines(self):
        return ["one negator"]

    def svg(self, *, caption=True):
        return "toy-picture"


def test_its_modelled_time_and_picture_reach_the_trace_and_the_report(tmp_path, monkeypatch):
    monkeypatch.setitem(flowrt.device.backend._factories, "toy", lambda settings: Toy())
    options = flowrt.SessionOptions(device="toy")
    with flowrt.InferenceSession(onnx.parser.parse_model(MODEL), options) as session:
        trace = session.profile({"x": np.ones((3, 4), np.float32)}, runs=1)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    [modelled] = [event for event in events if event["cat"] == "Modelled"]
    assert (modelled["name"], modelled["dur"]) == ("flip (modelled)", 3_000_000)
    trace.report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "toy-picture" in page and '"simulated":["toy' in page

"""Runners compute a model's tensors, inner ones included, for one set of feeds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from flowrt.backends.cpu import CpuBackend
from flowrt.backends.cpu.rewrites import fusions
from flowrt.device.backend import Partition, RunContext
from flowrt.device.settings import Settings
from flowrt.errors import Fail, InvalidArgument
from flowrt.graph import Graph
from flowrt.graph.infer import infer_graph
from flowrt.graph.model import Model
from flowrt.graph.weights import WeightStore
from flowrt.observe.benchmark.peers import import_onnxruntime
from flowrt.observe.trace import Trace
from flowrt.partition.variant import Variant, specialize
from flowrt.passes import Rewrite, prune, rewrite, simplify
from flowrt_kernels.specs import Value

Values = Mapping[str, Value]


class Runner(Protocol):
    def compute(self, names: Sequence[str]) -> Values:
        """The named tensors, less any that it cannot give."""


class Session(Protocol):
    def run(self, output_names: Sequence[str], input_feed: Values, /) -> list[Value]: ...

    def profile(self, feeds: Values, runs: int) -> Trace: ...


@dataclass(frozen=True)
class SessionRunner:
    session: Session
    feeds: Values

    def compute(self, names: Sequence[str]) -> Values:
        return dict(zip(names, self.session.run(names, self.feeds), strict=True))

    def steps(self) -> dict[str, str]:
        """The step that writes each value. Asking for these alone leaves the fusions in place."""
        run = self.session.profile(self.feeds, 1)._runs[0]
        return {
            value: f"{step.node} on {task.device}"
            for task in run.tasks
            for step in task.steps
            for value in step.node.writes
        }


@dataclass(frozen=True)
class NumpyRunner:
    """The plain NumPy operators, which tell a wrong rewrite from a wrong kernel behind it."""

    model: Model
    feeds: Values
    variant: Variant
    disabled: frozenset[str] | None = None
    """None runs the model as written. A set runs it after all the rewrites but these."""

    def compute(self, names: Sequence[str]) -> Values:
        graph, _ = self.rewritten(names)
        backend = CpuBackend(Settings(kernels="numpy"))
        program = backend.compile(Partition("verify", "cpu:0", graph), WeightStore())
        results = program.run([self.feeds[name] for name in graph.inputs], RunContext())
        return dict(zip(names, results, strict=True))

    def rewritten(self, names: Sequence[str]) -> tuple[Graph, list[Rewrite]]:
        graph = specialize(self.model, replace(self.variant, outputs=tuple(names)))
        prune(graph)
        infer_graph(graph)
        if self.disabled is None:
            return graph, []
        edits = simplify(graph, self.disabled)
        return graph, edits + rewrite(graph, *fusions.STAGES, disabled=self.disabled)


class OnnxruntimeRunner:
    """An installed ONNX Runtime, with its own rewrites off so that every tensor exists."""

    def __init__(self, path: str | None, feeds: Values) -> None:
        try:
            onnxruntime = import_onnxruntime()
        except ImportError as error:
            raise InvalidArgument(f"cannot compare with onnxruntime: {error}") from error
        if path is None:
            raise InvalidArgument("comparing with onnxruntime needs the model's file")
        self._runtime, self._path, self._feeds = onnxruntime, Path(path), feeds

    def compute(self, names: Sequence[str]) -> Values:
        try:
            session, known = self._open(names)
            results = session.run(known, dict(self._feeds))
        except Exception as error:  # its exception classes have no base of their own
            raise Fail(f"onnxruntime cannot run this model: {error}") from error
        return {name: _as_value(value) for name, value in zip(known, results, strict=True)}

    def _open(self, names: Sequence[str]) -> tuple[Any, list[str]]:
        import onnx

        model = onnx.load(self._path, load_external_data=False)
        outputs = {output.name for output in model.graph.output}
        inner = {name for node in model.graph.node for name in node.output} - outputs
        model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in names if n in inner)
        options = self._runtime.SessionOptions()
        options.graph_optimization_level = self._runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self._path.parent.resolve())
        )
        session = self._runtime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        return session, [name for name in names if name in inner or name in outputs]


def _as_value(value: Any) -> Value:
    return np.asarray(value) if isinstance(value, np.generic) else value

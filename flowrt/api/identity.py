"""What decides a session's results. A data-set job resumes only if all of it is the same."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from flowrt.api.engine import Engine
from flowrt.datasets.identity import files_digest
from flowrt.device.settings import Settings
from flowrt.graph import Graph
from flowrt.graph.model import Model
from flowrt_kernels.dtypes import STRING, Array

# Stages only decide where nodes run. Every other setting counts, so a new one cannot be forgotten.
_IGNORED = ("stages", "stage_bytes")
_OF_THE_DEVICE = ("device", "placement", "fabric", "wafer_dtype")
_NAMES = {
    "precision": "precision",
    "optimize": "optimization level",
    "disabled_rewrites": "choice of rewrites",
}


def engine_identity(engine: Engine) -> dict[str, Any]:
    """Default settings are left out, so that state saved before they existed still matches."""
    model, settings, usual = engine.model, engine.settings, Settings()
    fabric = _file_digest(settings.fabric)
    identity = {
        "model": [model_digest(model), attributes_digest(model)],
        "device": [settings.device, settings.placement, fabric, settings.wafer_dtype],
    }
    for name in (field.name for field in fields(Settings)):
        value = getattr(settings, name)
        if name not in (*_IGNORED, *_OF_THE_DEVICE) and value != getattr(usual, name):
            identity[_NAMES.get(name, f"choice of {name}")] = value
    return dict(json.loads(json.dumps(identity, default=_plain)))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, _array_digest(value)]
    if isinstance(value, set | frozenset):
        return sorted(value)
    return dict(value) if hasattr(value, "keys") else str(value)


def _file_digest(path: str | None) -> str | None:
    return path and files_digest(Path(path), [Path(path)])


def _structure_digest(model: Model) -> str:
    """Stands for the file of a model that was loaded from memory, or whose file is gone."""
    facts = [
        [graph.inputs, graph.outputs, {name: w.read().shape for name, w in graph.constants.items()}]
        + [[n.op, n.operator.since, n.inputs, n.outputs, n.attributes] for n in graph]
        for graph in _graphs(model.graph)
    ]
    return _joined([json.dumps([facts, repr(model.inputs)], default=_plain)])


def model_digest(model: Model) -> str:
    """A hash of the model's file and of its weights, which may be in other files."""
    weights = [weight for graph in _graphs(model.graph) for weight in graph.constants.values()]
    weights += model.defaults.values()
    has_file = model.path and Path(model.path).is_file()
    structure = _file_digest(model.path) if has_file else _structure_digest(model)
    return _joined([structure or "", *(_array_digest(w.read()) for w in weights)])


def attributes_digest(model: Model) -> str:
    """A hash of the tensors in node attributes, which may be in other files too."""
    nodes = [node for graph in _graphs(model.graph) for node in graph]
    values = [value for node in nodes for value in node.attributes.values()]
    items = [item for value in values for item in (value if isinstance(value, tuple) else [value])]
    return _joined(_array_digest(item) for item in items if isinstance(item, np.ndarray))


def _graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in graph:
        for body in node.subgraphs.values():
            yield from _graphs(body)


def _array_digest(array: Array) -> str:
    array = array.ravel()
    content = repr(array.tolist()).encode() if array.dtype == STRING else array.view("u1").data
    return hashlib.blake2b(content).hexdigest()


def _joined(digests: Iterable[str]) -> str:
    return hashlib.blake2b("".join(digests).encode(), digest_size=16).hexdigest()

"""A loaded model: its graph as written, and what its file says about it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from flowrt.graph.graph import Graph
from flowrt.graph.weights import Weight
from flowrt_kernels.specs import Spec


@dataclass(frozen=True)
class ModelMetadata:
    """The fields of ONNX Runtime's class of this name."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    """Immutable: each plan of the model starts from a copy of `graph`.

    In declared specs a named size is `sizes.symbol(name, least=1)`, and a size without a name is
    `sizes.unknown()`.
    """

    graph: Graph
    """Shapes are not inferred yet. Its inputs include those that have `defaults`."""
    inputs: Mapping[str, Spec]
    outputs: Mapping[str, Spec]
    defaults: Mapping[str, Weight] = field(default_factory=dict)
    """Initializers that a feed may override."""
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    path: str | None = None
    denotations: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """ONNX's dimension denotations, such as DATA_BATCH, for each input. "" where there is none."""

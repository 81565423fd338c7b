"""Convert the records of a `.pfm` file to a `Model`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from graphlib import CycleError, TopologicalSorter

from flowrt import errors
from flowrt.formats.assembly import Assembly, Term
from flowrt.formats.extents import Bytes
from flowrt.formats.onnx.declarations import blame, printable
from flowrt.formats.pfm.operators import LOWERINGS, lower
from flowrt.formats.pfm.records import NodeRecord, Records, read_records
from flowrt.graph.model import Model, ModelMetadata
from flowrt_kernels import sizes

_NAMES_SHOWN = 12


def read_pfm(content: Bytes, label: str) -> Model:
    """`label` names the file in messages."""
    return _Converter(read_records(content, label), label).model()


class _Converter:
    def __init__(self, records: Records, label: str) -> None:
        self._records = records
        self._label = label
        self._assembly = Assembly()
        self._values: dict[str, Term] = {}

    def model(self) -> Model:
        records = self._records
        self._require_known_operators()
        for initializer in records.initializers:
            with self._blame(initializer.offset, "initializer", initializer.name):
                self._define(initializer.name, self._assembly.constant(initializer.weight))
        inputs = self._inputs()
        for node in self._sorted_nodes():
            with self._blame(node.offset, f"{node.op} node", node.name):
                self._add(node)
        outputs = {}
        for declared in records.outputs:
            with self._blame(declared.offset, "output", declared.name):
                outputs[declared.name] = self._read(declared.name)
        if not outputs:
            raise errors.InvalidGraph(f"{self._label} declares no output")
        names = {term: name for name, term in self._values.items()}
        metadata = ModelMetadata(producer_name="PyFlameRT", graph_name=records.name)
        return self._assembly.model(inputs, outputs, names, metadata)

    def _inputs(self) -> dict[str, Term]:
        inputs, stored = {}, set(self._values)
        for declared in self._records.inputs:
            if declared.name not in stored:
                shape = tuple(sizes.unknown() if dim < 0 else dim for dim in declared.dims)
                with self._blame(declared.offset, "input", declared.name):
                    inputs[declared.name] = self._assembly.input(declared.dtype, shape)
                    self._define(declared.name, inputs[declared.name])
        return inputs

    def _add(self, node: NodeRecord) -> None:
        self._assembly.origin = node.name or node.op
        inputs = [self._read(name) for name in node.inputs if name]
        results = lower(self._assembly, node.op, inputs, node.attributes)
        for name, term in zip(node.outputs, results, strict=False):
            # A value has only one name, so an input that is passed through needs an Identity.
            self._define(name, term.apply("Identity") if term in inputs else term)

    def _sorted_nodes(self) -> Iterator[NodeRecord]:
        nodes = self._records.nodes
        producers = {name: node for node in nodes for name in node.outputs if name}
        needs = {node: [producers[v] for v in node.inputs if v in producers] for node in nodes}
        try:
            yield from TopologicalSorter(needs).static_order()
        except CycleError as error:
            cycle = error.args[1]
            shown = " -> ".join(printable(node.name) for node in cycle[:_NAMES_SHOWN])
            place = f"{self._label}, byte {cycle[0].offset:,}"
            raise errors.InvalidGraph(f"{place}: its nodes form a cycle: {shown}") from None

    def _require_known_operators(self) -> None:
        unknown = [node for node in self._records.nodes if node.op not in LOWERINGS]
        if unknown:
            counts = Counter(node.op for node in unknown).most_common(_NAMES_SHOWN)
            listed = ", ".join(f"'{printable(op)}' ({count})" for op, count in counts)
            raise errors.NotImplemented(
                f"{self._label}, from byte {unknown[0].offset:,}: it has nodes whose operators "
                f"are not PyFlameRT's: {listed}"
            )

    def _define(self, name: str, term: Term) -> None:
        if not name:
            raise ValueError("it defines a value without a name")
        if name in self._values:
            raise ValueError(f"'{printable(name)}' is defined twice")
        self._values[name] = term

    def _read(self, name: str) -> Term:
        if name not in self._values:
            raise ValueError(f"no node, input or initializer defines '{printable(name)}'")
        return self._values[name]

    def _blame(self, offset: int, kind: str, name: str) -> AbstractContextManager[None]:
        return blame(f"{self._label}, byte {offset:,}, in {kind} '{printable(name)}'")

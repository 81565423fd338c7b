"""Turn a GraphProto into a Graph: subgraphs closed, functions inlined, every name unique."""

import itertools
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from flowrt.errors import InvalidGraph
from flowrt.formats.limits import MAX_CALL_DEPTH, MAX_SUBGRAPH_DEPTH
from flowrt.formats.onnx.attributes import AttributeReader
from flowrt.formats.onnx.constraints import check_form
from flowrt.formats.onnx.declarations import blame, domain_name, printable, read_type, text
from flowrt.formats.onnx.loops import reshape_loop_scalars
from flowrt.formats.onnx.modules import module_scope
from flowrt.formats.onnx.operators import (
    OperatorResolver,
    opset_of,
    read_opsets,
    require_few_inlined,
    require_implemented,
)
from flowrt.formats.onnx.scopes import Argument, Frame, Scope, UniqueNames
from flowrt.formats.onnx.tensors import Locate, read_initializers
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.large import collector_paused_if_large
from flowrt_kernels.registry import Operator, require_operator

# These count their outputs, so an omitted one at the end still matters.
_VARIADIC_OUTPUTS = {"If", "Loop", "Scan", "SequenceMap", "Split"}
_FIRST_IR_WITH_DEFAULTS = 4
_MAX_PREFIX = 400


def build_graph(model: ModelProto, locate: Locate) -> tuple[Graph, dict[str, Weight]]:
    """The main graph, and the initializers that a feed may override."""
    with collector_paused_if_large(len(model.graph.node)):
        return _Builder(model, locate).build()


class _Builder:
    def __init__(self, model: ModelProto, locate: Locate) -> None:
        self._model = model
        self._locate = locate
        self._attributes = AttributeReader(locate)
        self._resolver = OperatorResolver(model)
        self._value_names = UniqueNames()
        self._node_names = UniqueNames(text(node.name) for node in model.graph.node)
        self._main_nodes_named: set[str] = set()
        self._owners: dict[str, Scope] = {}
        self._positions = itertools.count()
        self._call_depth = 0
        self._inlined = 0

    def build(self) -> tuple[Graph, dict[str, Weight]]:
        proto = self._model.graph
        # Only a model from before IR 3 imports nothing, and then everything was opset 1.
        opsets = read_opsets(self._model.opset_import) or {"": 1}
        scope = Scope(Graph(text(proto.name)))
        defaults = self._fill(scope, proto, Frame(opsets))
        self._resolver.require_all_found()
        return scope.graph, defaults

    def _fill(self, scope: Scope, proto: GraphProto, frame: Frame) -> dict[str, Weight]:
        graph = scope.graph
        weights = read_initializers(proto, self._locate)
        overridable = self._model.ir_version >= _FIRST_IR_WITH_DEFAULTS and not scope.depth
        for declared in proto.input:
            name = text(declared.name)
            if overridable or name not in weights:
                graph.inputs.append(self._define(scope, frame, name))
                with blame(f"input {name!r}"):
                    graph.specs[graph.inputs[-1]] = read_type(declared.type, shapes=not scope.depth)
        defaults = {name: weights.pop(name) for name in frame.values.maps[0] if name in weights}
        for name, weight in weights.items():
            graph.constants[self._define(scope, frame, name)] = weight
        for node in proto.node:
            for name in filter(None, node.output):
                self._define(scope, frame, text(name))
        self._add_nodes(scope, proto.node, frame, [*proto.value_info, *proto.output])
        with blame(f"the outputs of graph {graph.name!r}"):
            graph.outputs = [self._read(scope, frame, text(v.name)) for v in proto.output]
            if scope.depth:
                graph.declared_outputs = [read_type(v.type, names=False) for v in proto.output]
        _require_acyclic(graph)
        return defaults

    def _define(self, scope: Scope, frame: Frame, name: str) -> str:
        if not name:
            raise InvalidGraph(f"graph {scope.graph.name!r} has an input without a name")
        if name in frame.values.maps[0]:
            raise InvalidGraph(
                f"the value {frame.prefix + name!r} is defined twice in graph {scope.graph.name!r}"
            )
        unique = frame.values[name] = self._value_names.claim(frame.prefix + name)
        self._owners[unique] = scope
        return unique

    def _read(self, scope: Scope, frame: Frame, name: str) -> str:
        try:
            unique = frame.values[name]
        except KeyError:
            raise ValueError(f"no node, input or initializer defines {name!r}") from None
        return unique and self._capture(scope, unique)

    def _capture(self, scope: Scope, value: str) -> str:
        """Make a value readable in `scope`, capturing it if an enclosing graph defines it."""
        owner = self._owners[value]
        if owner is not scope:
            if value in owner.graph.constants:
                scope.graph.constants[value] = owner.graph.constants[value]
            else:
                scope.captured[value] = None
        return value

    def _add_nodes(
        self,
        scope: Scope,
        nodes: Sequence[NodeProto],
        frame: Frame,
        declared: Iterable[ValueInfoProto],
    ) -> None:
        if self._call_depth:
            self._inlined += len(nodes)
            require_few_inlined(self._inlined)
        types = {text(value.name): value.type for value in declared}
        # Constants go first, so that a subgraph finds them wherever the file lists them.
        for index, node in sorted(enumerate(nodes), key=lambda item: not _is_constant(item[1])):
            name = self._name_node(scope, node, index, frame)
            with blame(f"node {name!r} ({printable(node.op_type)})"):
                operator = self._add_node(scope, node, name, frame)
                if operator and operator.custom:
                    for output in filter(types.__contains__, map(text, node.output)):
                        hint = read_type(types[output], shapes=False)
                        scope.graph.specs[frame.values[output]] = hint

    def _name_node(self, scope: Scope, node: NodeProto, index: int, frame: Frame) -> str:
        name = text(node.name)
        if name and not (scope.depth or frame.prefix or name in self._main_nodes_named):
            self._main_nodes_named.add(name)
            return name
        return self._node_names.claim(frame.prefix + (name or f"{text(node.op_type)}_{index}"))

    def _add_node(self, scope: Scope, node: NodeProto, name: str, frame: Frame) -> Operator | None:
        """Returns the operator, unless the node became a constant, was inlined or has none."""
        inputs = _trimmed([value and self._read(scope, frame, text(value)) for value in node.input])
        outputs = tuple(value and frame.values[text(value)] for value in node.output)
        if node.op_type not in _VARIADIC_OUTPUTS:
            outputs = _trimmed(outputs)
        arguments = frame.attributes(node.attribute)
        written = {key: argument.attribute for key, argument in arguments.items()}
        if _is_constant(node):
            require_implemented("", frame.opsets.get("", 1))
            if inputs or len(outputs) != 1:
                raise ValueError("it must have no inputs and one output")
            scope.graph.constants[outputs[0]] = self._attributes.constant(written)
            return None
        found = self._resolver.find(node, frame.opsets)
        if isinstance(found, FunctionProto):
            self._inline(scope, found, _call_frame(found, name, inputs, arguments, frame), outputs)
            return None
        # The subgraphs of an unsupported operator may hold others, and all are reported together.
        subgraphs, captures = self._subgraphs(scope, arguments)
        if found is not None:
            found.check([bool(value) for value in inputs], list(written))
            check_form(found, opset_of(found.domain, frame.opsets), written, len(outputs))
            if found.qualified_name == "Loop" and "body" in subgraphs:
                reshape_loop_scalars(subgraphs["body"], written["body"].g, self._value_names.claim)
            plain = {k: self._attributes.plain(v) for k, v in written.items() if k not in subgraphs}
            provenance = (name,), next(self._positions), "" if "/" in name else module_scope(node)
            scope.graph.add(
                Node(name, found, inputs, outputs, plain, subgraphs, captures, *provenance)
            )
        return found

    def _subgraphs(
        self, scope: Scope, arguments: dict[str, Argument]
    ) -> tuple[dict[str, Graph], tuple[str, ...]]:
        subgraphs: dict[str, Graph] = {}
        captured: dict[str, None] = {}
        for key, argument in arguments.items():
            if argument.attribute.type == AttributeProto.GRAPH:
                if scope.depth == MAX_SUBGRAPH_DEPTH:
                    raise ValueError(f"subgraphs nest past the limit of {MAX_SUBGRAPH_DEPTH}")
                proto, outer = argument.attribute.g, argument.frame
                inner = Scope(Graph(text(proto.name)), scope.depth + 1, captured)
                self._fill(inner, proto, replace(outer, values=outer.values.new_child()))
                subgraphs[key] = inner.graph
        for graph in subgraphs.values():
            graph.captures = list(captured)
        return subgraphs, tuple(self._capture(scope, value) for value in captured)

    def _inline(
        self, scope: Scope, function: FunctionProto, frame: Frame, outputs: Sequence[str]
    ) -> None:
        if self._call_depth == MAX_CALL_DEPTH:
            raise InvalidGraph(f"the model's functions nest past the limit of {MAX_CALL_DEPTH}")
        if len(outputs) > len(function.output):
            raise ValueError(f"it gives at most {len(function.output)} outputs, got {len(outputs)}")
        wanted = [
            pair for pair in zip(map(text, function.output), outputs, strict=False) if pair[1]
        ]
        direct = dict(wanted)
        for node in function.node:
            for name in map(text, filter(None, node.output)):
                self._define(scope, frame, name)
                frame.values[name] = direct.get(name, frame.values[name])
        self._call_depth += 1
        self._add_nodes(scope, function.node, frame, function.value_info)
        self._call_depth -= 1
        for formal, actual in wanted:
            source = self._read(scope, frame, formal)
            if not source:
                raise ValueError(f"it returns its input {formal!r}, which was omitted")
            if source != actual:  # an input that is returned, or a value returned twice
                name = self._node_names.claim(f"{frame.prefix}Identity")
                identity = Node(name, require_operator("Identity"), (source,), (actual,))
                scope.graph.add(replace(identity, origins=(name,), position=next(self._positions)))


def _call_frame(
    function: FunctionProto,
    name: str,
    inputs: Sequence[str],
    arguments: dict[str, Argument],
    caller: Frame,
) -> Frame:
    if len(inputs) > len(function.input):
        raise ValueError(f"it takes at most {len(function.input)} inputs, got {len(inputs)}")
    values = dict(itertools.zip_longest(map(text, function.input), inputs, fillvalue=""))
    opsets = {**caller.opsets, **read_opsets(function.opset_import)}
    frame = Frame(opsets, ChainMap(values), {}, f"{name[-_MAX_PREFIX:]}/")
    return replace(frame, arguments=frame.attributes(function.attribute_proto) | arguments)


def _is_constant(node: NodeProto) -> bool:
    return node.op_type == "Constant" and not domain_name(node.domain)


def _trimmed(values: Sequence[str]) -> tuple[str, ...]:
    count = len(values)
    while count and not values[count - 1]:
        count -= 1
    return tuple(values[:count])


def _require_acyclic(graph: Graph) -> None:
    """Raise if the graph has a cycle. Nodes that are listed in order need no sort."""
    for node in graph:
        for producer in map(graph.producer, node.reads):
            if producer is not None and producer.position >= node.position:
                graph.ordered()
                return

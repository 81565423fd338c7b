"""Decide what each node's operator is: a kernel, a function to inline, or unsupported."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto, OperatorSetIdProto, defs

from flowrt import errors
from flowrt.formats.limits import MAX_INLINED_NODES
from flowrt.formats.onnx.declarations import domain_name, printable, text
from flowrt.formats.onnx.versions import NEWEST_OPSETS
from flowrt.graph.lazy_networkx import nx
from flowrt_kernels.registry import Operator, all_operators, find_operator

_Name = tuple[str, str, str]  # domain, operator, overload
_OPERATORS_SHOWN = 40


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    """A domain imported twice has the higher of its versions."""
    ascending = sorted(imports, key=lambda entry: entry.version)
    return {domain_name(entry.domain): entry.version for entry in ascending}


@lru_cache(maxsize=4096)
def find_schema(name: str, domain: str, opset: int) -> defs.OpSchema | None:
    known = 0 < opset <= NEWEST_OPSETS.get(domain, 0) and defs.has(name, opset, domain)
    return defs.get_schema(name, opset, domain) if known else None


def opset_of(domain: str, opsets: Mapping[str, int]) -> int:
    """As in ONNX Runtime, a non-default domain that is not imported has its newest version."""
    if domain in opsets:
        return opsets[domain]
    if not domain:
        raise ValueError("the model imports no opset of ai.onnx")
    return NEWEST_OPSETS.get(domain, 1)


def require_implemented(domain: str, opset: int) -> None:
    newest = NEWEST_OPSETS.get(domain, opset)
    if opset > newest:
        raise errors.Fail(
            f"the model uses opset {opset} of {domain or 'ai.onnx'}, and the newest that flowrt "
            f"implements is {newest}; export it for an older opset, or upgrade flowrt"
        )


class OperatorResolver:
    """Looks up a model's operators, and collects the missing ones to report them together."""

    def __init__(self, model: ModelProto) -> None:
        self._functions: dict[_Name, FunctionProto] = {}
        for function in model.functions:
            name = domain_name(function.domain), text(function.name), text(function.overload)
            if self._functions.setdefault(name, function) != function:
                raise errors.InvalidGraph(f"the function {_show(name)} is defined twice")
        _check_expansion(model.graph.node, self._functions)
        self._found: dict[tuple[_Name, int], Operator | FunctionProto | None] = {}
        self._missing: Counter[tuple[str, str, int]] = Counter()

    def find(self, node: NodeProto, opsets: Mapping[str, int]) -> Operator | FunctionProto | None:
        name = domain, op, _ = _called(node)
        key = name, opset_of(domain, opsets)
        if key not in self._found:
            self._found[key] = self._look_up(*key)
        if self._found[key] is None:
            self._missing[domain, op, key[1]] += 1
        return self._found[key]

    def require_all_found(self) -> None:
        if not self._missing:
            return
        lines = [_missing_line(*key, count) for key, count in sorted(self._missing.items())]
        if len(lines) > _OPERATORS_SHOWN:
            lines[_OPERATORS_SHOWN:] = [f"and {len(lines) - _OPERATORS_SHOWN} more"]
        # As in ONNX Runtime, the error's class tells an invalid standard operator, an unknown
        # custom one and a missing kernel apart.
        unknown = {domain for domain, op, v in self._missing if not find_schema(op, domain, v)}
        kind: type[errors.FlowrtError] = errors.Fail if unknown else errors.NotImplemented
        if unknown & NEWEST_OPSETS.keys():
            kind = errors.InvalidGraph
        listed = "".join(f"\n  {line}" for line in lines)
        advice = "Supply them with flowrt.register_op, or export the model without them."
        if all((domain, op) in all_operators() for domain, op, _ in self._missing):
            advice = "Export the model for a newer opset, or try onnx.version_converter."
        raise kind(f"the model needs operators that flowrt lacks:{listed}\n{advice}")

    def _look_up(self, name: _Name, opset: int) -> Operator | FunctionProto | None:
        domain, op, _ = name
        operator = find_operator(op, domain, opset)
        if operator and operator.custom:
            return operator
        schema = find_schema(op, domain, opset)
        if name in self._functions and not (operator and schema):
            return self._functions[name]
        require_implemented(domain, opset)
        if operator or not schema:
            return operator
        # ONNX adds operators to its preview domains without raising their versions.
        is_new = domain.startswith("ai.onnx.preview") and (domain, op) not in all_operators()
        return None if is_new else _standard_function(schema, opset)


def _standard_function(schema: defs.OpSchema, opset: int) -> FunctionProto | None:
    """The body by which ONNX defines an operator, if it has one that suits any input type."""
    bodies: Any = schema  # onnx's type stubs leave these two members out
    usable = [version for version in bodies.function_opset_versions if version <= opset]
    if not usable:
        return None
    function = FunctionProto.FromString(bodies.get_function_with_opset_version(max(usable)))
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function


def _missing_line(domain: str, op: str, opset: int, count: int) -> str:
    line = f"{_show((domain, op, ''))} (opset {opset}): {count} node{'s' * (count > 1)}"
    versions = all_operators().get((domain, op))
    return f"{line}; supported from opset {min(versions)}" if versions else line


def _check_expansion(nodes: Sequence[NodeProto], functions: Mapping[_Name, FunctionProto]) -> None:
    """Refuse recursive functions and exponential inlining, before any inlining starts."""
    if not functions:
        return
    uses = {name: Counter(map(_called, _nested(f.node))) for name, f in functions.items()}
    calls: nx.DiGraph[_Name] = nx.DiGraph()
    calls.add_nodes_from(functions)
    calls.add_edges_from((name, used) for name in uses for used in uses[name] if used in uses)
    if not nx.is_directed_acyclic_graph(calls):
        cycle = [_show(edge[0]) for edge in nx.find_cycle(calls)]
        shown = " -> ".join([*cycle[:_OPERATORS_SHOWN], cycle[0]])
        raise errors.InvalidGraph(f"the model's functions are recursive: {shown}")
    size: dict[_Name, int] = {}
    for name in nx.topological_sort(calls.reverse(copy=False)):
        inlined = sum(count * (1 + size.get(used, 0)) for used, count in uses[name].items())
        size[name] = min(inlined, MAX_INLINED_NODES + 1)
    require_few_inlined(sum(size.get(_called(node), 0) for node in _nested(nodes)))


def require_few_inlined(count: int) -> None:
    if count > MAX_INLINED_NODES:
        raise errors.InvalidGraph(
            f"the model's functions expand past the limit of {MAX_INLINED_NODES:,} nodes"
        )


def _nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                pending.extend(attribute.g.node)


def _called(node: NodeProto) -> _Name:
    return domain_name(node.domain), text(node.op_type), text(node.overload)


def _show(name: _Name) -> str:
    domain, op, overload = name
    shown = f"{domain}.{op}" if domain else op
    return printable(f"{shown}:{overload}" if overload else shown)

"""Check nodes against ONNX's schemas, since NumPy would silently convert a wrong type."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, defs

from flowrt.errors import InvalidGraph
from flowrt.formats.onnx.attributes import require_kind
from flowrt.formats.onnx.operators import find_schema
from flowrt.formats.onnx.versions import NEWEST_OPSETS
from flowrt.graph import Graph
from flowrt_kernels.dtypes import onnx_name
from flowrt_kernels.registry import Operator, all_operators
from flowrt_kernels.specs import Spec

_TYPES_SHOWN = 14


def check_form(
    operator: Operator, opset: int, attributes: Mapping[str, AttributeProto], output_count: int
) -> None:
    """Raise ValueError for an attribute of the wrong kind, or for too many outputs."""
    schema = None if operator.custom else find_schema(operator.name, operator.domain, opset)
    if schema is None:
        return
    if output_count > schema.max_output:
        raise ValueError(f"it gives at most {schema.max_output} outputs, got {output_count}")
    kinds = _attribute_kinds(schema)
    for name, attribute in attributes.items():
        if name in kinds:
            require_kind(name, attribute, kinds[name])


@lru_cache(maxsize=4096)
def _attribute_kinds(schema: defs.OpSchema) -> Mapping[str, int]:
    attributes: Any = schema.attributes  # onnx's type stubs leave out the kinds' numbers
    return {name: attribute.type.value for name, attribute in attributes.items()}


def check_types(graph: Graph) -> None:
    """Refuse an inferred graph in which a standard operator gets types that it does not take."""
    pending = [graph]
    for current in pending:
        for node in current:
            pending.extend(node.subgraphs.values())
            types = tuple(_type_name(current.spec(value)) for value in node.inputs)
            if problem := _problem(node.operator, types):
                raise InvalidGraph(f"{node}: {problem}")


@lru_cache(maxsize=4096)
def _problem(operator: Operator, types: tuple[str | None, ...]) -> str | None:
    """Why the types are invalid, or None if any version that the kernel covers allows them."""
    problems = []
    for schema in _schemas(operator):
        problems.append(_violation(schema, types))
        if problems[-1] is None:
            return None
    return problems[0] if problems else None


def _schemas(operator: Operator) -> Iterator[defs.OpSchema]:
    """The ONNX schemas of the versions that this declaration covers, newest first."""
    if operator.custom or operator.domain not in NEWEST_OPSETS:
        return
    declared = all_operators().get((operator.domain, operator.name), {})
    later = [since - 1 for since in declared if since > operator.since]
    opset = min([*later, NEWEST_OPSETS[operator.domain]])
    while opset >= operator.since and (
        schema := find_schema(operator.name, operator.domain, opset)
    ):
        yield schema
        opset = schema.since_version - 1


def _violation(schema: defs.OpSchema, types: Sequence[str | None]) -> str | None:
    formals = schema.inputs
    bound: dict[str, tuple[int, str]] = {}
    for index, given in enumerate(types):
        if given is None or not formals:
            continue
        formal = formals[min(index, len(formals) - 1)]
        if given not in formal.types:
            allowed = sorted(name.replace("tensor(", "")[:-1] for name in formal.types)
            hint = f"; it takes {', '.join(allowed)}" if _few_tensors(formal.types) else ""
            return f"input {index} ({formal.name}) cannot be {given}{hint}"
        first, first_type = bound.setdefault(formal.type_str, (index, given))
        if formal.is_homogeneous and given != first_type:
            return (
                f"inputs {first} and {index} must have one type, got {first_type} and {given}; "
                "add a Cast"
            )
    return None


def _few_tensors(types: set[str]) -> bool:
    return len(types) <= _TYPES_SHOWN and all(name.startswith("tensor(") for name in types)


def _type_name(spec: Spec | None) -> str | None:
    """The type's name in ONNX's schemas. None for a map, or a type that is partly unknown."""
    if spec is None or spec.kind == "map":
        return None
    if spec.kind == "tensor":
        return None if spec.dtype is None else f"tensor({onnx_name(spec.dtype)})"
    element = _type_name(spec.element)
    return element and f"{'seq' if spec.kind == 'sequence' else 'optional'}({element})"

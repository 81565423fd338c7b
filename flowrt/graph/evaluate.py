"""Bind a node to its NumPy kernel, so that any error from the kernel names the node."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from flowrt.errors import Fail, FlowrtError, InvalidArgument, InvalidGraph, NodeFailure
from flowrt.graph.node import Node
from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import kernel_lock
from flowrt_kernels.registry import Body
from flowrt_kernels.specs import Spec, Value, describe

NodeKernel = Callable[[Sequence[Value]], list[Value]]


def bind_node(
    node: Node,
    constants: Callable[[], Sequence[Array | None]],
    bodies: Mapping[str, Body] | None = None,
) -> NodeKernel:
    """A function from the node's inputs (None where omitted) to its outputs.

    Overflow and NaN are results, not faults, so call it under `np.errstate(all="ignore")`.
    """
    count = len(node.outputs)
    attributes = dict(node.attributes)
    for name, body in (bodies or {}).items():
        attributes[name] = _DeclaredBody(body, node.subgraphs[name].declared_outputs)
    try:
        kernel = node.operator.bind(attributes, count, constants)
    except FlowrtError:
        raise
    except Exception as error:
        raise InvalidGraph(f"{node}: {error}") from error
    # A loop or a user's kernel may never end, so `fork` must not wait for it.
    guard = nullcontext if node.subgraphs or node.operator.custom else kernel_lock

    def run(inputs: Sequence[Value]) -> list[Value]:
        try:
            with guard():
                result = kernel(*inputs)
        except FlowrtError:
            raise
        except Exception as error:
            raise failure(node, error, [describe(value) for value in inputs]) from error
        results = result if isinstance(result, tuple) else (result,)
        if len(results) < count:
            raise Fail(f"{node} has {count} outputs, but its kernel gave {len(results)}")
        return [np.asarray(v) if isinstance(v, np.generic) else v for v in results[:count]]

    return run


@dataclass
class _DeclaredBody:
    """A subgraph whose declared output types fill in whatever inference left unknown."""

    body: Body
    declared: Sequence[Spec]

    @property
    def output_specs(self) -> Sequence[Spec]:
        pairs = zip_longest(self.body.output_specs, self.declared, fillvalue=Spec())
        return [_completed(inferred, declared) for inferred, declared in pairs]

    def __call__(self, *inputs: Value) -> Sequence[Value]:
        return self.body(*inputs)


def _completed(inferred: Spec, declared: Spec) -> Spec:
    shape = declared.shape if inferred.shape is None else inferred.shape
    if shape and declared.shape and len(shape) == len(declared.shape):
        pairs = zip(shape, declared.shape, strict=True)
        shape = tuple(dim if isinstance(dim, int) else declared_dim for dim, declared_dim in pairs)
    return Spec(declared.dtype if inferred.dtype is None else inferred.dtype, shape)


def failure(node: Node, cause: BaseException, inputs: Sequence[str]) -> FlowrtError:
    """The error for a node that failed. A bad index is InvalidArgument, as in ONNX Runtime."""
    kind = InvalidArgument if isinstance(cause, IndexError) else NodeFailure
    problem = str(cause).strip()
    if not (problem and isinstance(cause, ValueError | IndexError)):
        problem = f"{type(cause).__name__}: {problem}".removesuffix(": ")
    return kind(f"{node}: {problem}; its inputs were {', '.join(inputs) or 'none'}")

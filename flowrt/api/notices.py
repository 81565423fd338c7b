"""Tell the user once, as a session opens, why it will be slower than they may expect."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from flowrt.api.engine import Engine
from flowrt.device.description import NUMPY, VECTOR, StepDescription
from flowrt.device.work import assume_sizes
from flowrt.display.names import counted
from flowrt.graph import Graph, Node
from flowrt.schedule.costs import numpy_slowdown
from flowrt_kernels.simd.compiler import integers

_log = logging.getLogger("flowrt")

_WARNING_SEVERITY = 2
_LARGE_SHARE = 0.25
# Less time than this in NumPy is not worth a word, and spares costing the other nodes.
_LEAST_SECONDS = 1e-3
_MOST_REASONS, _MOST_NAMES = 5, 3
_INTEGER_CONVOLUTIONS = (
    "ConvInteger",
    "QLinearConv",
    "flowrt.FusedQLinearConv",
    "flowrt.QuantizedConv",
)


def warn_of_slow_paths(engine: Engine, severity: int) -> None:
    """`severity` is the session's `log_severity_level`."""
    settings = engine.settings
    if severity > _WARNING_SEVERITY:
        return
    if settings.precision == "int8" and (problem := _int8_problem(engine)):
        _log.warning("precision='int8' %s", problem)
    if settings.kernels == NUMPY:
        return
    if settings.precision == "bfloat16" and not integers.HAS_BFLOAT16_PRODUCTS:
        _log.warning("this processor has no bfloat16 products, so the model runs in float32")
    # A cluster's client compiles nothing, and predicting its steps would slow the loading.
    compiled = all(task.is_compiled for task in engine.usual.tasks)
    if compiled and _log.isEnabledFor(logging.WARNING):
        with suppress(OverflowError):  # A model may state sizes that no float holds.
            steps = engine.usual.describe()
            for find_notice in (_numpy_notice, _convolution_notice):
                if notice := find_notice(engine, steps):
                    _log.warning("%s", notice)


def _int8_problem(engine: Engine) -> str | None:
    if not any(_has_int8_product(step.node) for step in engine.usual.describe()):
        return "changes nothing here: no vector kernel multiplies by a large float32 weight matrix"
    if not integers.HAS_BYTE_PRODUCTS:
        return "gains less here, since this processor has no byte products (VNNI)"
    return None


def _has_int8_product(node: Node) -> bool:
    inner = (each for body in node.subgraphs.values() for each in body)
    return node.op == "flowrt.Int8Linear" or any(map(_has_int8_product, inner))


def _convolution_notice(engine: Engine, steps: Sequence[StepDescription]) -> str | None:
    if integers.HAS_BYTE_PRODUCTS:
        return None
    graph = engine.usual.plan.graph
    sizes, cost = assume_sizes(graph), engine.backends["cpu"].cost
    seconds = sum(
        cost(holder, node, sizes)
        for holder, step in _innermost(graph, steps)
        if step.kernel == VECTOR and step.node.op in _INTEGER_CONVOLUTIONS
        for node in step.stands_for
    )
    if seconds < _LEAST_SECONDS:
        return None
    return (
        "this processor has no byte products (VNNI), so flowrt's exact integer convolutions are "
        "about as slow as float32 ones"
    )


def _numpy_notice(engine: Engine, steps: Sequence[StepDescription]) -> str | None:
    plan = engine.usual.plan
    nodes, sizes = [*_leaves(plan.graph, steps)], assume_sizes(plan.graph)
    slow: defaultdict[tuple[str, str], dict[Node, float]] = defaultdict(dict)
    cost = engine.backends["cpu"].cost
    for graph, node, reason in nodes:
        if reason:
            slow[node.op, reason][node] = cost(graph, node, sizes) * numpy_slowdown(node)
    seconds = {group: sum(times.values()) for group, times in slow.items()}
    if (in_numpy := sum(seconds.values())) < _LEAST_SECONDS:
        return None
    whole = in_numpy
    # Products come first, because a few of them usually settle it.
    for graph, node, reason in sorted(nodes, key=lambda leaf: leaf[1].operator.kind != "product"):
        whole += 0 if reason else cost(graph, node, sizes)
        if in_numpy <= _LARGE_SHARE * whole:
            return None
    lines = [
        f"an estimated {in_numpy / whole:.0%} of this model's time goes to operators that run in "
        "NumPy, which is several times slower than vector code. `flowrt profile` measures it."
    ]
    for op, reason in sorted(slow, key=lambda group: -seconds[group])[:_MOST_REASONS]:
        times = slow[op, reason]
        names = [repr(node.name) for node in sorted(times, key=lambda node: -times[node])]
        listed = ", ".join(names[:_MOST_NAMES] + ["..."] * (len(names) > _MOST_NAMES))
        share = seconds[op, reason] / whole
        lines.append(f"  {share:.0%} in {counted(len(names), f'{op} node')} ({listed}): {reason}")
    return "\n".join(lines)


def _leaves(graph: Graph, steps: Sequence[StepDescription]) -> Iterator[tuple[Graph, Node, str]]:
    """The nodes without subgraphs, at any depth, with the reason for those that NumPy slows."""
    for holder, step in _innermost(graph, steps):
        for node in step.stands_for:
            # A view is as quick in NumPy, and a custom operator is the user's own choice.
            expected = node.operator.kind in ("view", "shape") or node.operator.custom
            yield holder, node, step.reason if step.kernel == NUMPY and not expected else ""


def _innermost(
    graph: Graph, steps: Sequence[StepDescription]
) -> Iterator[tuple[Graph, StepDescription]]:
    """The steps without subgraphs, at any depth, each with the graph that holds it."""
    for step in steps:
        for body, inner in step.bodies:
            yield from _innermost(body, inner)
        if not step.bodies:
            yield graph, step

"""Branches, loops and optionals. Every value keeps one size on all paths."""

from collections.abc import Sequence

from flowrt.cgen.elements import Unsupported
from flowrt.cgen.emitter import Emitter
from flowrt.cgen.lowering import Op, lowers, shape_and_type, store
from flowrt.cgen.tensor import OptionalTensor, Tensor, Value, constant
from flowrt_kernels.dtypes import BOOL, INT64


@lowers("Identity", optionals=True)
def identity(emit: Emitter, op: Op, x: Value) -> Value:
    return x


@lowers("Optional", optionals=True)
def optional(emit: Emitter, op: Op, x: Tensor | None = None) -> OptionalTensor:
    if x is not None:
        return OptionalTensor(x, constant(True))
    declared = op["type"]
    # An optional that is always empty needs no size.
    shape = declared.static_shape if declared.static_shape is not None else (0,)
    if declared.kind != "tensor":
        shape_and_type(declared)
    return OptionalTensor(emit.empty(shape, declared.dtype), constant(False))


@lowers("OptionalHasElement", optionals=True)
def has_element(emit: Emitter, op: Op, x: Value | None = None) -> Tensor:
    return x.present if isinstance(x, OptionalTensor) else constant(x is not None)


@lowers("OptionalGetElement", optionals=True)
def get_element(emit: Emitter, op: Op, x: Value) -> Tensor:
    if isinstance(x, Tensor):
        return x
    emit.require("present", "EMPTY_OPTIONAL", present=x.present)
    return x.value


def _copied(emit: Emitter, value: Value) -> Value:
    target = _allocate(emit, None, value, isinstance(value, OptionalTensor))
    store(emit, target, value)
    return target


def _scalar(value: Value) -> Tensor:
    if isinstance(value, OptionalTensor):
        raise ValueError("a condition or a trip count cannot be an optional")
    return value.reshape()


@lowers("If", optionals=True)
def if_(emit: Emitter, op: Op, condition: Tensor) -> list[Value]:
    flag = emit.copy(_scalar(condition))
    results: list[Value | None] = [None] * len(op.outputs)
    for name, when in (("then_branch", True), ("else_branch", False)):
        with emit.program.branch(flag, when):
            for index, value in enumerate(op.body(name)):
                is_optional = op.outputs[index].kind == "optional"
                results[index] = result = _allocate(emit, results[index], value, is_optional)
                store(emit, result, value)
    return [result for result in results if result is not None]


def _allocate(emit: Emitter, earlier: Value | None, value: Value, is_optional: bool) -> Value:
    """Allocate a branch's result. If the first branch leaves it empty, the second sizes it."""
    tensor = value.value if isinstance(value, OptionalTensor) else value
    if earlier is None:
        target = emit.empty(tensor.shape, tensor.dtype)
        return OptionalTensor(target, emit.empty((), BOOL)) if is_optional else target
    if isinstance(earlier, OptionalTensor) and not earlier.value.size and tensor.size:
        return OptionalTensor(emit.empty(tensor.shape, tensor.dtype), earlier.present)
    return earlier


def _update_state(emit: Emitter, state: Sequence[Value], new: Sequence[Value]) -> None:
    """Update a loop's state. New values that alias the old state are copied first."""
    held = {tensor.buffer for value in state for tensor in _parts(value)}
    safe = [_copied(emit, v) if any(t.buffer in held for t in _parts(v)) else v for v in new]
    for old, value in zip(state, safe, strict=True):
        store(emit, old, value)


def _parts(value: Value) -> Sequence[Tensor]:
    return value if isinstance(value, OptionalTensor) else [value]


@lowers("Loop", optionals=True)
def loop(
    emit: Emitter,
    op: Op,
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
) -> list[Value]:
    state = [_copied(emit, value) for value in initial]
    stacks = [emit.empty(*shape_and_type(spec)) for spec in op.outputs[len(state) :]]
    # With a trip count and no condition, the body's condition is ignored.
    conditional = condition is not None or limit is None
    running = emit.copy(_scalar(condition or constant(True))) if conditional else None
    trips: Tensor | int | None = None
    if limit is not None:
        trips = emit.copy(_scalar(limit)) if limit.values is None else int(limit.values.item())
    with emit.program.loop(trips, running) as counter:
        iteration = emit.empty((), INT64)
        emit.program.add(f"*(@) = {counter};", iteration)
        keep_going, *results = op.body("body", iteration, constant(True), *state)
        for stack, row in zip(stacks, results[len(state) :], strict=True):
            store(emit, stack.at(counter), row)
        if running is not None:
            store(emit, running, _scalar(keep_going))
        _update_state(emit, state, results[: len(state)])
    return [*state, *stacks]


@lowers("Scan")
def scan(emit: Emitter, op: Op, *given: Tensor) -> list[Value]:
    if op.since < 9:
        raise Unsupported("C export has it from opset 9")
    count = len(given) - op["num_scan_inputs"]
    state = [_copied(emit, value) for value in given[:count]]
    stacks = [emit.empty(*shape_and_type(spec)) for spec in op.outputs[count:]]
    sources = _in_step_order(given[count:], op["scan_input_axes"], op["scan_input_directions"])
    targets = _in_step_order(stacks, op["scan_output_axes"], op["scan_output_directions"])
    if len({source.shape[0] for source in sources}) != 1:
        raise ValueError("scan inputs must be equally long")
    with emit.program.loop(sources[0].shape[0]) as counter:
        results = op.body("body", *state, *(source.at(counter) for source in sources))
        for target, row in zip(targets, results[count:], strict=True):
            store(emit, target.at(counter), row)
        _update_state(emit, state, results[:count])
    return [*state, *stacks]


def _in_step_order(
    tensors: Sequence[Tensor], axes: Sequence[int], backwards: Sequence[int]
) -> list[Tensor]:
    zeros = [0] * len(tensors)
    each = zip(tensors, axes or zeros, backwards or zeros, strict=True)
    return [x.move(axis, 0)[:: -1 if reverse else 1] for x, axis, reverse in each]

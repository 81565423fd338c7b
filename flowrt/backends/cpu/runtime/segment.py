"""A run of nodes that executes as one native call, recorded once for each set of input shapes.

Recording works from the actual inputs, so a wrong inferred shape can never misplace a pointer.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from flowrt.backends.cpu.lowerings.registry import Lowered
from flowrt.backends.cpu.runtime.fallback import warn_no_native_code
from flowrt.backends.cpu.runtime.program import CpuProgram
from flowrt.backends.cpu.runtime.shape_only import shape_only_array
from flowrt.device.backend import RunContext
from flowrt.graph import Graph, Node
from flowrt.graph.evaluate import bind_node, failure
from flowrt.graph.weights import WeightStore
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.compiler.kernel import NativeCodeError
from flowrt_kernels.simd.runtime.recording import KernelError, Recording
from flowrt_kernels.simd.runtime.repeats import RepeatingTape
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.simd.runtime.view import View
from flowrt_kernels.specs import Spec, Value, read_only

_BYTES_PER_DESCRIBED_STEP = 1024
# For each segment. A decoder has a new shape for every token, and seldom meets one again.
_MOST_SHAPES = 256

_StepSpecs = tuple[list[Spec], list[Spec]]


RecordingCache = BoundedCache["_Bound"]


class Recordings:
    """A segment's share of the session's cache. Segments that differ only in names have one."""

    def __init__(self, cache: RecordingCache) -> None:
        self._cache = cache
        self._keys: deque[Hashable] = deque()
        self._owner = object()

    def get(self, shapes: Hashable) -> "_Bound | None":
        return self._cache.get((self._owner, shapes))

    def put(self, shapes: Hashable, bound: "_Bound", size: int) -> None:
        self._keys.append((self._owner, shapes))
        self._cache.put((self._owner, shapes), bound, size)
        if len(self._keys) > _MOST_SHAPES:
            self._cache.discard(self._keys.popleft())


class Segment:
    """Nodes that are not lowered depend on sizes alone, and are evaluated while recording."""

    native = True
    may_use_blas = False

    def __init__(
        self,
        region: Graph,
        nodes: Sequence[Node],
        lowered: Mapping[Node, Lowered],
        weights: WeightStore,
        recordings: Recordings,
        in_numpy: Callable[[Graph], CpuProgram],
    ) -> None:
        self.inputs: Sequence[str] = region.inputs
        self.outputs: Sequence[str] = region.outputs
        self._region = region
        self._nodes, self._lowered = nodes, lowered
        self._kernels = {node: bind_node(node, list) for node in nodes if node not in lowered}
        as_views = {name for low in lowered.values() for name in low.tensors}
        as_arrays = {name for low in lowered.values() for name in low.parameters}
        as_arrays.update(v for n in self._kernels if n.operator.kind != "shape" for v in n.inputs)
        self._constants = {
            name: weights.array(weight)
            if name in as_views or name in as_arrays
            else shape_only_array(weight.shape)
            for name, weight in region.constants.items()
        }
        # A constant's view holds nothing of the tape that made it, so all recordings share it.
        self._constant_views = {
            name: Tape().constant(array)
            for name, array in self._constants.items()
            if name in as_views
        }
        self._value_dependent = [
            index for index, name in enumerate(self.inputs) if name in as_arrays
        ]
        self._recordings = recordings
        self._in_numpy = in_numpy
        self._fallback: CpuProgram | None = None

    def run(self, inputs: list[Value], context: RunContext) -> Sequence[Value]:
        if self._fallback is None:
            try:
                return self._play(self._recording_for(inputs, context), inputs, context)
            except NativeCodeError as error:
                warn_no_native_code(error)
                self._fallback = self._in_numpy(self._region)
        return self._fallback.run(inputs, context)

    def _recording_for(self, inputs: Sequence[Array], context: RunContext) -> "_Bound":
        contents = [inputs[index].tobytes() for index in self._value_dependent]
        key = *[(array.shape, array.strides) for array in inputs], *contents
        bound, traced = self._recordings.get(key), context.recorder is not None
        if bound is None or (traced and bound.specs is None):
            scope = self._record(inputs)
            bound = scope.finish(self.outputs)
            if traced:
                bound.specs = [*map(scope.specs, self._nodes)]
            self._recordings.put(key, bound, bound.nbytes + sum(map(len, contents)))
        return bound

    def _record(self, inputs: Sequence[Array]) -> "_Scope":
        tape, constants = RepeatingTape(self._lowered), (self._constants, self._constant_views)
        scope = _Scope(tape, self._region, *constants, inputs, self._value_dependent)
        with np.errstate(all="ignore"):
            for index, node in enumerate(self._nodes):
                if node in self._lowered:
                    scope.launch(index, node, self._lowered[node])
                else:
                    read = scope.shape_only if node.operator.kind == "shape" else scope.array
                    results = self._kernels[node]([read(name) for name in node.inputs])
                    scope.arrays.update(zip(node.outputs, map(read_only, results), strict=True))
        return scope

    def _play(self, bound: "_Bound", inputs: Sequence[Array], context: RunContext) -> list[Array]:
        arrays = [
            inputs[i] if order is None else inputs[i].transpose(order) for i, order in bound.sources
        ]
        check = context.stopped and context.check_stopped
        try:
            if context.recorder is None or bound.specs is None:
                outputs = bound.recording.run(arrays, context.threads, check)
            else:
                outputs, spans = bound.recording.profile(arrays, context.threads, check)
                for index, start, end in spans:
                    context.recorder.step(self._nodes[index], start, end, *bound.specs[index])
        except KernelError as error:
            raise self._record(inputs).failure(
                self._nodes[error.step], IndexError(error)
            ) from error
        except MemoryError as error:
            scope = self._record(inputs)
            largest = max(self._lowered, key=scope.result_bytes)
            raise scope.failure(largest, error) from error
        for index, array in bound.fixed_outputs:
            outputs.insert(index, array)
        return outputs


@dataclass(slots=True)
class _Bound:
    """It keeps no views, since thousands of small objects would make garbage collection slow."""

    recording: Recording
    sources: Sequence[tuple[int, Sequence[int] | None]]
    """For each array that the recording takes: which input, and its axes in memory order."""
    fixed_outputs: Sequence[tuple[int, Array]]
    specs: Sequence[_StepSpecs] | None = None
    """Each node's inputs and outputs, if a trace has asked for them."""

    @property
    def nbytes(self) -> int:
        fixed = sum(array.nbytes for _, array in self.fixed_outputs)
        return self.recording.nbytes + fixed + _BYTES_PER_DESCRIBED_STEP * len(self.specs or ())


class _Scope:
    """The values of one recording: views on its tape, and arrays that are known already."""

    def __init__(
        self,
        tape: RepeatingTape,
        region: Graph,
        constants: Mapping[str, Array],
        constant_views: Mapping[str, View],
        inputs: Sequence[Array],
        value_dependent: Collection[int],
    ) -> None:
        names = region.inputs
        self._region = region
        self._tape = tape
        self._inputs = {name: (index, inputs[index]) for index, name in enumerate(names)}
        self._views = dict(constant_views)
        self._sources: list[tuple[int, Sequence[int] | None]] = []
        # Copied, because the recording may outlive the caller's array or its contents.
        self.arrays = {
            **constants,
            **{names[i]: read_only(inputs[i].copy()) for i in value_dependent},
        }

    def array(self, name: str) -> Array | None:
        return self.arrays[name] if name else None

    def shape_only(self, name: str) -> Array:
        if name in self._inputs:
            return self._inputs[name][1]
        return (
            self.arrays[name] if name in self.arrays else shape_only_array(self._views[name].shape)
        )

    def view(self, name: str) -> View | None:
        if name and name not in self._views:
            known = self.arrays.get(name)
            self._views[name] = (
                self._input(name) if known is None else self._tape.own_constant(known)
            )
        return self._views[name] if name else None

    def _input(self, name: str) -> View:
        """An array that is dense in another order, such as channels-last, is not copied."""
        index, array = self._inputs[name]
        order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        if array.flags.c_contiguous or not array.transpose(order).flags.c_contiguous:
            self._sources.append((index, None))
            return self._tape.input(array.shape, array.dtype)
        self._sources.append((index, order))
        stored = self._tape.input(array.transpose(order).shape, array.dtype)
        return stored.transpose([order.index(axis) for axis in range(array.ndim)])

    def launch(self, index: int, node: Node, lowered: Lowered) -> None:
        views = [self.view(name) for name in lowered.tensors]
        self._tape.mark(index)
        try:
            if lowered.kind is None:
                result = lowered.launch(self._tape, *views, *map(self.array, lowered.parameters))
            else:
                result = self._tape.launch(lowered.launch, views, lowered.kind, lowered.held)
        except (ValueError, IndexError, OverflowError, MemoryError) as error:
            raise self.failure(node, error) from error
        results = [result] if isinstance(result, View) else result
        self._views.update(zip(node.outputs, results, strict=False))

    def finish(self, outputs: Sequence[str]) -> _Bound:
        fixed = [(i, self.arrays[name]) for i, name in enumerate(outputs) if name in self.arrays]
        computed = [self._views[name] for name in outputs if name not in self.arrays]
        return _Bound(self._tape.finish(computed), tuple(self._sources), tuple(fixed))

    def _spec(self, name: str) -> Spec:
        view = self._views.get(name)
        return self._region.spec(name) if view is None else Spec(view.dtype, view.shape)

    def specs(self, node: Node) -> _StepSpecs:
        return [*map(self._spec, node.inputs)], [*map(self._spec, node.outputs)]

    def result_bytes(self, node: Node) -> int:
        return sum(self._views[name].buffer.size for name in node.writes if name in self._views)

    def failure(self, node: Node, error: Exception) -> Exception:
        return failure(node, error, [repr(self._spec(name)) for name in node.reads])

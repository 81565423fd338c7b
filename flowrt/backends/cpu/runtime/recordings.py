"""Record a segment for one set of input shapes, and keep the recordings for later runs."""

from collections import deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

from flowrt.backends.cpu.lowerings.registry import Lowered
from flowrt.backends.cpu.runtime.shape_only import shape_only_array
from flowrt.graph import Graph, Node
from flowrt.graph.evaluate import failure
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.compiler.batch import load_expected
from flowrt_kernels.simd.runtime.recording import Recording
from flowrt_kernels.simd.runtime.repeats import RepeatingTape
from flowrt_kernels.simd.runtime.threads import POOL
from flowrt_kernels.simd.runtime.view import View
from flowrt_kernels.specs import Spec, read_only

_BYTES_PER_DESCRIBED_STEP = 1024
# For each segment. A decoder has a new shape for every token, and seldom meets one again.
_MOST_SHAPES = 256

_StepSpecs = tuple[list[Spec], list[Spec]]


@dataclass(slots=True)
class SegmentRecording:
    """It keeps no views, since thousands of small objects would make garbage collection slow."""

    recording: Recording
    sources: Sequence[tuple[int, Sequence[int] | None]]
    """For each array that the recording takes: which input, and its axes in memory order."""
    fixed_outputs: Sequence[tuple[int, Array]]
    """The outputs that follow from the shapes alone, each with its position."""
    specs: Sequence[_StepSpecs] | None = None
    """Each node's inputs and outputs, if a trace has asked for them."""

    @property
    def nbytes(self) -> int:
        fixed = sum(array.nbytes for _, array in self.fixed_outputs)
        return self.recording.nbytes + fixed + _BYTES_PER_DESCRIBED_STEP * len(self.specs or ())


RecordingCache = BoundedCache[SegmentRecording]


class Recordings:
    """A segment's share of the session's cache. Segments that differ only in names share one."""

    def __init__(self, cache: RecordingCache) -> None:
        self._cache = cache
        self._keys: deque[Hashable] = deque()
        self._owner = object()

    def get(self, shapes: Hashable) -> SegmentRecording | None:
        return self._cache.peek((self._owner, shapes))

    def put(self, shapes: Hashable, recorded: SegmentRecording, size: int) -> None:
        self._keys.append((self._owner, shapes))
        self._cache.put((self._owner, shapes), recorded, size)
        if len(self._keys) > _MOST_SHAPES:
            self._cache.discard(self._keys.popleft())


class RecordingBuilder:
    """The values of one recording: views on its tape, and arrays that are known already."""

    def __init__(
        self,
        tape: RepeatingTape,
        region: Graph,
        constants: Mapping[str, Array],
        constant_views: Mapping[str, View],
        inputs: Sequence[Array],
        value_dependent: Collection[int],
        growing: Mapping[str, int],
    ) -> None:
        names = region.inputs
        self._region = region
        self._tape = tape
        self._growing = growing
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
        in_c_order = array.flags.c_contiguous or not array.transpose(order).flags.c_contiguous
        if in_c_order or name in self._growing:
            self._sources.append((index, None))
            return self._tape.input(array.shape, array.dtype, self._growing.get(name))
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

    def finish(self, outputs: Sequence[str]) -> SegmentRecording:
        fixed = [(i, self.arrays[name]) for i, name in enumerate(outputs) if name in self.arrays]
        computed = [self._views[name] for name in outputs if name not in self.arrays]
        POOL.expect()
        load_expected()
        return SegmentRecording(self._tape.finish(computed), tuple(self._sources), tuple(fixed))

    def _spec(self, name: str) -> Spec:
        view = self._views.get(name)
        return self._region.spec(name) if view is None else Spec(view.dtype, view.shape)

    def specs(self, node: Node) -> _StepSpecs:
        return [*map(self._spec, node.inputs)], [*map(self._spec, node.outputs)]

    def result_bytes(self, node: Node) -> int:
        return sum(self._views[name].buffer.size for name in node.writes if name in self._views)

    def failure(self, node: Node, error: Exception) -> Exception:
        return failure(node, error, [repr(self._spec(name)) for name in node.reads])

"""A run of nodes that executes as one native call, recorded once for each set of input shapes.

Recording works from the actual inputs, so a wrong inferred shape can never misplace a pointer.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from flowrt.backends.cpu.lowerings.registry import Lowered
from flowrt.backends.cpu.runtime.program import CpuProgram
from flowrt.backends.cpu.runtime.recordings import RecordingBuilder, Recordings, SegmentRecording
from flowrt.backends.cpu.runtime.shape_only import shape_only_array
from flowrt.device.backend import RunContext
from flowrt.graph import Graph, Node
from flowrt.graph.evaluate import bind_node
from flowrt.graph.weights import WeightStore
from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.compiler.kernel import NativeCodeError
from flowrt_kernels.simd.runtime.recording import KernelError
from flowrt_kernels.simd.runtime.repeats import RepeatingTape
from flowrt_kernels.simd.runtime.tape import Tape
from flowrt_kernels.specs import Value, read_only


class Segment:
    """Its nodes that are not in `lowered` are shape arithmetic, which runs while recording."""

    native = True
    may_use_blas = False

    def __init__(
        self,
        region: Graph,
        nodes: Sequence[Node],
        lowered: Mapping[Node, Lowered],
        weights: WeightStore,
        recordings: Recordings,
        fall_back: Callable[[Graph, NativeCodeError], CpuProgram],
    ) -> None:
        self.inputs: Sequence[str] = region.inputs
        self.outputs: Sequence[str] = region.outputs
        self._region = region
        self._nodes, self._lowered = nodes, lowered
        self._kernels = {node: bind_node(node, list) for node in nodes if node not in lowered}
        as_views = {name for launch in lowered.values() for name in launch.tensors}
        as_arrays = {name for launch in lowered.values() for name in launch.parameters}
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
        # These inputs give axes or sizes, so their elements are part of a recording's key.
        self._value_dependent = [
            index for index, name in enumerate(self.inputs) if name in as_arrays
        ]
        uses = [(n, v.growing.get(i)) for v in lowered.values() for i, n in enumerate(v.tensors)]
        self._growing = {name: axis for name, axis in uses if axis is not None}
        # A growing input's length is no part of the key, unless something here relies on it.
        relied_on = as_arrays.union(
            [name for node in self._kernels for name in node.inputs],
            [name for name, axis in uses if axis != self._growing.get(name)],
        )
        self._unkeyed_axes = [
            None if name in relied_on else self._growing.get(name) for name in self.inputs
        ]
        self._recordings = recordings
        self._fall_back = fall_back
        self._fallback: CpuProgram | None = None

    def run(self, inputs: list[Value], context: RunContext) -> Sequence[Value]:
        if self._fallback is None:
            try:
                return self._play(self._recording_for(inputs, context), inputs, context)
            except NativeCodeError as error:
                self._fallback = self._fall_back(self._region, error)
        return self._fallback.run(inputs, context)

    def _recording_for(self, inputs: Sequence[Array], context: RunContext) -> SegmentRecording:
        contents = [inputs[index].tobytes() for index in self._value_dependent]
        layouts = [
            (x.shape, x.strides) if axis is None else (x.shape[:axis], x.shape[axis + 1 :])
            for x, axis in zip(inputs, self._unkeyed_axes, strict=True)
        ]
        key = *layouts, *contents
        traced = context.recorder is not None
        if traced and self._growing:  # A trace shows the lengths.
            key = *key, *[x.shape for x in inputs]
        recorded = self._recordings.get(key)
        if recorded is None or (traced and recorded.specs is None):
            builder = self._record(inputs)
            recorded = builder.finish(self.outputs)
            if traced:
                recorded.specs = [*map(builder.specs, self._nodes)]
            self._recordings.put(key, recorded, recorded.nbytes + sum(map(len, contents)))
        return recorded

    def _record(self, inputs: Sequence[Array]) -> RecordingBuilder:
        tape, constants = RepeatingTape(self._lowered), (self._constants, self._constant_views)
        builder = RecordingBuilder(
            tape, self._region, *constants, inputs, self._value_dependent, self._growing
        )
        with np.errstate(all="ignore"):
            for index, node in enumerate(self._nodes):
                if node in self._lowered:
                    builder.launch(index, node, self._lowered[node])
                else:
                    read = builder.shape_only if node.operator.kind == "shape" else builder.array
                    results = self._kernels[node]([read(name) for name in node.inputs])
                    builder.arrays.update(zip(node.outputs, map(read_only, results), strict=True))
        return builder

    def _play(
        self, recorded: SegmentRecording, inputs: Sequence[Array], context: RunContext
    ) -> list[Array]:
        arrays = [
            inputs[i] if order is None else inputs[i].transpose(order)
            for i, order in recorded.sources
        ]
        check = context.stopped and context.check_stopped
        try:
            if context.recorder is None or recorded.specs is None:
                outputs = recorded.recording.run(arrays, context.threads, check)
            else:
                outputs, spans = recorded.recording.profile(arrays, context.threads, check)
                for index, start, end in spans:
                    context.recorder.step(self._nodes[index], start, end, *recorded.specs[index])
        except KernelError as error:
            raise self._record(inputs).failure(
                self._nodes[error.step], IndexError(error)
            ) from error
        except MemoryError as error:
            builder = self._record(inputs)
            largest = max(self._lowered, key=builder.result_bytes)
            raise builder.failure(largest, error) from error
        for index, array in recorded.fixed_outputs:
            outputs.insert(index, array)
        return outputs

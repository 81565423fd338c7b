"""Replay a run whose shapes repeat as one CUDA graph, in place of hundreds of launches."""

import logging
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flowrt.backends.torch.checks import PendingChecks
from flowrt.backends.torch.run_state import Uploads
from flowrt.errors import FlowrtError
from flowrt_kernels.caches import BoundedCache

_log = logging.getLogger("flowrt")

# A capture costs a few runs, so none is dropped for another. Further shapes run step by step.
_MOST_GRAPHS = 32
_RUNS_BEFORE_CAPTURE = 2
_SHAPES_COUNTED = 256


class Results(NamedTuple):
    tensors: list[Tensor]
    pending: PendingChecks | None


Launch = Callable[[Sequence[Tensor], Uploads], Results]
"""Queues every step of a run."""


@dataclass
class _Captured:
    graph: Any
    inputs: dict[int, Tensor]
    """The buffers that it reads, by the index of the input. Others are read where they lie."""
    outputs: list[Tensor | int]
    """The buffers that it writes. For state, its input's index, so that the caller can free it."""
    pending: PendingChecks | None
    uploads: Uploads

    def replay(self, inputs: Sequence[Tensor]) -> Results:
        for index, buffer in self.inputs.items():
            buffer.copy_(inputs[index])
        self.graph.replay()
        # The next replay of any graph in the pool may overwrite these buffers.
        outputs = [inputs[out] if isinstance(out, int) else out.clone() for out in self.outputs]
        pending = self.pending and PendingChecks(self.pending.checks, self.pending.extremes.clone())
        return Results(outputs, pending)


class CudaGraphs:
    """One program's graphs. Only one thread at a time may use it."""

    def __init__(self, device: torch.device, state: Collection[int]) -> None:
        """`state` has the indices of the inputs that the program writes in place."""
        self._state = state
        self._stream = torch.cuda.Stream(device)
        self._runs = BoundedCache[int](_SHAPES_COUNTED)
        self._captured: dict[Hashable, _Captured] = {}
        self._room = _MOST_GRAPHS
        self._places: list[Hashable] = []
        self._moving: set[int] = set()
        """The inputs that have had several addresses. A replay first copies these."""

    def run(self, launch: Launch, inputs: Sequence[Tensor], parameters: Hashable) -> Results:
        """`parameters` stands for all that the steps read on the host, other than shapes."""
        self._note_places(inputs)
        state = (self._places[index] for index in self._state)
        key = parameters, *state, *(tensor.shape for tensor in inputs)
        if key not in self._captured and len(self._captured) < self._room:
            runs = self._runs.put(key, (self._runs.get(key) or 0) + 1)
            if runs > _RUNS_BEFORE_CAPTURE:
                self._try_capture(key, launch, inputs)
        captured = self._captured.get(key)
        return captured.replay(inputs) if captured else launch(inputs, {})

    def _note_places(self, inputs: Sequence[Tensor]) -> None:
        """An input that stays where it is, such as a weight that is fed, is never copied."""
        before, self._places = self._places, [(t.data_ptr(), t.stride()) for t in inputs]
        moved = {index for index, place in enumerate(before) if place != self._places[index]}
        if new := moved.difference(self._state, self._moving):
            self._moving |= new
            self._captured.clear()

    def clear(self) -> None:
        """Give the graphs' memory back."""
        self._captured.clear()
        self._runs = BoundedCache(_SHAPES_COUNTED)

    def _try_capture(self, key: Hashable, launch: Launch, inputs: Sequence[Tensor]) -> None:
        try:
            self._captured[key] = self._capture(launch, inputs)
        except (RuntimeError, FlowrtError) as error:
            self._room = 0
            _log.warning(
                "new shapes will run without CUDA graphs: a capture failed: %s", str(error)
            )

    def _capture(self, launch: Launch, inputs: Sequence[Tensor]) -> _Captured:
        buffers = {i: inputs[i].clone(memory_format=torch.contiguous_format) for i in self._moving}
        given = [buffers.get(index, tensor) for index, tensor in enumerate(inputs)]
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        graph, usual = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        uploads: Uploads = {}
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                # cuBLAS and cuDNN must first set up their workspaces for this stream. Writing the
                # state once more does no harm: see `Operator.in_place`.
                launch(given, uploads)
                self._stream.synchronize()
                # By default, other threads could not even allocate while this one captures.
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    tensors, pending = launch(given, uploads)
                except BaseException:
                    with suppress(RuntimeError):  # It would hide the cause.
                        graph.capture_end()
                    raise
                graph.capture_end()
        finally:
            usual.wait_stream(self._stream)
        state = {id(inputs[index]): index for index in self._state}
        return _Captured(graph, buffers, [state.get(id(t), t) for t in tensors], pending, uploads)

"""Run a partition's steps. They only queue work on the device, and never wait for it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowrt.backends.torch.cuda_graphs import CudaGraphs, Results
from flowrt.backends.torch.devices import computing, is_out_of_memory
from flowrt.backends.torch.run_state import RunState, Uploads
from flowrt.backends.torch.steps import Steps
from flowrt.backends.torch.tensors import TorchTensor
from flowrt.backends.torch.timing import StepTimer
from flowrt.device.backend import RunContext
from flowrt.device.description import StepDescription
from flowrt.errors import FlowrtError, NodeFailure
from flowrt.graph.evaluate import failure
from flowrt_kernels.dtypes import Array


class TorchProgram:
    def __init__(
        self,
        steps: Steps,
        device: torch.device,
        tf32: bool,
        graphs: CudaGraphs | None,
        describe: Callable[[], Sequence[StepDescription]],
    ) -> None:
        self._steps, self._device, self._tf32, self._graphs = steps, device, tf32, graphs
        self.describe_steps = describe

    def run(self, inputs: Sequence[TorchTensor], context: RunContext) -> list[TorchTensor]:
        context.check_stopped()
        # Only a parameter that the caller has fed in the device's memory has to be read back.
        arrays = {
            slot: inputs[index].numpy() if (array := inputs[index].on_host) is None else array
            for index, slot in self._steps.host_inputs.items()
        }
        tensors = [value.tensor for value in inputs]
        with computing(self._device, context.threads, self._tf32), np.errstate(all="ignore"):
            if context.recorder is not None:
                timer = StepTimer(self._device)
                results = self._launch(arrays, context, timer, tensors, {})
                timer.report(context.recorder)
            elif self._graphs is not None:
                results = self._run_with_graphs(self._graphs, arrays, tensors)
            else:
                results = self._launch(arrays, context, None, tensors, {})
        earlier = {checks: None for value in inputs for checks in value.pending}
        pending = [*earlier, results.pending] if results.pending else [*earlier]
        return [TorchTensor(tensor, pending=pending) for tensor in results.tensors]

    def _run_with_graphs(
        self, graphs: CudaGraphs, arrays: dict[int, Array], tensors: list[Tensor]
    ) -> Results:
        """Queueing is quick, so such a run is only stopped before it begins."""
        launch = partial(self._launch, arrays, RunContext(), None)
        try:
            return graphs.run(launch, tensors, tuple(array.tobytes() for array in arrays.values()))
        except (NodeFailure, torch.OutOfMemoryError) as error:
            if not is_out_of_memory(error):
                raise
        graphs.clear()
        return launch(tensors, {})

    def _launch(
        self,
        arrays: dict[int, Array],
        context: RunContext,
        timer: StepTimer | None,
        tensors: Sequence[Tensor],
        uploads: Uploads,
    ) -> Results:
        steps = self._steps
        run, slots = RunState(self._device, steps.constants, uploads), steps.initial.copy()
        for slot, value in (*zip(steps.inputs, tensors, strict=True), *arrays.items()):
            slots[slot] = value
        try:
            self._run_steps(run, slots, context, timer)
            return Results([slots[slot] for slot in steps.outputs], run.pending_checks())
        except FlowrtError:
            raise
        except Exception as error:
            if not is_out_of_memory(error):
                raise failure(run.node, error, run.described_inputs()) from error
            problem = NodeFailure(
                f"{run.node}: {self._device} ran out of memory; its inputs were "
                f"{', '.join(run.described_inputs())}. Try a smaller batch. torch says: {error}"
            )
        # The caller may retry while it holds the error, whose traceback must not hold the tensors.
        del run, slots
        raise problem

    def _run_steps(
        self, run: RunState, slots: list[Any], context: RunContext, timer: StepTimer | None
    ) -> None:
        for step in self._steps.steps:
            run.node, run.inputs = step.node, [slots[slot] for slot in step.reads]
            if timer is None or step.is_upload:
                results = step.call(run, run.inputs)
            else:
                start = timer.now()
                results = step.call(run, run.inputs)
                timer.add(step.node, start, run.inputs, results[: len(step.writes)])
            for slot, result in zip(step.writes, results, strict=False):
                slots[slot] = result
            for slot in step.freed:
                slots[slot] = None
            if context.stopped is not None:
                context.check_stopped()

"""Time steps on the device's own clock, since the host has only queued them when it moves on."""

from collections.abc import Sequence
from time import perf_counter_ns
from typing import Any

import torch

from flowrt.backends.torch import devices
from flowrt.backends.torch.tensors import spec_of
from flowrt.device.backend import Recorder
from flowrt.graph import Node
from flowrt_kernels.specs import Spec


class StepTimer:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._steps: list[tuple[Node, Any, Any, list[Spec], list[Spec]]] = []
        # An idle device reaches an event at once, which ties its clock to the host's.
        devices.synchronize(device)
        self._origin_ns = perf_counter_ns()
        self._origin = devices.timing_event(device)

    def now(self) -> Any:
        return perf_counter_ns() if self._origin is None else devices.timing_event(self._device)

    def add(self, node: Node, start: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self._steps.append((node, start, self.now(), _specs(inputs), _specs(outputs)))

    def report(self, recorder: Recorder) -> None:
        """Waits for the device, once."""
        devices.synchronize(self._device)
        for node, start, end, inputs, outputs in self._steps:
            recorder.step(node, self._on_host(start), self._on_host(end), inputs, outputs)

    def _on_host(self, moment: Any) -> int:
        if self._origin is None:
            return int(moment)
        return self._origin_ns + int(self._origin.elapsed_time(moment) * 1e6)


def _specs(values: Sequence[Any]) -> list[Spec]:
    return [Spec() if value is None else spec_of(value) for value in values]

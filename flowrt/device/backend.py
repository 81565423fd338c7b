"""What a device must offer, and the table of devices by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from flowrt.device.settings import Settings
from flowrt.errors import EPFail, Fail, InvalidArgument
from flowrt.graph import Graph, Node
from flowrt.graph.weights import WeightStore
from flowrt_kernels.interrupts import uninterrupted
from flowrt_kernels.specs import Spec, Value

Specs = Sequence[Spec]


@dataclass(frozen=True, eq=False)
class Partition:
    """Nodes that run as one task on one device. Its graph is closed and its specs are inferred."""

    name: str
    device: str
    graph: Graph


class Recorder(Protocol):
    def step(self, node: Node, start_ns: int, end_ns: int, inputs: Specs, outputs: Specs) -> None:
        """Note that `node` ran between these readings of `time.perf_counter_ns`."""


@dataclass(frozen=True)
class RunContext:
    threads: int = 1
    """How many threads the program may keep busy."""
    recorder: Recorder | None = None
    stopped: Callable[[], bool] | None = None

    def check_stopped(self) -> None:
        """Programs call this between steps."""
        if self.stopped is not None and self.stopped():
            raise Fail("the run was stopped: RunOptions.terminate is set")


class Program(Protocol):
    def run(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        """The partition's outputs, for its inputs in order.

        Several threads may call this at once. It never writes to an input, nor to an output
        once it has returned it. An output may be a view of an input or a read-only weight.
        """


class Backend(Protocol):
    def refuses(self, graph: Graph, node: Node) -> str | None:
        """Why this device cannot run the node, or None if it can."""

    def cost(self, graph: Graph, node: Node, sizes: Mapping[str, int]) -> float:
        """Estimated seconds for the node, with the free sizes given."""

    def compile(self, partition: Partition, weights: WeightStore) -> Program:
        """Prepare the partition for every input shape. Do not edit its graph: copy it."""


@runtime_checkable
class RemoteBackend(Backend, Protocol):
    """A back end with memory of its own. Having this one further method makes it one.

    Connected nodes stay on the CPU if it would finish them before their inputs and results had
    travelled, unless `options.placement` names one of them.
    """

    def transfer_cost(self, byte_count: int) -> float:
        """Estimated seconds to move one value between the host and the device."""


BackendFactory = Callable[[Settings], Backend]

_factories: dict[str, BackendFactory] = {}


def register_backend(name: str, factory: BackendFactory) -> None:
    """Make `name` a device for `options.device` and `options.placement`.

    `factory` gets a session's settings and returns its back end.
    """
    if not name or ":" in name:
        raise InvalidArgument(f"a back end's name cannot be empty or hold ':', got {name!r}")
    _factories[name] = factory


def device_kind(device: str) -> str:
    """``cpu`` for ``cpu:1``."""
    return device.partition(":")[0]


class Backends:
    """One session's back ends, each made when first needed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._made: dict[str, Backend] = {}

    def __getitem__(self, device: str) -> Backend:
        kind = device_kind(device)
        if kind not in self._made:
            factory = _factories.get(kind) or uninterrupted(_installed_factory, device)
            self._made[kind] = factory(self._settings)
        return self._made[kind]


def _installed_factory(device: str) -> BackendFactory:
    """Another package's back end, which is imported only when it is asked for."""
    from importlib.metadata import entry_points

    kind, installed = device_kind(device), entry_points(group="flowrt.backends")
    if kind not in installed.names:
        known = ", ".join(sorted({*_factories, *installed.names}))
        raise InvalidArgument(f"unknown device {device!r}; the devices are {known}")
    try:
        factory: BackendFactory = installed[kind].load()
    except (ImportError, AttributeError) as error:
        raise EPFail(f"the back end {kind!r} is installed but does not load: {error}") from error
    return factory

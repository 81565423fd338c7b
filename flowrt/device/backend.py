"""What a device must offer, and the table of devices by name."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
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

        Several threads may call this at once. It never writes to an output once it has returned
        it, nor to an input, unless a node's `overwrite` attribute lists that as the caller's state.
        An output may be a view of an input or a read-only weight.
        """


class Backend(Protocol):
    """A back end may also have these methods, where `device` is a full name such as ``cuda:1``.

    - `to_device(array, device)` and `to_host(tensor)`, if its programs use its own tensor type.
    - `copy_to(tensor, device)`, to move a tensor between its devices without the host.
    - `synchronize(device)`, to wait for work that its programs have only queued.
    - `close()`, which is called once, when none of its programs will run again.
    - `resolve(device)`, `from_dlpack(data)` and `at_address(address, dtype, shape, device)`, if its
      tensors are `DeviceTensor`s, which callers may hold.

    Its attribute `disabled_rewrites` may name portable rewrites that its sessions skip.
    """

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
    travelled, unless `options.placement` names one of them. Cheap nodes at the edge of a group stay
    on the CPU too, if that saves transfers.
    """

    def transfer_cost(self, byte_count: int) -> float:
        """Estimated seconds to move one value between the host and the device."""


BackendFactory = Callable[[Settings], Backend]


_factories: dict[str, BackendFactory] = {}
_providers: dict[str, str] = {}


def register_backend(name: str, factory: BackendFactory, *, provider: str | None = None) -> None:
    """Make `name` a device for `options.device` and `options.placement`.

    `factory` gets a session's settings and returns its back end. If it takes options, it lists
    them in an attribute `option_names`. `provider` is its name in a session's `providers`,
    which is not offered if the factory has an `is_available()` that is false.
    """
    if not name or ":" in name:
        raise InvalidArgument(f"a back end's name cannot be empty or hold ':', got {name!r}")
    _factories[name] = factory
    if provider:
        _providers[name] = provider


def provider_kinds(provider: object) -> list[str]:
    """The provider's back ends that are available, in the order in which they were registered."""
    kinds = (kind for kind, name in _providers.items() if name == provider)
    return [kind for kind in kinds if getattr(_factories[kind], "is_available", lambda: True)()]


def available_providers() -> list[str]:
    return [provider for provider in dict.fromkeys(_providers.values()) if provider_kinds(provider)]


def provider_of(device: str) -> str | None:
    return _providers.get(device_kind(device))


def device_kind(device: str) -> str:
    """``cpu`` for ``cpu:1``."""
    return device.partition(":")[0]


class Backends:
    """One session's back ends, each made when first needed."""

    def __init__(self, settings: Settings) -> None:
        for kind, options in settings.backend_options.items():
            known: Collection[str] = getattr(_factory(kind), "option_names", ())
            if unknown := [name for name in options if name not in known]:
                raise InvalidArgument(
                    f"the back end {kind!r} has no option {unknown[0]!r}; "
                    f"it has {', '.join(known) or 'none'}"
                )
        self._settings = settings
        self._made: dict[str, Backend] = {}

    def __getitem__(self, device: str) -> Backend:
        kind = device_kind(device)
        if kind not in self._made:
            options = self._settings.backend_options.get(kind, {})
            self._made[kind] = _factory(device)(replace(self._settings, options=options))
        return self._made[kind]

    def close_with(self, owner: object) -> None:
        """Close the back ends when `owner` is freed. Every run must hold a reference to it."""
        # Not at exit, when other threads and exit handlers may still run the session.
        weakref.finalize(owner, self._close, os.getpid()).atexit = False

    def _close(self, process: int) -> None:
        if process == os.getpid():  # A forked child leaves its parent's devices alone.
            with ExitStack() as stack:
                for backend in self._made.values():
                    if hasattr(backend, "close"):
                        stack.callback(backend.close)


def _factory(device: str) -> BackendFactory:
    return _factories.get(device_kind(device)) or uninterrupted(_installed_factory, device)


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

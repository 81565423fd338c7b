"""What an open session holds: the model, its weights, and its compiled variants."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any

from flowrt.api.feeds import USUAL, FeedChecker
from flowrt.device.backend import Backends
from flowrt.device.settings import Settings
from flowrt.device.state import detached, find_state, same_elements
from flowrt.device.tensors import DeviceTensor
from flowrt.errors import Fail, FlowrtError, InvalidArgument
from flowrt.graph.model import Model
from flowrt.graph.weights import WeightStore
from flowrt.partition.plan import make_plan
from flowrt.partition.variant import Variant
from flowrt.schedule.executable import Executable
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.results import owned
from flowrt.schedule.runner import Runner
from flowrt.schedule.sharding import shapes_of
from flowrt.schedule.tasks import Run, Values
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.locks import ForkSafeLock, cached_property
from flowrt_kernels.specs import Value

_VARIANTS_KEPT = 16


class Engine:
    """Checks feeds and picks a variant to run. Copies of a session in one process share it."""

    def __init__(
        self,
        model: Model,
        settings: Settings,
        backends: Backends | None = None,
        weights: WeightStore | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.backends = backends or Backends(settings)
        self.backends.close_with(self)
        self.feeds = FeedChecker(model)
        self._weights = weights or WeightStore()
        self._output_index = {name: index for index, name in enumerate(model.outputs)}
        self._variants = BoundedCache[Executable](_VARIANTS_KEPT)
        self._compiling = ForkSafeLock()
        self.usual = self._compile(USUAL)

    def executable(self, variant: Variant) -> Executable:
        if variant is USUAL or variant == USUAL:
            return self.usual
        with self._compiling:
            found = self._variants.get(variant)
            return found or self._variants.put(variant, self._compile(variant))

    def run(
        self,
        names: Sequence[str] | None,
        feeds: Mapping[str, Any],
        run: Run,
        runner: Runner,
        pruned: bool = False,
        targets: Mapping[str, Value] | None = None,
    ) -> list[Value]:
        """`pruned` leaves out the nodes that the named outputs do not need.

        `targets` are the caller's arrays for some of those outputs, or its tensors on a device, or
        the names of devices. An output that was written in place is returned as its target, and one
        that was computed on its target's device is returned there.
        """
        # A cluster's workers get copies of the feeds, and may have to run a task again.
        local = isinstance(runner, LocalRunner)
        devices = self._devices if local else {}
        values, variant = self.feeds.check(feeds, devices)
        if devices:
            variant = _on_devices(variant, values, targets or {}, devices)
        picks = None
        if names is not None:
            variant, picks = self.select(names, variant, pruned)
        buffers: Values = {}
        if targets and local:
            pairs = self.executable(variant).in_place_pairs
            if pairs and (state := find_state(pairs, values, targets)):
                variant = replace(variant, state=frozenset(state))
                values |= {source: targets[output] for source, output in state.items()}
                buffers = {output: targets[output] for output in state.values()}
        try:
            results = runner.run(self.executable(variant), values, run)
        except FlowrtError as error:
            self._explain_sizes(variant, values, error)
            raise
        if buffers:
            if devices:  # A failed step shows only in its results, which the buffers now replace.
                _wait_for(results)
            outputs = self._owned_with_state(buffers, variant, results, picks)
        else:
            outputs = self._owned(variant, results, picks)
        return _own_on_devices(outputs, buffers) if devices else outputs

    @cached_property
    def _devices(self) -> dict[str, str]:
        """The plan's devices whose tensors a caller may hold, by the names that those go by."""
        used = {part.device: self.backends[part.device] for part in self.usual.plan.partitions}
        return {back.resolve(name): name for name, back in used.items() if hasattr(back, "resolve")}

    def run_each(
        self,
        names: Sequence[str] | None,
        pieces: Sequence[Mapping[str, Any]],
        run: Run,
        runner: Runner,
    ) -> list[list[Value]]:
        """As `run`, for feeds that all have the same shapes."""
        checked = [self.feeds.check(feeds) for feeds in pieces]
        variant, picks = self.select(names or (), checked[0][1], False)
        try:
            parts = runner.run_each(self.executable(variant), [part for part, _ in checked], run)
        except FlowrtError as error:
            self._explain_sizes(variant, checked[0][0], error)
            raise
        return [self._owned(variant, part, picks) for part in parts]

    def select(
        self, names: Iterable[str], variant: Variant, pruned: bool
    ) -> tuple[Variant, list[int] | None]:
        """The variant that gives these tensors, and which of its outputs they are, if not all."""
        wanted = name_list(names)
        if not wanted:
            return variant, None
        picks = self._picks(wanted)
        if pruned or picks is None:
            return replace(variant, outputs=tuple(wanted)), None
        return variant, picks

    def _owned(
        self, variant: Variant, results: list[Value], picks: list[int] | None
    ) -> list[Value]:
        try:
            return owned(results if picks is None else [results[index] for index in picks])
        except MemoryError as error:  # Expand gives a view, which takes no memory until now.
            index = max(picks or range(len(results)), key=lambda i: getattr(results[i], "size", 0))
            name = (variant.outputs or [*self.model.outputs])[index]
            source = self.model.graph.producer(name) or "the model"
            raise Fail(f"output {name!r} of {source} does not fit in memory: {error}") from error

    def _owned_with_state(
        self, buffers: Values, variant: Variant, results: list[Value], picks: list[int] | None
    ) -> list[Value]:
        """As `_owned`, but an output that is in its buffer already is not copied."""
        names, picks = variant.outputs or [*self.model.outputs], picks or [*range(len(results))]
        written = {
            index: buffers[names[index]]
            for index in picks
            if names[index] in buffers and same_elements(results[index], buffers[names[index]])
        }
        for index in picks:
            results[index] = (
                None if index in written else detached(results[index], buffers.values())
            )
        others = self._owned(variant, results, picks)
        return [written.get(index, value) for index, value in zip(picks, others, strict=True)]

    def _explain_sizes(self, variant: Variant, values: Values, error: FlowrtError) -> None:
        if variant.untied:
            disagreement = self.feeds.disagreement(shapes_of(values))
            raise InvalidArgument(f"the inputs' sizes disagree: {disagreement}; {error}") from error

    def _picks(self, names: Sequence[str]) -> list[int] | None:
        """The places of these among the model's outputs, or None if some are inner tensors."""
        inner = [name for name in names if name not in self._output_index]
        for name in inner:
            if not isinstance(name, str) or not self.model.graph.defines(name):
                raise InvalidArgument(
                    f"no output or inner tensor is named {name!r}; "
                    f"the model's outputs are {', '.join(map(repr, self.model.outputs))}"
                )
        return None if inner else [self._output_index[name] for name in names]

    def _compile(self, variant: Variant) -> Executable:
        # Ctrl-C must not leave NumPy's error state, a context variable, as a rewrite had set it.
        plan = copy_context().run(make_plan, self.model, variant, self.settings, self.backends)
        return Executable(plan, self.backends, self._weights)


def _on_devices(
    variant: Variant, feeds: Values, targets: Mapping[str, Value], devices: Mapping[str, str]
) -> Variant:
    def places(values: Mapping[str, Value]) -> frozenset[tuple[str, str]]:
        found = {n: v.device if isinstance(v, DeviceTensor) else v for n, v in values.items()}
        return frozenset(
            (n, devices[d]) for n, d in found.items() if type(d) is str and d in devices
        )

    return replace(variant, input_devices=places(feeds), output_devices=places(targets))


def _own_on_devices(outputs: list[Value], state: Values) -> list[Value]:
    """Wait for the tensors on devices. All but state are copied, as they may be views of feeds."""
    in_place = set(map(id, state.values()))
    tensors = [
        value.copy() if isinstance(value, DeviceTensor) and id(value) not in in_place else value
        for value in outputs
    ]
    _wait_for(tensors)
    return tensors


def _wait_for(values: list[Value]) -> None:
    for value in values:
        if isinstance(value, DeviceTensor):
            value.wait()


def name_list(names: Iterable[str]) -> list[str]:
    if isinstance(names, str):
        raise TypeError(f"output names must be a list, such as [{names!r}]")
    return list(names)

"""`InferenceSession`: load a model once, then run, inspect and profile it."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, Self

from flowrt import observe
from flowrt.api.assignment import (
    RECORD_ASSIGNMENT,
    OrtEpAssignedSubgraph,
    assigned_subgraphs,
    stated_names,
)
from flowrt.api.background import in_background
from flowrt.api.batches import Batching, map_batches
from flowrt.api.devices import OrtDevice, OrtMemoryInfo, host_memory
from flowrt.api.engine import Engine, name_list
from flowrt.api.feeds import USUAL
from flowrt.api.io_binding import IOBinding
from flowrt.api.loading import check_not_canceled, read_source, save_copy
from flowrt.api.node_arg import NodeArg, describe_value
from flowrt.api.notices import warn_of_slow_paths
from flowrt.api.options import RunOptions, SessionOptions, runner_from, settings_from, whole_number
from flowrt.api.ort_value import OrtValue
from flowrt.api.ort_value_vector import OrtValueVector, run_with_vectors
from flowrt.api.providers import ProviderOptions, Providers, choose_providers
from flowrt.api.pyflamert import model_and_options
from flowrt.api.serialized_model import Handle, SerializedModel
from flowrt.backends import rewrite_names
from flowrt.device.backend import RunContext
from flowrt.errors import Fail
from flowrt.formats import ModelSource
from flowrt.formats.read_ahead import ReadAhead
from flowrt.graph.large import collector_paused_if_large
from flowrt.graph.model import Model, ModelMetadata
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.shutdown import import_dask
from flowrt.schedule.tasks import Run
from flowrt.schedule.threads import default_thread_count, review_budget
from flowrt.schedule.timeline import Timeline
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.specs import Spec, Value

if TYPE_CHECKING:
    from dask.array import Array as DaskArray
    from dask.delayed import Delayed

Feeds = Mapping[str, Any]

_NOT_PICKLED = ("_runner", "_plain_run", "_profiler", "_watchers")


class InferenceSession:
    """A model ready to run. Any number of threads may use one session at once."""

    _profiler: observe.Profiler | None
    _watchers: list[Callable[[Timeline], None]]
    """Each is given the timeline of every run."""

    def __init__(
        self,
        path_or_bytes: ModelSource | None = None,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        **keywords: Any,
    ) -> None:
        """The model is a path, bytes, a ModelProto or ``hf://owner/repo/path``.

        PyFlameRT's `model_path` and `options` name the first two. As in ONNX Runtime, other
        keywords have no effect.
        """
        started = perf_counter_ns()
        source, sess_options = model_and_options(path_or_bytes, sess_options, keywords)
        options = sess_options or SessionOptions()
        if not isinstance(options, SessionOptions):
            raise TypeError(f"sess_options must be flowrt.SessionOptions, got {type(options)}")
        self._sess_options = options._snapshot()
        self._init_process_state()
        # A cluster's client reads one weight at a time, as workers ask.
        is_local = isinstance(self._runner, LocalRunner)
        with ReadAhead(enabled=is_local and self._plain_run.context.threads > 1) as ahead:
            parsed, model = read_source(source, options, ahead)
            loaded = perf_counter_ns()
            self._model_path = model.path
            self._model_bytes = source if isinstance(source, bytes) else None
            recording = options._config_entries.get(RECORD_ASSIGNMENT) == "1"
            self._node_names = stated_names(parsed) if recording else None
            if not options.optimized_model_filepath:
                parsed = model  # frees the protobuf before the weights are packed
            with collector_paused_if_large(len(model.graph)):
                self._open(model, providers, provider_options)
        try:
            check_not_canceled(options)
            if options.optimized_model_filepath:
                save_copy(parsed, model, options)
        except BaseException:
            InferenceSession.close(self)
            raise
        with collector_paused_if_large(len(model.graph)):
            warn_of_slow_paths(self._engine, options.log_severity_level)
        if options.enable_profiling:
            self._profiler = observe.Profiler(options.profile_file_prefix, started, loaded)

    def _init_process_state(self) -> None:
        """Make what belongs to this process, and is left out of a pickle."""
        review_budget()
        self._runner = runner_from(self._sess_options)
        self._plain_run = Run(RunContext(self._sess_options.num_threads or default_thread_count()))
        self._profiler = None
        self._watchers = []

    def _open(
        self, model: Model, providers: Providers | None, provider_options: ProviderOptions | None
    ) -> None:
        settings = settings_from(self._sess_options, rewrite_names())
        chosen, settings = choose_providers(providers, provider_options, settings)
        if settings.stages > 1:
            settings = replace(settings, stage_bytes=self._runner.weight_limit())
        engine = Engine(model, settings)
        self._runner.prepare(engine.usual)
        self._serialized: SerializedModel | None = SerializedModel(engine)
        self._providers, self._provider_options = list(chosen), chosen

    def _require_open(self) -> SerializedModel:
        if self._serialized is None:
            raise Fail("the session is closed")
        return self._serialized

    @property
    def _engine(self) -> Engine:
        return (self._serialized or self._require_open()).open()

    def _handle(self) -> Handle:
        serialized = self._require_open()
        return Handle(serialized, serialized.token, self._runner, self._sess_options.num_threads)

    def __getstate__(self) -> dict[str, Any]:
        """The model and its weights travel. A cluster is remembered by its address."""
        state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        options = self._sess_options._snapshot()
        options.scheduler = self._runner.address
        options._external_initializers = {}  # they travel as the model's weights
        return state | {"_sess_options": options, "_model_bytes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._init_process_state()

    def __dask_tokenize__(self) -> object:
        """Spares Dask from hashing the weights."""
        from dask.tokenize import normalize_token

        state = {name: value for name, value in vars(self).items() if name not in _NOT_PICKLED}
        return normalize_token((type(self), state | {"_sess_options": None, "_model_bytes": None}))

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        run_options: RunOptions | None = None,
    ) -> list[Value]:
        """The named tensors, or all outputs for None. The caller owns the arrays."""
        return self._run(output_names, input_feed, run_options, None)

    def _run(
        self,
        names: Sequence[str] | None,
        feeds: Feeds,
        run_options: RunOptions | None,
        targets: Feeds | None,
    ) -> list[Value]:
        run, pruned, profiler = self._plain_run, False, self._profiler
        if run_options is not None:
            run = Run(replace(run.context, stopped=lambda: run_options.terminate))
            pruned = run_options.only_execute_path_to_fetches
        if profiler is None and not self._watchers:
            return self._engine.run(names, feeds, run, self._runner, pruned, targets)
        results, timeline = self._timed_run(names, feeds, run, pruned, targets)
        if profiler is not None:
            profiler.add(timeline)
        for watcher in self._watchers:
            watcher(timeline)
        return results

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values, run_options))]

    def run_with_ortvaluevector(
        self,
        run_options: RunOptions | None,
        feed_names: Sequence[str],
        feeds: OrtValueVector,
        fetch_names: Sequence[str],
        fetches: OrtValueVector,
        fetch_devices: Sequence[OrtDevice],
    ) -> None:
        """Add the outputs to an empty `fetches`, or write them into the tensors that it holds."""
        run_with_vectors(self, run_options, feed_names, feeds, fetch_names, fetches, fetch_devices)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        iobinding._run(self, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Value], Any, str], object],
        user_data: Any = None,
        run_options: RunOptions | None = None,
    ) -> None:
        """Return at once. Another thread then calls `callback(outputs, user_data, error)`.

        The error is "" on success. Leave the fed arrays unchanged until then.
        """
        self._engine.feeds.check_names(input_feed)
        feeds = dict(input_feed)
        in_background(lambda: self.run(output_names, feeds, run_options), callback, user_data)

    def delayed(self, feeds: Feeds) -> dict[str, Delayed]:
        """Each output as a Dask Delayed, by name. Feeds may be Delayed too."""
        import_dask("flowrt.api.lazy")
        from flowrt.api.lazy import delayed_outputs

        return delayed_outputs(self._handle(), feeds)

    def map(
        self,
        batches: Iterable[Feeds],
        output_names: Sequence[str] | None = None,
        *,
        first_row: int = 0,
    ) -> Iterator[list[Value]]:
        """What `run` gives for each batch, in order, with only a few batches in memory at a time.

        A model with a fixed batch size takes batches of any length. An error names the batch's
        rows, counted from `first_row`, and comes after the results of all earlier batches.
        """
        if isinstance(batches, Mapping):
            raise TypeError("map takes an iterable of feeds; for one batch, use run")
        batching = Batching(self._engine, self._checked_names(output_names))
        first_row = whole_number("first_row", first_row, least=0)
        feeds = self._while_open(batches)
        return map_batches(batching, self._runner, feeds, self._plain_run, first_row)

    def _while_open(self, batches: Iterable[Feeds]) -> Iterator[Feeds]:
        for feeds in batches:
            self._require_open()
            yield feeds

    def map_blocks(
        self, feeds: Feeds, output_names: Sequence[str] | None = None
    ) -> dict[str, DaskArray]:
        """Each output as a Dask array, by name. Each block of the inputs' rows is one batch."""
        import_dask("flowrt.api.blocks")
        from flowrt.api.blocks import map_blocks

        return map_blocks(self._handle(), feeds, self._checked_names(output_names))

    def map_dataset(
        self,
        source: Any,
        output: str | os.PathLike[str] | None = None,
        *,
        keep: Sequence[str] = (),
        on_error: str = "raise",
        parts: bool | str = False,
        output_names: Sequence[str] | None = None,
        batch_size: int | None = None,
        part_rows: int | None = None,
        separator: str | None = None,
        encoding: str = "utf-8",
        overwrite: bool = False,
        on_progress: Callable[[int, int], object] | None = None,
    ) -> Any:
        """Run the model over a data set, as `flowrt map` does. The same call resumes after a crash.

        `source` is a path, a URL or a DataFrame, or a mapping with one for each input. With an
        `output`, the result has `rows`, `resumed_rows`, `bad_rows` and `written`. Without one, it
        is a DataFrame.
        """
        import_whole("flowrt.api.datasets")
        from flowrt.api.datasets import map_dataset

        return map_dataset(
            self,
            list(dict.fromkeys(self._checked_names(output_names))),
            source,
            output,
            keep=keep,
            on_error=on_error,
            parts=parts,
            batch_size=batch_size,
            part_rows=part_rows,
            separator=separator,
            encoding=encoding,
            overwrite=overwrite,
            on_progress=on_progress,
        )

    def _checked_names(self, output_names: Sequence[str] | None) -> list[str]:
        names = [] if output_names is None else name_list(output_names)
        self._engine.select(names, USUAL, False)
        return names

    def plan(self, feeds: Feeds | None = None) -> observe.Plan:
        """What `run` would execute for these arrays or shapes. Nothing runs."""
        engine = self._engine
        shapes = engine.feeds.shapes(feeds or {})
        variant = engine.feeds.variant_for(feeds, shapes) if feeds else USUAL
        executable = engine.executable(variant)
        with collector_paused_if_large(len(engine.model.graph)):
            executable, sharding = self._runner.arrange(executable, executable.assuming(shapes))
            return observe.Plan(executable, shapes, sharding, engine.model.graph, engine.settings)

    def profile(self, feeds: Feeds, runs: int = 10) -> observe.Trace:
        """Time every step of `runs` runs, after one more to warm up."""
        count = whole_number("runs", runs, least=1)
        timelines = [self._timed_run(None, feeds, self._plain_run)[1] for _ in range(count + 1)]
        return observe.Trace(timelines[1:], self.plan(feeds))

    def end_profiling(self) -> str:
        """Write the trace that `enable_profiling` began, and return its path, or "" if none."""
        if self._profiler is None:
            return ""
        path = self._profiler.save(self.plan())
        self._profiler = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        return 0 if self._profiler is None else self._profiler.wall_start_ns

    def _timed_run(
        self,
        names: Sequence[str] | None,
        feeds: Feeds,
        run: Run,
        pruned: bool = False,
        targets: Feeds | None = None,
    ) -> tuple[list[Value], Timeline]:
        timeline = Timeline(perf_counter_ns())
        run = Run(run.context, timeline)
        results = self._engine.run(names, feeds, run, self._runner, pruned, targets)
        timeline.end_ns = perf_counter_ns()
        return results, timeline

    def get_inputs(self) -> list[NodeArg]:
        return self._described_inputs(with_defaults=False)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._described_inputs(with_defaults=True)

    def _described_inputs(self, *, with_defaults: bool) -> list[NodeArg]:
        model = self._engine.model
        return [
            describe_value(name, spec, Spec(), set())
            for name, spec in model.inputs.items()
            if (name in model.defaults) == with_defaults
        ]

    def get_outputs(self) -> list[NodeArg]:
        model, graph = self._engine.model, self._engine.usual.plan.graph
        named = {dim for spec in model.inputs.values() for dim in spec.shape or ()}
        return [
            describe_value(name, declared, graph.spec(value), named)
            for (name, declared), value in zip(model.outputs.items(), graph.outputs, strict=True)
        ]

    # Wrappers of ONNX Runtime's session read these.
    _inputs_meta = property(get_inputs)
    _outputs_meta = property(get_outputs)

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        arena = self._sess_options.enable_cpu_mem_arena
        return [host_memory(arena=arena) for _ in self.get_inputs()]

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        arena = self._sess_options.enable_cpu_mem_arena
        return [host_memory(arena=arena) for _ in self.get_outputs()]

    def get_provider_graph_assignment_info(self) -> list[OrtEpAssignedSubgraph]:
        """The model's nodes, by the provider that runs them. `plan` tells more."""
        if self._node_names is None:
            raise Fail(
                f"the session needs the configuration entry {RECORD_ASSIGNMENT!r} set to '1'"
            )
        return assigned_subgraphs(self._engine.model, self._engine.usual.plan, self._node_names)

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._engine.model.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options._snapshot()

    def get_providers(self) -> list[str]:
        return list(self._providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return copy.deepcopy(self._provider_options)

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        """Plan and compile the model again, for these providers."""
        self._open(self._engine.model, providers, provider_options)

    def disable_fallback(self) -> None:
        """flowrt never changes provider after a failure, so there is nothing to turn off."""

    def enable_fallback(self) -> None:
        """Accepted for ONNX Runtime's programs. A failure is always raised."""

    def close(self) -> None:
        """Free the weights and close the back ends. Runs under way finish, and later ones fail."""
        if (serialized := self._serialized) is None:
            return
        try:
            self.end_profiling()
        finally:
            serialized.release()
            self._serialized = self._model_bytes = None
            self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

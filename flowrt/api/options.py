"""Session and run options: ONNX Runtime's fields, and flowrt's own."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

from flowrt import errors
from flowrt.api.ort_value import OrtValue
from flowrt.api.pyflamert import PyFlameRunNames, PyFlameSessionNames
from flowrt.device.settings import Settings
from flowrt.errors import InvalidArgument
from flowrt.schedule.runner import Runner, make_runner

WORKER_WAIT = 30.0
_PRECISIONS = ("float32", "int8", "bfloat16")


class GraphOptimizationLevel(IntEnum):
    """Every level above `ORT_DISABLE_ALL` turns on all rewrites."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


# Slots make a misspelled option an error rather than a setting that nothing reads.
@dataclass(slots=True, kw_only=True, eq=False)
class SessionOptions(PyFlameSessionNames):
    """A session copies its options, so later changes affect only later sessions."""

    num_threads: int = 0
    """The most threads for one run. 0 asks for the process's whole budget."""
    device: str = "cpu"
    scheduler: Any = "threads"
    """Or "synchronous", a `distributed.Client`, or a Dask scheduler's address."""
    worker_wait: float = WORKER_WAIT
    """Seconds that a run waits for a cluster to have workers."""
    shards: int = 0
    """Split a batch whose rows are separate into this many parts. 0 splits where it pays."""
    stages: int = 1
    placement: Mapping[str, str] = field(default_factory=dict)
    backend_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each back end's own options, as in ``{"wse": {"wafer_dtype": "float16"}}``."""
    fabric: str | os.PathLike[str] | None = None
    """A wafer profile to use in the place of the device's own."""
    wafer_dtype: str = "float32"
    disabled_rewrites: Collection[str] = field(default_factory=set)
    strict_math: bool = False
    kernels: str = "vector"
    """Or "numpy", for the plain operators that the vector kernels are tested against."""
    precision: str = "float32"
    """Or "int8" or "bfloat16": large float32 products on the CPU trade accuracy for speed."""

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str | os.PathLike[str] = ""
    """Where a session saves its model, as ONNX."""

    # These tune parts of ONNX Runtime that flowrt does not have.
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode | str = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0

    _config_entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _free_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _denoted_sizes: dict[str, int] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)
    _external_initializers: dict[str, OrtValue] = field(
        default_factory=dict, init=False, repr=False
    )
    _load_canceled: bool = field(default=False, init=False, repr=False)

    @property
    def intra_op_num_threads(self) -> int:
        """ONNX Runtime's name for `num_threads`."""
        return self.num_threads

    @intra_op_num_threads.setter
    def intra_op_num_threads(self, count: int) -> None:
        # ONNX Runtime takes a negative count as the default.
        self.num_threads = max(count, 0)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._config_entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._config_entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every input size of this name."""
        self._free_sizes[name] = whole_number(f"the size of {name!r}", size, least=0)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix every input axis with this denotation, such as DATA_BATCH."""
        self._denoted_sizes[denotation.upper()] = whole_number(denotation, size, least=0)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Use this value in the place of the model's initializer of that name."""
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        """Use these values for initializers whose data is external, and open no file for them."""
        if len(names) != len(values):
            raise RuntimeError(f"there are {len(names)} names for {len(values)} values")
        added = dict(self._external_initializers)
        for name, value in zip(names, values, strict=True):
            if name in added:
                raise RuntimeError(f"the external initializer {name!r} has already been added")
            if not isinstance(value, OrtValue) or not value.is_tensor():
                raise RuntimeError(
                    f"the external initializer {name!r} must be an OrtValue of a tensor"
                )
            added[name] = value
        self._external_initializers = added

    def set_load_cancellation_flag(self, canceled: bool, /) -> None:
        """Set it, from any thread, to stop the sessions that are loading with these options."""
        self._load_canceled = canceled

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(
            f"flowrt cannot load the native library {path!r}; use register_op for its operators"
        )

    def _snapshot(self) -> SessionOptions:
        """A copy that shares no container with this one."""
        twin = copy.copy(self)
        for item in fields(self):
            if isinstance(value := getattr(self, item.name), dict | set | list):
                setattr(twin, item.name, value.copy())
        twin.backend_options = copy.deepcopy(self.backend_options)
        return twin


@dataclass(slots=True, eq=False)
class RunOptions(PyFlameRunNames):
    terminate: bool = False
    """Set it, from any thread, to stop the runs that were given these options."""
    only_execute_path_to_fetches: bool = False
    """Skip the nodes that the outputs asked for do not need."""
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _config_entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._config_entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._config_entries, key)


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise RuntimeError(f"no configuration entry has the key {key!r}")
    return entries[key]


def whole_number(what: str, value: Any, *, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise InvalidArgument(f"{what} must be a whole number from {least} up, got {value!r}")
    return operator.index(value)


def runner_from(options: SessionOptions) -> Runner:
    wait = options.worker_wait
    if not isinstance(wait, int | float) or not wait >= 0:
        raise InvalidArgument(f"worker_wait must be a number of seconds from 0 up, got {wait!r}")
    threads = whole_number("num_threads", options.num_threads, least=0)
    shards = whole_number("shards", options.shards, least=0)
    return make_runner(options.scheduler, threads, shards, wait)


def settings_from(options: SessionOptions, rewrites: Collection[str]) -> Settings:
    if isinstance(options.disabled_rewrites, str):
        raise InvalidArgument("disabled_rewrites must be a set of names, not one string")
    if unknown := sorted(set(options.disabled_rewrites).difference(rewrites)):
        raise InvalidArgument(
            f"disabled_rewrites has no rewrite {unknown[0]!r}; they are {', '.join(rewrites)}"
        )
    if not isinstance(options.kernels, str) or options.kernels not in ("vector", "numpy"):
        raise InvalidArgument(f"kernels must be 'vector' or 'numpy', got {options.kernels!r}")
    if not isinstance(options.precision, str) or options.precision not in _PRECISIONS:
        raise InvalidArgument(
            f"precision must be 'float32', 'int8' or 'bfloat16', got {options.precision!r}"
        )
    given = options.backend_options
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and ":" not in name and isinstance(own, Mapping)
        for name, own in given.items()
    ):
        raise InvalidArgument(
            f"backend_options must map each back end's name, without ':', to a dict; got {given!r}"
        )
    return Settings(
        backend_options={name: dict(own) for name, own in given.items()},
        device=options.device,
        stages=whole_number("stages", options.stages, least=1),
        placement=tuple(options.placement.items()),
        optimize=int(options.graph_optimization_level) != GraphOptimizationLevel.ORT_DISABLE_ALL,
        disabled_rewrites=frozenset(options.disabled_rewrites),
        strict_math=bool(options.strict_math),
        kernels=options.kernels,
        precision=options.precision,
        fabric=None if options.fabric is None else os.fspath(options.fabric),
        wafer_dtype=options.wafer_dtype,
    )

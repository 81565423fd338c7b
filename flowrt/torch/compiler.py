"""The back end of `torch.compile(module, backend="flowrt")`."""

import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from flowrt import errors
from flowrt.api.options import SessionOptions, settings_from
from flowrt.api.session import InferenceSession
from flowrt.backends import rewrite_names
from flowrt.backends.torch.devices import device_name
from flowrt.backends.torch.tensors import TorchTensor, as_array, as_tensor
from flowrt.torch.captured import CapturedGraph, Exported
from flowrt.torch.weights import Sessions
from flowrt_kernels.caches import BoundedCache
from flowrt_kernels.locks import ForkSafeLock

# As many as dynamo compiles of one function. One is usual, since an export covers changing sizes.
_MOST_EXPORTS = 8
_SIZES_REMEMBERED = 1024


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """`options` holds fields of `SessionOptions`, and `check_weights`. `mode` is for Inductor."""
    given = dict(options or {})
    check = given.pop("check_weights", "contents")
    if check not in ("contents", "version"):
        raise errors.InvalidArgument(
            f"check_weights must be 'contents' or 'version', got {check!r}"
        )
    if unknown := sorted(given.keys() - {field.name for field in fields(SessionOptions)}):
        raise errors.InvalidArgument(
            f"{unknown[0]!r} is not check_weights or a field of SessionOptions"
        )
    settings_from(SessionOptions(**given), rewrite_names())
    try:
        graph = CapturedGraph(module, example_inputs)
    except errors.NotImplemented as error:
        _warn(error)
        return module.forward  # type: ignore[no-any-return]
    given.setdefault("device", "cpu" if graph.device.type == "cpu" else device_name(graph.device))
    return _Compiled(module, graph, SessionOptions(**given), check == "contents").run


def _warn(cause: object) -> None:
    warnings.warn(f"flowrt leaves a graph to eager PyTorch: {cause}", stacklevel=3)


@dataclass
class _Version:
    """One export of the graph, with its sessions."""

    exported: Exported
    floats: Sequence[float]
    sessions: Sessions


class _Compiled:
    """The graph is exported at its first call, since exports cannot run while dynamo compiles."""

    def __init__(
        self, module: fx.GraphModule, graph: CapturedGraph, options: SessionOptions, contents: bool
    ) -> None:
        self._module, self._graph, self._options = module, graph, options
        self._check_contents = contents
        self._versions: list[_Version] = []
        self._by_sizes = BoundedCache[_Version](_SIZES_REMEMBERED)
        self._exporting = ForkSafeLock()
        self._refused = False

    def run(self, *args: Any) -> Any:
        if not self._refused:
            try:
                session, feeds = self._prepare(args)
            except errors.FlowrtError as error:
                self._refused = True
                self._versions.clear()
                _warn(error)
            else:
                return self._run_session(session, feeds, args)
        return self._module(*args)

    def _prepare(self, args: Sequence[Any]) -> tuple[InferenceSession, dict[str, Any]]:
        version = self._version(args)
        named = dict(zip(version.exported.model.inputs, self._graph.fed, strict=True))
        weights = {name: args[i] for name, i in named.items() if i in self._graph.weights}
        session, held = version.sessions.get(weights)
        specs = version.exported.model.inputs
        return session, {
            n: _feed(args[i], specs[n].rank) for n, i in named.items() if n not in held
        }

    def _version(self, args: Sequence[Any]) -> _Version:
        floats = [args[index].item() for index in self._graph.floats]
        key: Hashable = (*floats, *self._graph.symbols(args).values())
        if version := self._by_sizes.get(key):
            return version
        with self._exporting:
            version = next((v for v in self._versions if self._covers(v, floats, args)), None)
            return self._by_sizes.put(key, version or self._export(floats, args))

    def _covers(self, version: _Version, floats: Sequence[float], args: Sequence[Any]) -> bool:
        try:
            version.exported.check(*(args[index] for index in self._graph.fed))
        except AssertionError:
            return False
        return version.floats == floats

    def _export(self, floats: Sequence[float], args: Sequence[Any]) -> _Version:
        if len(self._versions) >= _MOST_EXPORTS:
            raise errors.NotImplemented(
                f"it has been exported {_MOST_EXPORTS} times, since a number that torch.export "
                "fixes keeps changing"
            )
        exported = self._graph.export(args)
        sessions = Sessions(exported.model, self._options, self._check_contents)
        self._versions.append(_Version(exported, floats, sessions))
        return self._versions[-1]

    def _run_session(
        self, session: InferenceSession, feeds: dict[str, Any], args: Sequence[Any]
    ) -> Any:
        device = self._graph.device
        outputs = session._engine.model.outputs
        targets = None if device.type == "cpu" else dict.fromkeys(outputs, device_name(device))
        try:
            results = session._run(None, feeds, None, targets)
        except errors.FlowrtError as error:
            # The graph has no side effects. If the inputs are at fault, torch raises its own error.
            eager = self._module(*args)
            _warn(error)
            return eager
        tensors = [_result(value, device) for value in results]
        return self._graph.outputs.restore(tensors, args, self._graph.symbols(args))


def _feed(value: Any, rank: int | None) -> Any:
    if not isinstance(value, Tensor):
        return np.full((1,) * (rank or 0), value, np.int64)
    return as_array(value) if value.is_cpu else value.detach()


def _result(value: Any, device: torch.device) -> Tensor:
    tensor = (value.tensor if isinstance(value, TorchTensor) else as_tensor(value)).to(device)
    if tensor.is_cuda:  # It was allocated on flowrt's stream, and may be used on another.
        tensor.record_stream(torch.cuda.current_stream(device))
    return tensor

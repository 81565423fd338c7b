"""A finished graph, and the session that runs it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrt.api.session import InferenceSession
from flowrt.formats.assembly import Term
from flowrt.formats.load import load_network
from flowrt.formats.webnn.network import Network
from flowrt.formats.webnn.write import save_webnn
from flowrt.webnn.errors import BadValue, during
from flowrt_kernels.dtypes import Array
from flowrt_kernels.specs import describe

if TYPE_CHECKING:
    from flowrt.webnn.context import MLContext

FilePath = str | os.PathLike[str]


class MLGraph:
    """Made by `MLGraphBuilder.build` or `load`. It belongs to the first context that runs it."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._required = network.needed_inputs.keys()
        self._bound: tuple[MLContext, InferenceSession] | None = None

    @staticmethod
    def load(
        path: FilePath, manifest_path: FilePath | None = None, weights_path: FilePath | None = None
    ) -> MLGraph:
        """Read a `.webnn` file, as text or JSON. Its weights are found beside it, unless named."""
        weights, manifest = (Path(p) if p else None for p in (weights_path, manifest_path))
        return MLGraph(load_network(os.fsdecode(path), weights, manifest))

    def save(self, path: FilePath, quantized: bool = False) -> None:
        """Write `.webnn` text, and the constants to a `.safetensors` file of the same stem."""
        with during("save"):
            save_webnn(self._network, Path(path), quantized=quantized)

    @property
    def input_descriptors(self) -> dict[str, dict[str, Any]]:
        """A dynamic size is given at its maximum."""
        return self._descriptors(self._network.inputs)

    @property
    def output_descriptors(self) -> dict[str, dict[str, Any]]:
        return self._descriptors(self._network.outputs)

    def _descriptors(self, terms: Mapping[str, Term]) -> dict[str, dict[str, Any]]:
        largest = self._network.recording.largest_shape
        with during("descriptors"):
            return {k: {"shape": largest(t), "data_type": t.dtype.name} for k, t in terms.items()}

    def get_input_names(self) -> list[str]:
        return list(self._network.inputs)

    def get_output_names(self) -> list[str]:
        return list(self._network.outputs)

    @property
    def operand_count(self) -> int:
        network = self._network
        results = sum(len(call.results) for call in network.calls)
        return len(network.inputs) + len(network.constants) + results

    @property
    def operation_count(self) -> int:
        return len(self._network.calls)

    def _session_in(self, context: MLContext) -> InferenceSession:
        if self._bound is None:
            self._bound = context, InferenceSession(self._network.model(), context._options)
        if self._bound[0] is not context:
            raise BadValue("the graph belongs to a different MLContext")
        return self._bound[1]

    def _run(self, context: MLContext, feeds: Mapping[str, Array]) -> dict[str, Array]:
        inputs = self._network.inputs
        if missing := [name for name in self._required if name not in feeds]:
            raise ValueError(f"Missing input {missing[0]!r}; the graph takes {list(inputs)}")
        dynamic_sizes: dict[str, int] = {}
        for name, array in feeds.items():
            self._check_feed(name, array, dynamic_sizes)
        unread = {k: self._dummy(t, dynamic_sizes) for k, t in inputs.items() if k not in feeds}
        results = self._session_in(context).run(None, {**feeds, **unread})
        return dict(zip(self._network.outputs, results, strict=True))

    def _check_feed(self, name: str, array: Array, dynamic_sizes: dict[str, int]) -> None:
        term = self._input(name)
        fits = array.dtype == term.dtype and array.ndim == term.rank
        pairs = list(zip(term.shape, array.shape, strict=False))
        if not fits or any(isinstance(dim, int) and dim != size for dim, size in pairs):
            raise ValueError(f"input {name!r} must be {term}, got {describe(array)}")
        for key, size in ((str(dim), size) for dim, size in pairs if not isinstance(dim, int)):
            limit = self._network.recording.max_sizes[key]
            if size > limit:
                raise ValueError(f"input {name!r} has {key} = {size}, past its maximum of {limit}")
            if dynamic_sizes.setdefault(key, size) != size:
                raise ValueError(
                    f"input {name!r} has {key} = {size}, and elsewhere it is {dynamic_sizes[key]}"
                )

    def _input(self, name: str) -> Term:
        if name not in self._network.inputs:
            raise ValueError(f"no input is named {name!r}; they are {self.get_input_names()}")
        return self._network.inputs[name]

    @staticmethod
    def _dummy(term: Term, dynamic_sizes: Mapping[str, int]) -> Array:
        """A dummy feed for an input that no output depends on."""
        shape = [d if isinstance(d, int) else dynamic_sizes.get(str(d), 1) for d in term.shape]
        return np.zeros(shape, term.dtype)

    def __repr__(self) -> str:
        return f"MLGraph(inputs={self.get_input_names()}, outputs={self.get_output_names()})"

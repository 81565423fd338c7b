"""Keep a session for each set of weights, and notice when one of them changes.

A session packs its weights, so it would not see a change. torch counts a tensor's changes, but not
those made through `.data` or a NumPy view. So each call also takes a checksum of every weight.
"""

import warnings
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from flowrt import errors
from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.backends.torch.tensors import as_array
from flowrt.graph import Graph
from flowrt.graph.model import Model
from flowrt.schedule.threads import default_thread_count
from flowrt.torch.checksums import checksums
from flowrt.torch.export import with_weights
from flowrt_kernels.locks import ForkSafeLock

# A weight that is new in this many calls in a row is fed like any input from then on.
_MOST_REBUILDS = 3


@dataclass
class _Built:
    session: InferenceSession
    stamps: dict[str, Hashable]
    """Of the weights that it holds. The others are its inputs."""
    watchers: list[object]


class Sessions:
    """Several modules of one class share a graph, and so do a model's repeated layers."""

    def __init__(self, model: Model, options: SessionOptions, check_contents: bool) -> None:
        self._model, self._options, self._check_contents = model, options, check_contents
        self._built: dict[Hashable, _Built] = {}
        self._fed = _tables(model.graph)
        self._replaced: dict[str, Hashable] | None = None
        """The stamps of a session that has been dropped since the last call."""
        self._rebuilds = 0
        self._lock = ForkSafeLock()

    def get(self, weights: Mapping[str, Tensor]) -> tuple[InferenceSession, set[str]]:
        """A session for the weights as they are now, and the names of those that it holds."""
        with self._lock:
            held = {name: weight for name, weight in weights.items() if self._holds(name, weight)}
            stamps, key = self._stamps(held), _identity(held)
            if (built := self._built.get(key)) and built.stamps == stamps:
                self._rebuilds = 0
                return built.session, set(held)
            self._drop(key)
            if (before := self._replaced) is not None:
                self._replaced, self._rebuilds = None, self._rebuilds + 1
                if self._rebuilds >= _MOST_REBUILDS:
                    self._feed({name for name in stamps if stamps[name] != before.get(name)})
                    return self.get(weights)
            return self._build(held, stamps), set(held)

    def _holds(self, name: str, weight: Tensor) -> bool:
        """A checksum on a GPU would have to be waited for, so there such a weight is fed."""
        return name not in self._fed and (weight.is_cpu or not self._needs_checksum(weight))

    def _needs_checksum(self, weight: Tensor) -> bool:
        """Nothing counts the changes to a tensor that was made in inference mode."""
        return self._check_contents or bool(weight.is_inference())

    def _stamps(self, weights: Mapping[str, Tensor]) -> dict[str, Hashable]:
        read = {name: weight for name, weight in weights.items() if self._needs_checksum(weight)}
        threads = self._options.num_threads or default_thread_count()
        sums = dict(zip(read, checksums([*read.values()], threads), strict=True)) if read else {}
        marks = sums | {name: w._version for name, w in weights.items() if name not in sums}
        return {name: (w.data_ptr(), w.stride(), marks[name]) for name, w in weights.items()}

    def _build(self, held: Mapping[str, Tensor], stamps: dict[str, Hashable]) -> InferenceSession:
        # No copy is needed, since the session only runs while the weights are as they are now.
        arrays = {name: as_array(weight.cpu()) for name, weight in held.items()}
        session = InferenceSession(with_weights(self._model, arrays), self._options)
        _refuse_random(session)
        forget = partial(self._drop, key := _identity(held))
        self._built[key] = _Built(session, stamps, [weakref.ref(w, forget) for w in held.values()])
        return session

    def _drop(self, key: Hashable, _: object = None) -> None:
        if built := self._built.pop(key, None):
            self._replaced = built.stamps

    def _feed(self, names: set[str]) -> None:
        self._fed |= names
        self._built.clear()
        self._rebuilds = 0
        if names:
            warnings.warn(
                f"{len(names)} of this graph's weights change at every call, so flowrt no longer "
                "packs them, which is slower",
                stacklevel=2,
            )


def _tables(graph: Graph) -> set[str]:
    """Embeddings are never packed, so they are fed and need no check."""
    readers = {name: {node.op for node in graph.consumers(name)} for name in graph.inputs}
    return {n for n, ops in readers.items() if ops == {"Gather"} and graph.spec(n).rank == 2}


def _refuse_random(session: InferenceSession) -> None:
    """flowrt's random numbers would not follow `torch.manual_seed`."""
    for node in session._engine.usual.plan.graph:
        if not node.pure:
            raise errors.NotImplemented(
                f"its {node.op} draws random numbers; if it is in training mode, call eval()"
            )


def _identity(weights: Mapping[str, Tensor]) -> Hashable:
    return tuple(map(id, weights.values()))

"""Keep a session for each set of weights, and notice when one of them changes.

A session packs its weights, so it would not see a change. torch counts a tensor's changes, but not
those made through `.data` or a NumPy view. So each call also takes a checksum of every weight.
"""

import warnings
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numba
import numpy as np
from torch import Tensor

from flowrt import errors
from flowrt.api.options import SessionOptions
from flowrt.api.session import InferenceSession
from flowrt.backends.torch.tensors import as_array
from flowrt.graph.model import Model
from flowrt.torch.export import with_weights
from flowrt_kernels.dtypes import Array
from flowrt_kernels.locks import ForkSafeLock

# A weight that is new in this many calls in a row is fed like any input from then on.
_MOST_REBUILDS = 3

_ODD = np.uint64(0x9E3779B97F4A7C15)


@numba.njit(nogil=True)
def _mix(words: Array) -> np.uint64:
    """Each word has its own odd factor, so changing one, or swapping two, changes the sum."""
    total, factor = np.uint64(0), _ODD
    for index in range(len(words)):
        word = words[index]
        total += (word ^ (word >> np.uint64(29))) * factor
        factor += _ODD + _ODD
    return total


def checksum(tensor: Tensor) -> Hashable:
    data = as_array(tensor.cpu()).ravel("K").view(np.uint8)
    whole = len(data) // 8 * 8
    return _mix(data[:whole].view(np.uint64)), data[whole:].tobytes()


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
        self._fed: set[str] = set()
        self._replaced: dict[str, Hashable] | None = None
        """The stamps of a session that has been dropped since the last call."""
        self._rebuilds = 0
        self._lock = ForkSafeLock()

    def get(self, weights: Mapping[str, Tensor]) -> tuple[InferenceSession, set[str]]:
        """A session for the weights as they are now, and the names of those that it holds."""
        with self._lock:
            held = {name: weight for name, weight in weights.items() if name not in self._fed}
            stamps = {name: self._stamp(weight) for name, weight in held.items()}
            key = _identity(held)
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

    def _stamp(self, weight: Tensor) -> Hashable:
        place = weight.data_ptr(), weight.stride()
        if self._check_contents or weight.is_inference():  # Nothing counts the latter's changes.
            return place, checksum(weight)
        return place, weight._version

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


def _refuse_random(session: InferenceSession) -> None:
    """flowrt's random numbers would not follow `torch.manual_seed`."""
    for node in session._engine.usual.plan.graph:
        if not node.pure:
            raise errors.NotImplemented(
                f"its {node.op} draws random numbers; if it is in training mode, call eval()"
            )


def _identity(weights: Mapping[str, Tensor]) -> Hashable:
    return tuple(map(id, weights.values()))

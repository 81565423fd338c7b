"""Bound the constants that rewrites add to a model, whichever rule and subgraph they come from.

A limit for each node is not enough: a chain of Concats doubles a tensor at every step.
"""

from collections.abc import Iterator
from dataclasses import replace
from weakref import WeakValueDictionary

from flowrt.graph import Graph, Weight
from flowrt.passes.proposal import Declined, Replace

# Elements that any model may gain, for masks and tables that it computes from nothing.
_BASE_ELEMENTS = 2**24
# A real weight is rewritten a few times: cast, dequantized, transposed, scaled.
_COPIES = 8
# A constant this small takes about as much memory as the node that it replaces.
_SMALL_ELEMENTS = 256


class ConstantBudget:
    """Every new constant counts once, even if it is dropped later, so this bounds time too."""

    def __init__(self, graph: Graph) -> None:
        self._live = WeakValueDictionary({weight.key: weight for weight in _weights(graph)})
        self._counted = set(self._live)
        self._left = _BASE_ELEMENTS + _COPIES * sum(weight.size for weight in self._live.values())

    def admit(self, proposal: Replace) -> Replace | Declined:
        """Count the proposal's constants. One that the model already holds is shared."""
        large = {w.key: w for w in proposal.constants.values() if w.size > _SMALL_ELEMENTS}
        if not large:
            return proposal
        added = sum(weight.size for key, weight in large.items() if key not in self._counted)
        if added > self._left:
            return Declined(f"it adds {added} elements, and the model may gain {self._left} more")
        self._left -= added
        self._counted.update(large)
        shared = {key: self._live.setdefault(key, weight) for key, weight in large.items()}
        constants = {name: shared.get(w.key, w) for name, w in proposal.constants.items()}
        return replace(proposal, constants=constants)


def _weights(graph: Graph) -> Iterator[Weight]:
    yield from graph.constants.values()
    for node in graph:
        for body in node.subgraphs.values():
            yield from _weights(body)

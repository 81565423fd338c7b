"""How a node becomes a launch of vector kernels. The modules in `lowerings` fill the table."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from flowrt.device.settings import Settings
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.weights import Form, WeightStore
from flowrt_kernels.dtypes import FLOAT32, Array
from flowrt_kernels.simd.kernels.products.subnormals import without_subnormals
from flowrt_kernels.specs import Spec


@dataclass(frozen=True)
class Lowered:
    launch: Callable[..., Any]
    """`launch(tape, *tensors, *parameters)`, called for each new set of shapes.

    It gives a view or several for every valid input, and raises ValueError for any other.
    """
    tensors: Sequence[str]
    """The values that it gets as views. "" gives None."""
    parameters: Sequence[str] = ()
    """The small values that it gets as arrays, such as axes. "" gives None."""
    free: bool = False
    """Not worth a call into native code on its own, as with an operator that only makes a view."""
    kind: Hashable = None
    """For one that gives one view and takes no parameters: see `RepeatingTape.launch`."""
    held: Sequence[Array] = ()


@dataclass(frozen=True)
class Site:
    """A node to lower, with all that is known when a session is made."""

    graph: Graph
    node: Node
    weights: WeightStore
    settings: Settings

    @property
    def kind(self) -> str:
        """For a launch that depends on nothing but the operator and its plain attributes."""
        return repr((self.node.op, self.node.operator.since, self.node.attributes))

    def spec(self, index: int) -> Spec:
        return self.graph.spec(self.node.input(index))

    def weight(self, index: int) -> Weight | None:
        """The input, if it is a constant."""
        return self.graph.constants.get(self.node.input(index))

    def packed(self, weight: Weight, name: Hashable, pack: Callable[[Array], Form]) -> Form:
        """A form of a product's float32 weights, made once for the session."""
        if self.settings.strict_math:
            return self.weights.form(weight, name, pack)
        return self.weights.form(weight, name, lambda w: pack(without_subnormals(w)))

    def inputs(self, *indices: int) -> list[str]:
        return [self.node.input(index) for index in indices]

    def is_float32(self, *indices: int) -> bool:
        """Whether these inputs, or else all, are float32 or omitted."""
        return all_float32(self.graph, self.inputs(*indices) if indices else self.node.inputs)


def all_float32(graph: Graph, values: Sequence[str]) -> bool:
    return all(graph.spec(value).dtype == FLOAT32 for value in values if value)


Lowering = Callable[[Site], Lowered | None]

_lowerings: dict[str, list[Lowering]] = {}


def lowering(*ops: str) -> Callable[[Lowering], Lowering]:
    """Offer a way to run these operators. It returns None to leave a node to NumPy."""

    def declare(function: Lowering) -> Lowering:
        for op in ops:
            _lowerings.setdefault(op, []).append(function)
        return function

    return declare


def lower(site: Site) -> Lowered | None:
    offers = (offer(site) for offer in _lowerings.get(site.node.op, ()))
    return next(filter(None, offers), None)

"""How a node becomes a launch of vector kernels. The modules in `lowerings` fill the table."""

import pkgutil
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from flowrt.device.settings import Settings
from flowrt.graph import Graph, Node, Weight
from flowrt.graph.weights import Form, WeightStore
from flowrt_kernels.dtypes import BYTE_TYPES, FLOAT32, Array, DType
from flowrt_kernels.interrupts import import_whole
from flowrt_kernels.locks import import_lock
from flowrt_kernels.registry import OVERWRITE
from flowrt_kernels.simd.compiler import integers
from flowrt_kernels.simd.kernels.products.subnormals import without_subnormals
from flowrt_kernels.specs import Spec


class Refusal(Exception):
    """Why a node has no vector kernel, in a user's words: "its weights are not constant"."""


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
    """An optional cache key: given equal keys and layouts, the tape copies an earlier launch.

    Only a launch that gives one view and takes no parameters may have a kind.
    """
    held: Sequence[Array] = ()
    """The packed weights that it uses, which may differ between launches of one kind."""
    growing: Mapping[int, int] = field(default_factory=dict)
    """Which of `tensors` it takes at any length, with their axes: see `Tape.input`."""
    lengths: Sequence[str] = ()
    """The tensors that size its outputs, and so must exist before the segment runs."""
    arithmetic: float = 1.0
    """The share of the node's counted arithmetic that it does."""


@dataclass(frozen=True)
class Site:
    """A node to lower, with all that is known when a session is made."""

    graph: Graph
    node: Node
    weights: WeightStore
    settings: Settings

    @property
    def kind(self) -> str:
        """The `Lowered.kind` of a launch that depends on nothing but operator and attributes."""
        return repr((self.node.op, self.node.operator.since, self.node.attributes))

    @property
    def uses_bfloat16(self) -> bool:
        return self.settings.precision == "bfloat16" and integers.HAS_BFLOAT16_PRODUCTS

    def spec(self, index: int) -> Spec:
        return self.graph.spec(self.node.input(index))

    def weight(self, index: int) -> Weight | None:
        """The input, if it is a constant."""
        return self.graph.constants.get(self.node.input(index))

    def may_overwrite(self, index: int) -> bool:
        """Whether the launch may write into this input's view, and give that view as its output."""
        return index in self.node.attributes.get(OVERWRITE, ())

    def packed(self, weight: Weight, name: Hashable, pack: Callable[[Array], Form]) -> Form:
        """A form of a product's float32 weights, made once for the session."""
        return self.weights.form(weight, name, lambda w: pack(self.flushed(w)))

    def flushed(self, weights: Array) -> Array:
        """A product's float32 weights, without subnormal ones unless `strict_math` is set."""
        return weights if self.settings.strict_math else without_subnormals(weights)

    def code_type(self, index: int) -> DType:
        """The type of an input that must be int8 or uint8."""
        if (dtype := self.spec(index).dtype) is None or dtype not in BYTE_TYPES:
            raise Refusal("its codes are not known to be int8 or uint8")
        return dtype

    def inputs(self, *indices: int) -> list[str]:
        return [self.node.input(index) for index in indices]

    def require(self, condition: object, reason: str) -> None:
        if not condition:
            raise Refusal(reason)

    def require_type(self, dtype: DType, *indices: int) -> None:
        """These inputs, or else all, must be of this type or omitted."""
        for value in self.inputs(*indices) if indices else self.node.inputs:
            if value and (found := self.graph.spec(value).dtype) is None:
                raise Refusal("the type of an input is not known at load")
            if value and found != dtype:
                raise Refusal(f"an input is {found}, where the vector kernel takes {dtype}")

    def require_float32(self, *indices: int) -> None:
        self.require_type(FLOAT32, *indices)

    def constant(self, index: int, role: str) -> Weight:
        """The input, which must be a constant. `role` is a plural, such as "weights"."""
        if (weight := self.weight(index)) is None:
            raise Refusal(f"its {role} are not constant")
        return weight

    def rank(self, index: int) -> int:
        """The input's rank, which must be known."""
        if (rank := self.spec(index).rank) is None:
            raise Refusal("the rank of an input is not known at load")
        return rank


Lowering = Callable[[Site], Lowered]

_lowerings: dict[str, Lowering] = {}
# Families are searched in this order and then by name, so most models never import the others.
_COMMON_FAMILIES = "dense", "movement", "pointwise", "statistics", "spatial"


def lowering(*ops: str) -> Callable[[Lowering], Lowering]:
    """Register a lowering for operators named as `Node.op` is: "Conv", or "flowrt.Linear".

    It raises `Refusal` to leave a node to NumPy, and must do so before it packs any weight.
    """

    def declare(function: Lowering) -> Lowering:
        for op in ops:
            if _lowerings.setdefault(op, function) is not function:
                raise ValueError(f"{op} already has a lowering")
        return function

    return declare


def lower(site: Site) -> Lowered:
    node = site.node
    site.require(not node.subgraphs, "Python runs its subgraphs")
    site.require(not node.operator.custom, "it is a custom operator")
    # Reading a shape takes no kernel, and looking for one would import every family.
    if node.operator.kind == "shape" or (found := find_lowering(node.op)) is None:
        raise Refusal(f"{node.operator.name} has no vector kernel")
    return found(site)


def find_lowering(op: str) -> Lowering | None:
    with import_lock:  # Another thread may have imported only half of the family.
        for family in _families():
            if op in _lowerings:
                break
            import_whole(family)
        return _lowerings.get(op)


@cache
def _families() -> list[str]:
    found = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return [f"{__package__}.{name}" for name in dict.fromkeys([*_COMMON_FAMILIES, *found])]

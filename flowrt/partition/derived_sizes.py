"""Numbers for the sizes that inference could only name, once the inputs' sizes are given.

A detector makes its anchors with a Range up to the image's width, cast to float. No polynomial
describes that length, but it is a plain number as soon as the width is one.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flowrt.device.work import ASSUMED_SIZE, with_sizes
from flowrt.graph import Graph
from flowrt.graph.infer import refine_node
from flowrt_kernels import sizes
from flowrt_kernels.sizes import Dim
from flowrt_kernels.specs import Spec


class DerivedSizes(NamedTuple):
    known: dict[str, int]
    """The given sizes, and those that follow from them."""
    guessed: dict[str, int]
    """Sizes that depend on data, as after NonZero, and those that follow from such a guess."""

    @property
    def all(self) -> dict[str, int]:
        return self.known | self.guessed


def derive_sizes(graph: Graph, given: Mapping[str, int]) -> DerivedSizes:
    """Infer the graph again, with numbers for the free sizes of its inputs."""
    found = DerivedSizes(dict(given), {})
    named = {name for node in graph for v in node.writes for name in _names(graph.spec(v))}
    if named <= given.keys():
        return found
    fixed, values = graph.copy(), dict(given)
    uncertain = {name for name in graph.inputs if not {*_names(graph.spec(name))} <= given.keys()}
    for name in graph.inputs:
        fixed.specs[name] = with_sizes(graph.spec(name), values)
    for node in fixed.ordered():
        fixed.specs.update({v: with_sizes(graph.spec(v), values) for v in node.writes})
        refine_node(fixed, node)
        follows_guess = not uncertain.isdisjoint(node.reads)
        for value in node.writes:
            before, after = graph.spec(value), fixed.spec(value)
            for dim, size in zip(before.shape or (), after.shape or (), strict=False):
                if _is_name(dim) and (name := repr(dim)) not in values:
                    values[name] = size if isinstance(size, int) else ASSUMED_SIZE
                    certain = isinstance(size, int) and not follows_guess
                    (found.known if certain else found.guessed)[name] = values[name]
            fixed.specs[value] = with_sizes(after, values)
            shape_guessed = any(name in found.guessed for name in _names(before))
            if shape_guessed or (follows_guess and after.content is not None):
                uncertain.add(value)
    return found


def _names(spec: Spec) -> Iterator[str]:
    return (symbol.text for dim in spec.shape or () for symbol in sizes.symbols(dim))


def _is_name(dim: Dim) -> bool:
    return [symbol.text for symbol in sizes.symbols(dim)] == [repr(dim)]

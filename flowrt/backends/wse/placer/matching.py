"""Makes the layouts of connected blocks agree, where the objective charges for mismatches."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from flowrt.backends.wse.placer.interface import Solution
from flowrt.backends.wse.placer.problem import Kind, Problem, X, Y
from flowrt.backends.wse.placer.shape_table import Integers

_STYLES_PER_LENGTH = 3
_SLOWDOWN = 1.15
# A block is exempt from a style that would take this many times its least area.
_EXEMPT_ABOVE = 1.3
_MOST_OPTIONS = 256
_SWEEPS = 3

Style = tuple[int, ...]


def uniform_problems(problem: Problem, cycles: float) -> Iterator[Problem]:
    """Restricted problems, in which most blocks share a style: the same leading layout tags."""
    for length in range(problem.tag_count, 0, -1)[:2]:
        margins = [_margins_by_style(kind, length, cycles * _SLOWDOWN) for kind in problem.kinds]
        savings: Counter[Style] = Counter()
        for number in problem.kind_of:
            savings.update(margins[number])
        for style, _ in savings.most_common(_STYLES_PER_LENGTH):
            kinds = tuple(
                _in_style(kind, style) if style in suitable else kind
                for kind, suitable in zip(problem.kinds, margins, strict=True)
            )
            yield dataclasses.replace(problem, kinds=kinds)


def _margins_by_style(kind: Kind, length: int, limit: float) -> dict[Style, float]:
    """For each style that a kind is not exempt from, its margin in cores to the exemption."""
    area = kind.size[:, : kind.count_within(limit)].prod(axis=0)
    margin = _EXEMPT_ABOVE * area.min() - area
    rising = np.argsort(margin, kind="stable")[np.count_nonzero(margin <= 0) :]
    styles = kind.shapes.takes[kind.shape[rising], :length].tolist()
    return dict(zip(map(tuple, styles), margin[rising].tolist(), strict=True))


def _in_style(kind: Kind, style: Style) -> Kind:
    return kind.only((kind.shapes.takes[kind.shape, : len(style)] == style).all(axis=1))


def match_layouts(problem: Problem, placement: Solution, boxes: Integers) -> Solution:
    """Reselect shapes to remove mismatches. Each stays within its box and the current cycles."""
    kinds = [problem.kind(block) for block in range(len(problem))]
    options = [_fitting_poses(kind, placement.cycles, boxes[n]) for n, kind in enumerate(kinds)]
    for _ in range(_SWEEPS):
        poses = _best_chain(problem, placement, options)
        matched = problem.evaluate(list(map(Kind.centred, kinds, poses, boxes.tolist())))
        if matched.cost >= placement.cost:
            break
        placement = matched
    return placement


def _fitting_poses(kind: Kind, limit: float, box: Integers) -> Integers:
    """The smallest pose of each layout."""
    size = kind.size[:, : kind.count_within(limit)]
    poses = np.flatnonzero((size[X] <= box[2]) & (size[Y] <= box[3]))
    poses = poses[np.argsort(size[:, poses].prod(axis=0), kind="stable")]
    layouts = np.hstack([table[kind.shape[poses]] for table in kind.shapes.tags])
    _, firsts = np.unique(layouts, axis=0, return_index=True)
    return np.asarray(poses[np.sort(firsts)[:_MOST_OPTIONS]])


def _best_chain(problem: Problem, placement: Solution, options: Sequence[Integers]) -> list[int]:
    """Viterbi's algorithm over the blocks. A wire that skips blocks has its far end fixed."""
    takes, gives = [], []
    for block, poses in enumerate(options):
        kind = problem.kind(block)
        takes.append(kind.shapes.takes[kind.shape[poses]])
        gives.append(kind.shapes.gives[kind.shape[poses]])
    # A step's rows are the options of the block before, and its columns are this block's.
    counts = [1, *map(len, options)]
    steps = [np.zeros(counts[block : block + 2]) for block in range(len(problem))]
    for source, target, _ in problem.wires:
        if target == source + 1:
            steps[target] += _mismatches(gives[source][:, None], takes[target])
            continue
        given = problem.kind(source).shapes.gives[placement.placed[source].shape]
        taken = problem.kind(target).shapes.takes[placement.placed[target].shape]
        steps[source] += _mismatches(gives[source], taken) / 2
        steps[target] += _mismatches(given, takes[target]) / 2

    total, previous = np.zeros(1), []
    for step in steps:
        paths = total[:, None] + step
        total = paths.min(axis=0)
        previous.append(paths.argmin(axis=0))
    choice, chosen = total.argmin(), []
    for poses, before in zip(options[::-1], previous[::-1], strict=True):
        chosen.append(int(poses[choice]))
        choice = before[choice]
    return chosen[::-1]


def _mismatches(gives: Integers, takes: Integers) -> Integers:
    shared = min(gives.shape[-1], takes.shape[-1])
    return np.asarray((gives[..., :shared] != takes[..., :shared]).sum(axis=-1))

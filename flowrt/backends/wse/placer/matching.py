"""Makes the layouts of connected blocks agree, where the objective charges for mismatches."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from flowrt.backends.wse.placer.catalogue import Integers
from flowrt.backends.wse.placer.problem import Solution
from flowrt.backends.wse.placer.task import Kind, Task, X, Y

_STYLES_PER_LENGTH = 3
_SLOWDOWN = 1.15
# A block is excused from a style that would take this many times its least area.
_EXCUSED_ABOVE = 1.3
_MOST_OPTIONS = 256
_SWEEPS = 3

Style = tuple[int, ...]


def uniform_tasks(task: Task, cycles: float) -> Iterator[Task]:
    """Narrower tasks, in each of which blocks keep to a style: the same leading layout tags."""
    for length in range(task.tag_count, 0, -1)[:2]:
        margins = [_margins_by_style(kind, length, cycles * _SLOWDOWN) for kind in task.kinds]
        savings: Counter[Style] = Counter()
        for number in task.kind_of:
            savings.update(margins[number])
        for style, _ in savings.most_common(_STYLES_PER_LENGTH):
            kinds = tuple(
                _in_style(kind, style) if style in suitable else kind
                for kind, suitable in zip(task.kinds, margins, strict=True)
            )
            yield dataclasses.replace(task, kinds=kinds)


def _margins_by_style(kind: Kind, length: int, limit: float) -> dict[Style, float]:
    """For each style that suits a kind, how many cores it stays below being excused."""
    area = kind.size[:, : kind.count_within(limit)].prod(axis=0)
    margin = _EXCUSED_ABOVE * area.min() - area
    rising = np.argsort(margin, kind="stable")[np.count_nonzero(margin <= 0) :]
    styles = kind.catalogue.takes[kind.shape[rising], :length].tolist()
    return dict(zip(map(tuple, styles), margin[rising].tolist(), strict=True))


def _in_style(kind: Kind, style: Style) -> Kind:
    return kind.only((kind.catalogue.takes[kind.shape, : len(style)] == style).all(axis=1))


def match_layouts(task: Task, placement: Solution, boxes: Integers) -> Solution:
    """Choose shapes anew, no slower and each within its box: an x, y, width and height."""
    options = [
        _fitting_poses(task.kind(block), placement.cycles, box) for block, box in enumerate(boxes)
    ]
    for _ in range(_SWEEPS):
        choices = enumerate(zip(_best_chain(task, placement, options), boxes.tolist(), strict=True))
        matched = task.appraise(
            [task.kind(block).spot_within(*choice) for block, choice in choices]
        )
        if matched.cost >= placement.cost:
            break
        placement = matched
    return placement


def _fitting_poses(kind: Kind, limit: float, box: Integers) -> Integers:
    """The smallest pose of each layout."""
    size = kind.size[:, : kind.count_within(limit)]
    poses = np.flatnonzero((size[X] <= box[2]) & (size[Y] <= box[3]))
    poses = poses[np.argsort(size[:, poses].prod(axis=0), kind="stable")]
    layouts = np.hstack([table[kind.shape[poses]] for table in kind.catalogue.tags])
    _, firsts = np.unique(layouts, axis=0, return_index=True)
    return np.asarray(poses[np.sort(firsts)[:_MOST_OPTIONS]])


def _best_chain(task: Task, placement: Solution, options: Sequence[Integers]) -> list[int]:
    """Viterbi's algorithm along the order of blocks. Longer wires see their far end as fixed."""
    takes, gives = [], []
    for block, poses in enumerate(options):
        kind = task.kind(block)
        takes.append(kind.catalogue.takes[kind.shape[poses]])
        gives.append(kind.catalogue.gives[kind.shape[poses]])
    # A step's rows are the options of the block before, and its columns are this block's.
    counts = [1, *map(len, options)]
    steps = [np.zeros(counts[block : block + 2]) for block in range(len(task))]
    for source, target, _ in task.wires:
        if target == source + 1:
            steps[target] += _mismatches(gives[source][:, None], takes[target])
            continue
        given = task.kind(source).catalogue.gives[placement.spots[source].shape]
        taken = task.kind(target).catalogue.takes[placement.spots[target].shape]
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

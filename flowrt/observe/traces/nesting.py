"""The steps of subgraphs, which run inside the step of their If, Loop or Scan."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from flowrt.schedule.timeline import StepEvent


def own_times(steps: Sequence[StepEvent]) -> list[int]:
    """Each step's nanoseconds, less those of the steps inside it."""
    inside: Counter[str] = Counter()
    for step in steps:
        if step.parent:
            inside[step.parent] += step.end_ns - step.start_ns
    return [max(0, s.end_ns - s.start_ns - inside.get(s.node.name, 0)) for s in steps]


def depths(steps: Sequence[StepEvent]) -> list[int]:
    parents = {step.node.name: step.parent for step in steps if step.parent}

    def depth(parent: str) -> int:
        return 1 + depth(parents.get(parent, "")) if parent else 0

    return [depth(step.parent) for step in steps]


def end_to_end(steps: Sequence[StepEvent]) -> list[StepEvent]:
    """The same steps, moved so that none overlaps its sibling.

    A loop's calls of a node are one event, which starts with the first and so covers the next
    node's. These are put one after another, from the start of their parent.
    """
    if all(step.calls == 1 for step in steps):
        return list(steps)
    children = defaultdict(list)
    for place, step in enumerate(steps):
        children[step.parent].append(place)
    moved = list(steps)

    def arrange(parent: StepEvent, must_move: bool) -> None:
        places, start = children.get(parent.node.name, []), parent.start_ns
        must_move = must_move or any(steps[place].calls > 1 for place in places)
        for place in places:
            if must_move:
                end = start + steps[place].end_ns - steps[place].start_ns
                moved[place], start = steps[place]._replace(start_ns=start, end_ns=end), end
            arrange(moved[place], must_move)

    for place in children[""]:
        arrange(steps[place], False)
    return moved

"""Find the stretches of a sequence in which one pattern repeats."""

from collections.abc import Iterator, Sequence

_LONGEST_PERIOD = 128
_FEWEST_TIMES = 3


def stretches(items: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Cover the items with (start, period, times). Where nothing repeats, times is 1."""
    start = 0
    while start < len(items):
        period, times = _longest_at(items, start)
        yield start, period, times
        start += period * times


def _longest_at(items: Sequence[int], start: int) -> tuple[int, int]:
    best, first = (1, 1), items[start]
    longest = min(_LONGEST_PERIOD, (len(items) - start) // _FEWEST_TIMES)
    for period in range(1, longest + 1):
        if items[start + period] != first or items[start + 2 * period] != first:
            continue
        if best[1] > 1 and period % best[0] == 0 and 2 * period <= best[0] * best[1]:
            continue  # a multiple of the best period covers no more
        end = start + period
        while end < len(items) and items[end] == items[end - period]:
            end += 1
        times = (end - start) // period
        if times >= _FEWEST_TIMES and period * times > best[0] * best[1]:
            best = (period, times)
    return best

"""A tape that copies a launch which it has seen before, as each layer of a model repeats the last.

Copying is quicker than launching, which a run with new shapes has to wait for.
"""

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass

from flowrt_kernels.dtypes import Array
from flowrt_kernels.simd.runtime.recording import ARENA, CALL_WORDS, address_of_data
from flowrt_kernels.simd.runtime.tape import ABSOLUTE, Tape
from flowrt_kernels.simd.runtime.view import Buffer, View


@dataclass(slots=True)
class _Launch:
    """Where one launch lies on the tape, and what it was given."""

    words: range
    calls: range
    links: range
    given: list[Buffer]
    held: Sequence[Array]
    result: View


class RepeatingTape(Tape):
    def __init__(self, planned: Container[Hashable] = ()) -> None:
        super().__init__(planned)
        self._seen: dict[Hashable, _Launch] = {}

    def launch(
        self,
        launcher: Callable[..., View],
        views: Sequence[View | None],
        kind: Hashable,
        held: Sequence[Array] = (),
    ) -> View:
        """`launcher(self, *views)`.

        Launchers of one `kind` must record the same for views of the same shapes and strides,
        apart from the addresses of the constants that they have `held`.
        """
        given = [view.buffer for view in views if view]
        layouts = [view and view.layout for view in views]
        key = kind, *layouts, *map(given.index, given)
        if (earlier := self._seen.get(key)) is not None:
            return self._copy(earlier, given, held)
        before = self._lengths()
        result = launcher(self, *views)
        words, calls, links = map(range, before, self._lengths())
        self._seen[key] = _Launch(words, calls, links, given, held, result)
        return result

    def _lengths(self) -> tuple[int, int, int]:
        return len(self._words), len(self._works), len(self._links)

    def _copy(self, launch: _Launch, given: list[Buffer], held: Sequence[Array]) -> View:
        words, shift = self._words, len(self._words) - launch.words.start
        words += words[launch.words.start : launch.words.stop]
        buffers = dict(zip(launch.given, given, strict=True))
        links = iter(self._links[launch.links.start : launch.links.stop])
        link = next(links, None)
        for number in launch.calls:
            # In step with the calls, since a buffer lives from the first that uses it to the last.
            while link is not None and link[2] == number:
                position, old, _ = link
                if old is self._records:
                    words[position + shift] += 8 * shift
                if old not in buffers:
                    buffers[old] = self._counterpart(old, launch.held, held)
                self._link(position + shift, buffers[old])
                link = next(links, None)
            kernel, record, jobs, rounds, _ = self._calls[
                number * CALL_WORDS : (number + 1) * CALL_WORDS
            ]
            problem = self._problems.get(number, "")
            self._append_call(kernel, record + shift, jobs, rounds, self._works[number], problem)
        view = launch.result
        buffer = buffers.get(view.buffer) or self._counterpart(view.buffer, launch.held, held)
        if view.buffer.replaces is not None and view.buffer not in launch.given:
            buffer.replaces = buffers[view.buffer.replaces]
        return View(buffer, view.offset, view.shape, view.strides, view.dtype)

    def _counterpart(self, old: Buffer, was_held: Sequence[Array], held: Sequence[Array]) -> Buffer:
        if old.base == ARENA and old is not self._scratch and old is not self._records:
            return Buffer(old.size, ARENA)
        for earlier, array in zip(was_held, held, strict=True):
            if old.array is earlier:
                self._constants.append(array)
                return Buffer(old.size, ABSOLUTE, address_of_data(array), array)
        return old

"""Builds the model's C function: its statements, the steps that it calls, and its workspace."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from flowrt.cgen.elements import element
from flowrt.cgen.names import comment
from flowrt.cgen.step import Step, linear
from flowrt.cgen.tensor import Buffer, Shape, Tensor
from flowrt.cgen.text import indented
from flowrt_kernels.dtypes import DType
from flowrt_kernels.simd.runtime import memory


class Statement(NamedTuple):
    text: str
    """With `@` for the address of each tensor."""
    tensors: Sequence[Tensor]


class Pool(NamedTuple):
    """The workspace has an array for each C type, to obey C's strict aliasing rule."""

    storage: str
    name: str
    size: int
    nbytes: int


class CFunction:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.buffers: list[Buffer] = []
        """In order of first use."""
        self._statements: list[Statement] = []
        self._functions: dict[str, str] = {}
        self._named: Counter[str] = Counter()
        self._stem, self._heading = "copy", ""
        self._depth = 0

    def begin(self, stem: str, heading: str) -> None:
        """Name the steps that follow. The heading is a C comment before the first of them."""
        self._stem, self._heading = stem, heading

    def empty(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> Tensor:
        buffer = Buffer(dtype, math.prod(shape), created_at=len(self._statements))
        return Tensor.over(buffer, shape, order)

    def call(
        self, step: Step, template: str, *, failure: str = "", stem: str = "", **context: object
    ) -> None:
        """Equal steps share a function. With a `failure`, a step returns false to end the run."""
        definition, arguments = step.write(template, **context)
        definition = f"static {'bool' if failure else 'void'} @{definition}"
        if definition not in self._functions:
            stem = stem or self._stem
            self._named[stem] += 1
            self._functions[definition] = f"{stem}_{self._named[stem]}"
        call = f"{self._functions[definition]}({', '.join('@' * len(arguments))})"
        status = f"{self.prefix.upper()}_STATUS_{failure}"
        self.add(f"if (!{call}) return {status};" if failure else f"{call};", *arguments)

    def add(self, text: str, *tensors: Tensor) -> None:
        if self._heading:
            self._statements.append(Statement(f"/* {comment(self._heading)} */", ()))
            self._heading = ""
        for buffer in (tensor.buffer for tensor in tensors):
            buffer.last_use = len(self._statements)
            if buffer.first_use < 0:
                buffer.first_use = buffer.last_use
                self.buffers.append(buffer)
        self._statements.append(Statement(text, tensors))

    @contextmanager
    def branch(self, condition: Tensor, when: bool = True) -> Iterator[None]:
        self.add(f"if ({'' if when else '!'}*(@)) {{", condition)
        yield
        self.add("}")

    @contextmanager
    def loop(self, limit: int | Tensor | None, running: Tensor | None = None) -> Iterator[str]:
        """Repeat the statements inside. Gives the name of the counter."""
        counter, start = f"t{self._depth}", len(self._statements)
        tests = [] if running is None else ["*(@)"]
        if limit is not None:
            tests.append(f"{counter} < {limit if isinstance(limit, int) else '*(@)'}")
        read = [value for value in (running, limit) if isinstance(value, Tensor)]
        self.add(f"for (int64_t {counter} = 0; {' && '.join(tests)}; ++{counter}) {{", *read)
        self._depth += 1
        yield counter
        self._depth -= 1
        # A buffer created before the loop must stay live through every iteration.
        for buffer in self.buffers:
            if buffer.created_at <= start <= buffer.last_use:
                buffer.first_use = min(buffer.first_use, start)
                buffer.last_use = len(self._statements)
        self.add("}")

    def place_temporaries(self) -> list[Pool]:
        """Give an address to every buffer that still lacks one. The widest types come first."""
        by_type: dict[tuple[int, str], list[Buffer]] = {}
        for buffer in sorted(self.buffers, key=lambda buffer: buffer.first_use):
            if not buffer.address:
                kind = -buffer.dtype.itemsize, element(buffer.dtype).storage
                by_type.setdefault(kind, []).append(buffer)
        return [_pool(storage, buffers) for (_, storage), buffers in sorted(by_type.items())]

    def functions(self) -> list[str]:
        return [text.replace("@", name, 1) for text, name in self._functions.items()]

    def body(self) -> str:
        return indented(map(_with_addresses, self._statements))


def _pool(storage: str, buffers: Sequence[Buffer]) -> Pool:
    name, itemsize = f"{storage.removesuffix('_t')}s", buffers[0].dtype.itemsize
    lifetimes = [(b.first_use, b.last_use, max(b.size, 1) * itemsize) for b in buffers]
    offsets, nbytes = memory.place(lifetimes)
    for buffer, offset in zip(buffers, offsets, strict=True):
        buffer.address = f"work->{name} + {offset // itemsize}" if offset else f"work->{name}"
    return Pool(storage, name, nbytes // itemsize, nbytes)


def _with_addresses(statement: Statement) -> str:
    first, *rest = statement.text.split("@")
    tensors = statement.tensors
    addresses = (linear([(t.buffer.address, 1), *t.loop_offsets], t.offset) for t in tensors)
    return first + "".join(a + text for a, text in zip(addresses, rest, strict=True))

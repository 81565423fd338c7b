"""A step is one generated C function: a loop nest, its operands and their index expressions."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from flowrt.cgen.elements import FLOAT64, element, literal
from flowrt.cgen.tensor import Gathered, Shape, Tensor, constant
from flowrt.cgen.text import in_precision, indented, render
from flowrt_kernels.dtypes import FLOAT32, INT64, DType

Operand: TypeAlias = Tensor | Gathered | np.generic | float

RESULT = "result"
"""The name of the operand that a step writes."""


class Loop(NamedTuple):
    counter: str
    size: int
    strides: Mapping[str, int]
    """Keyed by the operand's name."""


def tensors_of(operands: Iterable[Operand]) -> list[Tensor]:
    found = []
    for operand in operands:
        if isinstance(operand, Gathered):
            found += [operand.base, *(index for index, _ in operand.indices)]
        elif isinstance(operand, Tensor):
            found.append(operand)
    return found


def common_shape(operands: Iterable[Operand]) -> Shape:
    return np.broadcast_shapes(*(tensor.shape for tensor in tensors_of(operands)))


def linear(terms: Iterable[tuple[str, int]], offset: int = 0) -> str:
    """The C for an affine index, such as `i * 8 + j + 3`."""
    parts = [name if factor == 1 else f"{name} * {factor}" for name, factor in terms if factor]
    return " + ".join(parts + [str(offset)] * bool(offset)) or "0"


class Step:
    """Operands broadcast to `shape`. Only those that the code reads become parameters."""

    def __init__(self, shape: Shape, operands: Mapping[str, Operand], *working: DType) -> None:
        dtypes = [*working, *(tensor.dtype for tensor in tensors_of(operands.values()))]
        self.real = FLOAT64 if FLOAT64 in dtypes else FLOAT32
        self.shape = shape
        self.tensors: dict[str, Tensor] = {}
        self._names = [name for name in operands if name != RESULT]
        self._gathers: dict[str, list[tuple[str, int]]] = {}
        self._used: set[str] = set()
        for name, operand in operands.items():
            self._add(name, operand)

    def loops(self, axes: Iterable[int], letter: str) -> list[Loop]:
        """Loops over these axes, in this order. Axes that are contiguous share one loop."""
        loops: list[Loop] = []
        for axis in axes:
            size = self.shape[axis]
            if size == 1:
                continue
            strides = self.strides(axis)
            if loops and all(loops[-1].strides[name] == size * strides[name] for name in strides):
                size *= loops.pop().size
            loops.append(Loop(f"{letter}{len(loops)}", size, strides))
        return loops

    def strides(self, axis: int) -> dict[str, int]:
        return {name: tensor.strides[axis] for name, tensor in self.tensors.items()}

    def formula(self, text: str) -> str:
        return in_precision(text, element(self.real).working)

    def named_in(self, formula: str) -> list[str]:
        words = set(re.findall(r"\w+", formula))
        return [name for name in self._names if name in words]

    def declare(self, names: Iterable[str], loops: Sequence[Loop]) -> list[str]:
        """A local variable for the current element of each of these operands."""
        return [f"const {self.type_of(n)} {n} = {self.load(n, loops)};" for n in names]

    def type_of(self, name: str) -> str:
        return element(self.tensors[name].dtype).working

    def copies(self, name: str) -> bool:
        """Whether the operand's stored elements can go into the result as they are."""
        tensor = self.tensors[name]
        stored = not (tensor.buffer.is_iota or _is_literal(tensor))
        return stored and tensor.dtype == self.tensors[RESULT].dtype

    def load(self, name: str, loops: Sequence[Loop]) -> str:
        tensor = self.tensors[name]
        if tensor.buffer.is_iota:
            return linear(self._terms(name, loops), tensor.offset)
        if tensor.buffer.values is not None and _is_literal(tensor):
            return literal(tensor.buffer.values[0])
        return element(tensor.dtype).load.format(self.lvalue(name, loops))

    def store(self, formula: str, loops: Sequence[Loop]) -> str:
        dtype, value = self.tensors[RESULT].dtype, self.formula(formula)
        stored = value if dtype == self.real else element(dtype).store.format(value)
        return f"{self.lvalue(RESULT, loops)} = {stored};"

    def lvalue(self, name: str, loops: Sequence[Loop]) -> str:
        """The C lvalue of the operand's current element, in its storage type."""
        self._used.add(name)
        return f"{_pointer(name)}[{linear(self._terms(name, loops))}]"

    def write(self, template: str, /, **context: object) -> tuple[str, list[Tensor]]:
        """The function from its parameter list on, and the arguments to call it with."""
        body = indented("".join(render(template, step=self, **context)).splitlines())
        names = [name for name in self.tensors if name in self._used]
        buffers = [self.tensors[name].buffer for name in names]
        written = [self.tensors[name].buffer for name in names if name == RESULT]
        restrict = "" if any(buffers.count(buffer) > 1 for buffer in written) else "restrict "
        parameters = ",\n".join(
            f"    {'const ' * (name != RESULT)}{element(buffer.dtype).storage} "
            f"*{restrict}{_pointer(name)}"
            for name, buffer in zip(names, buffers, strict=True)
        )
        signature = f"(\n{parameters})" if names else "(void)"
        return f"{signature}\n{{\n{body}\n}}", [self.tensors[name] for name in names]

    def _terms(self, name: str, loops: Sequence[Loop]) -> list[tuple[str, int]]:
        moves = self._gathers.get(name, ())
        chosen = [(f"(ptrdiff_t)({self.load(index, loops)})", by) for index, by in moves if by]
        return chosen + [(loop.counter, loop.strides[name]) for loop in loops]

    def _add(self, name: str, operand: Operand) -> None:
        if isinstance(operand, Gathered):
            for number, (index, stride) in enumerate(operand.indices):
                self._add(f"{name}_index{number}", index)
                self._gathers.setdefault(name, []).append((f"{name}_index{number}", stride))
            operand = operand.base
        elif isinstance(operand, np.generic):
            operand = constant(operand)
        elif not isinstance(operand, Tensor):
            with np.errstate(over="ignore"):
                operand = constant(operand, INT64 if isinstance(operand, int) else self.real)
        self.tensors[name] = operand.broadcast_to(self.shape)


def _is_literal(tensor: Tensor) -> bool:
    return tensor.buffer.values is not None and tensor.buffer.size == 1


def _pointer(name: str) -> str:
    return name if name == RESULT else f"{name}_data"

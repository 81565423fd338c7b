"""Give a graph's outputs the strides and the shared memory that they have in eager PyTorch.

flowrt returns separate arrays in C order. The code after a graph may call `view` on an output, or
change one in place and expect a view of it to change too.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from flowrt import errors

Symbols = Mapping[Any, int]
"""The value of each of dynamo's SymPy symbols."""


def formula(size: Any) -> Any:
    """A SymInt as a SymPy expression, which outlives dynamo's tracing. A number stays."""
    return size.node.expr if isinstance(size, torch.SymInt) else size


def _evaluate(size: Any, symbols: Symbols) -> int:
    return size if isinstance(size, int) else int(size.xreplace(symbols))


@dataclass(frozen=True)
class _View:
    memory: int
    """The index of the argument whose memory it lies in. A negative number is new memory."""
    strides: Sequence[Any]
    offset: Any
    """From the start of that argument or memory."""


class Outputs:
    def __init__(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Both are dynamo's examples: fake tensors and symbolic integers."""
        tensors = [value for value in outputs if isinstance(value, Tensor)]
        self.types = [tensor.dtype for tensor in tensors]
        self._sizes = {i: formula(v) for i, v in enumerate(outputs) if not isinstance(v, Tensor)}
        self._views: dict[int, _View] = {}
        owners = {_memory(v): index for index, v in enumerate(inputs) if isinstance(v, Tensor)}
        sharers = Counter(map(_memory, tensors))
        for index, tensor in enumerate(tensors):
            owner = owners.setdefault(_memory(tensor), -1 - index)
            if owner >= 0 or sharers[_memory(tensor)] > 1 or not _in_c_order(tensor):
                start = inputs[owner].storage_offset() if owner >= 0 else 0
                offset = formula(tensor.storage_offset() - start)
                self._views[index] = _View(owner, [*map(formula, tensor.stride())], offset)
        self._check(inputs, tensors)

    def _check(self, inputs: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        given = {formula(value) for value in inputs if isinstance(value, torch.SymInt)}
        needed = [size for view in self._views.values() for size in (*view.strides, view.offset)]
        for size in (*needed, *self._sizes.values()):
            if type(size) is not int and not getattr(size, "free_symbols", {None}) <= given:
                raise errors.NotImplemented("it returns a number or a layout that depends on data")
        for index, view in self._views.items():
            base = inputs[view.memory] if view.memory >= 0 else tensors[-1 - view.memory]
            if base.dtype != tensors[index].dtype:
                raise errors.NotImplemented("it returns a view of a tensor as another type")

    def restore(
        self, results: Sequence[Tensor], args: Sequence[Any], symbols: Symbols
    ) -> list[Any]:
        outputs: list[Any] = list(results)
        layouts = {
            index: (
                results[index].shape,
                [_evaluate(stride, symbols) for stride in view.strides],
                _evaluate(view.offset, symbols),
            )
            for index, view in self._views.items()
        }
        memory: dict[int, Tensor] = {}
        for index, view in self._views.items():
            shape, strides, offset = layouts[index]
            if view.memory >= 0:
                base = args[view.memory]
                outputs[index] = base.as_strided(shape, strides, base.storage_offset() + offset)
                continue
            if view.memory not in memory:
                sharing = (layouts[i] for i, v in self._views.items() if v.memory == view.memory)
                memory[view.memory] = results[index].new_empty(_extent(sharing))
            outputs[index] = memory[view.memory].as_strided(shape, strides, offset)
            once = tuple(slice(None) if stride else slice(1) for stride in strides)
            outputs[index][once].copy_(results[index][once])
        for index, size in self._sizes.items():
            outputs.insert(index, _evaluate(size, symbols))
        return outputs


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _in_c_order(tensor: Tensor) -> bool:
    """`is_contiguous` could add a guard to dynamo's graph."""
    step = 1
    for size, stride in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        if not statically_known_true(size == 1) and not statically_known_true(stride == step):
            return False
        step = step * size
    return True


def _extent(layouts: Iterable[tuple[Sequence[int], Sequence[int], int]]) -> int:
    """How many elements hold all these views."""
    return max(
        offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        for shape, strides, offset in layouts
    )

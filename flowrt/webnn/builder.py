"""`MLGraphBuilder`: a method for each declared operation."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from flowrt.formats.assembly import Term
from flowrt.formats.webnn.arguments import checked_shape, converted, converter
from flowrt.formats.webnn.datatypes import dtype_named
from flowrt.formats.webnn.network import Network, Recording
from flowrt.formats.webnn.operation import OPERATIONS, Operation
from flowrt.formats.webnn.write import save_webnn, webnn_text
from flowrt.graph import Weight
from flowrt.webnn.errors import BadState, during
from flowrt.webnn.graph import FilePath, MLGraph
from flowrt.webnn.tensor import copied_as, tensor_shape

if TYPE_CHECKING:
    from flowrt.webnn.context import MLContext


class MLOperand:
    """A value in a graph that is being built."""

    __slots__ = ("_recording", "_term")

    def __init__(self, recording: Recording, term: Term) -> None:
        self._recording = recording
        self._term = term

    @property
    def shape(self) -> list[int]:
        """A dynamic size is given at its maximum."""
        with during("shape"):
            return self._recording.largest_shape(self._term)

    @property
    def data_type(self) -> str:
        return self._term.dtype.name

    @property
    def name(self) -> str | None:
        """An input's name."""
        return self._recording.names.get(self._term)

    def __repr__(self) -> str:
        return f"MLOperand({self._term})"


class MLGraphBuilder:
    """Each operation checks its arguments and knows its result's shape when it is called."""

    _context: MLContext | None
    _recording: Recording
    _built: bool

    def __init__(self) -> None:
        raise BadState(
            "an MLGraphBuilder must be created by MLContext.create_graph_builder() "
            "or MLGraphBuilder.new_uncompiled()"
        )

    @classmethod
    def new_uncompiled(cls) -> MLGraphBuilder:
        """A builder without a context. Its graph is compiled when it is first dispatched."""
        builder = cls.__new__(cls)
        builder._context, builder._recording, builder._built = None, Recording(), False
        return builder

    def input(
        self, name: str, shape: Sequence[int | Mapping[str, Any]], data_type: str = "float32"
    ) -> MLOperand:
        """A size may be dynamic: ``{"name": "batch", "maxSize": 8}``."""
        recording = self._open()
        with during(f"input {name!r}"):
            term = recording.input(_name(name), dtype_named(data_type), checked_shape(shape))
        return MLOperand(recording, term)

    def constant(
        self, value: Any, shape: Sequence[int] | None = None, data_type: str | None = None
    ) -> MLOperand:
        """The value is copied. Python floats are float32, unless `data_type` says otherwise."""
        recording = self._open()
        with during("constant"):
            array = copied_as(value, dtype_named(data_type or _natural_type(value)))
            if shape is not None:
                array = array.reshape(tensor_shape(shape))
            return MLOperand(recording, recording.constant(Weight.of(array)))

    def operand_shape(self, operand: MLOperand) -> list[int]:
        with during("operand_shape"):
            self._term("operand", operand)
        return operand.shape

    def operand_data_type(self, operand: MLOperand) -> str:
        with during("operand_data_type"):
            return self._term("operand", operand).dtype.name

    def build(self, outputs: Mapping[str, MLOperand]) -> MLGraph:
        """Finish the graph. The builder cannot be used afterwards."""
        with during("build"):
            graph = MLGraph(self._network(outputs))
        if self._context is not None:
            graph._session_in(self._context)
        self._built = True
        return graph

    def save(self, outputs: Mapping[str, MLOperand], path: FilePath) -> None:
        """Write `.webnn` text, and the constants to a `.safetensors` file of the same stem."""
        with during("save"):
            save_webnn(self._network(outputs), Path(path))

    rustnn_save_webnn = save

    def rustnn_webnn_text_for_outputs(self, outputs: Mapping[str, MLOperand]) -> str:
        """The text that `save` would write."""
        with during("save"):
            return webnn_text(self._network(outputs))

    def _open(self) -> Recording:
        if self._built:
            raise BadState("build() was already called on this builder; create another")
        return self._recording

    def _network(self, outputs: Mapping[str, MLOperand]) -> Network:
        recording = self._open()
        if not isinstance(outputs, Mapping) or not outputs:
            raise ValueError("outputs must map at least one name to an operand")
        terms = {_name(k): self._term(f"output {k!r}", operand) for k, operand in outputs.items()}
        return Network(recording, terms)

    def _term(self, role: str, operand: Any) -> Term:
        if not isinstance(operand, MLOperand):
            raise TypeError(f"{role} must be an MLOperand, got {type(operand).__name__}")
        if operand._recording is not self._recording:
            raise ValueError(f"{role} belongs to a different MLGraphBuilder")
        return operand._term

    def _call(self, operation: Operation, arguments: dict[str, Any], label: str | None) -> Any:
        recording = self._open()
        with during(f"{operation.name} {label!r}" if label else operation.name):
            for name, value in arguments.items():
                if operation.parameters[name].holds_operands and value is not None:
                    several = isinstance(value, list | tuple)
                    terms = [self._term(name, item) for item in (value if several else [value])]
                    arguments[name] = terms if several else terms[0]
            label = converted("label", converter(str), label or "")
            made = recording.call(operation, arguments, label)
        if isinstance(made, Term):
            return MLOperand(recording, made)
        return [MLOperand(recording, term) for term in made]

    if TYPE_CHECKING:

        def __getattr__(self, operation: str) -> Callable[..., Any]: ...


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ValueError(f"a name must be a string that is not empty, got {name!r}")
    return name


def _natural_type(value: Any) -> str:
    name = np.asarray(value).dtype.name
    return "float32" if name == "float64" and not isinstance(value, np.ndarray) else name


def _method(operation: Operation) -> Callable[..., Any]:
    def method(self: MLGraphBuilder, *args: Any, label: str | None = None, **kwargs: Any) -> Any:
        try:
            bound = operation.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{operation.name}(): {error}") from None
        return self._call(operation, bound.arguments, label)

    parameter = inspect.Parameter
    shown = [p.replace(annotation=p.empty) for p in operation.signature.parameters.values()]
    first = parameter("self", parameter.POSITIONAL_OR_KEYWORD)
    last = parameter("label", parameter.KEYWORD_ONLY, default=None)
    method.__signature__ = inspect.Signature([first, *shown, last])  # type: ignore[attr-defined]
    method.__name__, method.__qualname__ = operation.name, f"MLGraphBuilder.{operation.name}"
    method.__doc__ = f"WebNN's `{operation.file_name}`."
    return method


for _operation in OPERATIONS.values():
    setattr(MLGraphBuilder, _operation.name, _method(_operation))

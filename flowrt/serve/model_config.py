"""The parts of Triton's config.pbtxt that flowrt follows. The model itself states its tensors.

protobuf's own parser needs the message's whole schema, which only Triton's packages hold.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from google.protobuf.text_encoding import CUnescape
from lark import Lark, Token, Tree, UnexpectedInput
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from flowrt.errors import InvalidArgument
from flowrt.serve.bodies import first_fault

_MOST_BYTES = 2**20
_MOST_DEPTH = 32
_GRAMMAR = r"""
    message: (field ("," | ";")?)*
    field: WORD ":"? (_value | "[" (_value ("," _value)* ","?)? "]")
    _value: WORD | text | "{" message "}" | "<" message ">"
    text: STRING+
    WORD: /[-+.\w]+/
    STRING: /"([^"\\\n]|\\.)*"/ | /'([^'\\\n]|\\.)*'/
    %ignore /\s+|#[^\n]*/
"""
# What the model file says too.
_RESTATED = ("name", "input", "output")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


class _Latest(BaseModel):
    num_versions: int = Field(default=1, ge=1)


class _Specific(BaseModel):
    versions: Annotated[list[int], BeforeValidator(_as_list), Field(min_length=1)]


class VersionPolicy(BaseModel):
    model_config = ConfigDict(extra="forbid")

    latest: _Latest = _Latest()
    all: dict[str, Any] | None = None
    specific: _Specific | None = None

    def choose(self, ascending: Sequence[int]) -> Sequence[int]:
        if self.specific is not None:
            return sorted(set(self.specific.versions))
        return ascending if self.all is not None else ascending[-self.latest.num_versions :]


class _QueuePolicy(BaseModel):
    model_config = ConfigDict(extra="allow")

    max_queue_size: int = Field(default=0, ge=0)


class _DynamicBatching(BaseModel):
    model_config = ConfigDict(extra="allow")

    default_queue_policy: _QueuePolicy = _QueuePolicy()


class ModelConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    platform: str = ""
    backend: str = ""
    default_model_filename: str = ""
    max_batch_size: int = Field(default=0, ge=0)
    version_policy: VersionPolicy = VersionPolicy()
    dynamic_batching: _DynamicBatching = _DynamicBatching()
    sequence_batching: dict[str, Any] | None = None

    @property
    def runtime(self) -> str:
        return self.platform or self.backend

    @property
    def is_onnx(self) -> bool:
        return self.runtime in ("", "flowrt") or "onnx" in self.runtime

    @property
    def queue(self) -> int | None:
        return self.dynamic_batching.default_queue_policy.max_queue_size or None

    def ignored(self) -> list[str]:
        parts = self, self.dynamic_batching, self.dynamic_batching.default_queue_policy
        names = [name for part in parts for name in part.model_extra or () if name not in _RESTATED]
        tensors = [t for name in _RESTATED for t in _as_list((self.model_extra or {}).get(name))]
        reshapes = any(isinstance(tensor, dict) and "reshape" in tensor for tensor in tensors)
        return [*names, "reshape"] if reshapes else names


def read_config(path: Path) -> ModelConfig:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES:,} bytes")
        tree = _parser().parse(path.read_text(encoding="utf-8-sig"))
        return ModelConfig.model_validate(_fields(tree, _MOST_DEPTH))
    except UnexpectedInput as error:
        cause = f"it is not protobuf text at line {error.line}, column {error.column}"
    except ValidationError as error:
        cause = first_fault(error)
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except ValueError as error:
        cause = str(error)
    raise InvalidArgument(f"cannot read {str(path)!r}: {cause}")


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="message", parser="lalr")


def _fields(message: Any, depth: int) -> dict[str, Any]:
    """A field with one value has that value, and any other a list."""
    if not depth:
        raise ValueError(f"it is nested more than {_MOST_DEPTH} levels deep")
    fields: dict[str, list[Any]] = {}
    for name, *values in (field.children for field in message.children):
        fields.setdefault(str(name), []).extend(_value(value, depth) for value in values)
    return {name: values[0] if len(values) == 1 else values for name, values in fields.items()}


def _value(value: Token | Tree[Token], depth: int) -> Any:
    if isinstance(value, Token):
        return str(value)
    if value.data == "text":
        return b"".join(CUnescape(str(part)[1:-1]) for part in value.children).decode()
    return _fields(value, depth - 1)

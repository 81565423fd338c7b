"""OpenAI's list of models and its embeddings, and the form of its errors."""

import base64
import time
from typing import Any, Literal

import numpy as np
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from flowrt.errors import InvalidArgument
from flowrt.serve.bodies import Body, parse
from flowrt.serve.catalog import Catalog
from flowrt.serve.models.base import ServedModel
from flowrt.serve.models.pipeline import ServedPipeline
from flowrt.serve.routes.replies import Operation, json_reply

_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def openai_error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = code or _ERROR_CODES.get(status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class _Embeddings(Body):
    model: str | None = None
    input: Any
    dimensions: int | None = Field(None, ge=1)
    encoding_format: Literal["float", "base64"] | None = None
    prompt_name: str | None = None


class OpenAiRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._started = int(time.time())

    def operations(self) -> list[Operation]:
        model = self._catalog.only_for("embed")
        return [
            Operation("POST", "/v1/embeddings", self.embeddings, openai_error, model=model),
            Operation("GET", "/v1/models", self.models, openai_error),
            Operation("GET", "/v1/models/{name:path}", self.model, openai_error),
        ]

    async def models(self, request: Request, body: bytes) -> Response:
        return json_reply({"object": "list", "data": [*map(self._listed, self._catalog.newest())]})

    async def model(self, request: Request, body: bytes) -> Response:
        return json_reply(self._listed(self._catalog.find(request.path_params["name"])))

    def _listed(self, model: ServedModel) -> dict[str, Any]:
        return {"id": model.name, "object": "model", "created": self._started, "owned_by": "flowrt"}

    async def embeddings(self, request: Request, body: bytes) -> Response:
        asked = parse(_Embeddings, body)
        model = self._catalog.for_task(asked.model, ServedPipeline, "embed")
        with model.statistics.measuring():
            rows = texts_of("input", asked.input)
            settings: dict[str, Any] = {"prompt_name": asked.prompt_name}
            if asked.dimensions:  # OpenAI's shortened vectors have unit length.
                settings |= {"dimensions": asked.dimensions, "normalize": True}
            answer = await model.call({model.pipeline.reads[0]: rows}, settings)
        vectors = np.asarray(answer.outputs["embedding"], "<f4")
        if asked.encoding_format == "base64":
            encoded = [base64.b64encode(vector.tobytes()).decode() for vector in vectors]
        else:
            encoded = vectors.tolist()
        data = [{"object": "embedding", "index": i, "embedding": e} for i, e in enumerate(encoded)]
        usage = {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens}
        reply = {"object": "list", "data": data, "model": model.name, "usage": usage}
        return json_reply(reply, answer.headers())


def texts_of(field: str, value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else value
    if isinstance(items, list) and items and set(map(type, items)) == {str}:
        return items
    if isinstance(items, list) and items and isinstance(items[0], int | list):
        raise InvalidArgument(
            f"field {field!r} takes text, not token ids, which may be another tokenizer's; "
            "in LangChain, set check_embedding_ctx_length=False"
        )
    raise InvalidArgument(f"field {field!r} must be a string, or a list of at least one string")

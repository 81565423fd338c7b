"""`/rerank`, as text-embeddings-inference has it, and one route of columns for every pipeline."""

from typing import Annotated, Any

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from flowrt.errors import InvalidArgument
from flowrt.pipelines.classify import Rerank
from flowrt.serve.bodies import Body, parse, read_object
from flowrt.serve.catalog import Catalog
from flowrt.serve.models.generator import ServedGenerator
from flowrt.serve.models.pipeline import ServedPipeline
from flowrt.serve.models.values import with_base64
from flowrt.serve.routes.replies import Operation, json_reply


class _Rerank(Body):
    model: str | None = None
    query: str
    texts: Annotated[list[str], Field(min_length=1, fail_fast=True)]
    raw_scores: bool | None = None
    return_text: bool | None = None
    truncate: bool | None = None
    top_n: int | None = Field(None, ge=1)


class PipelineRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        named = self._catalog.in_path
        return [
            Operation("POST", "/rerank", self.rerank, model=self._catalog.only_for("rerank")),
            Operation("POST", "/pipelines/{name}", self.call, model=named),
            Operation("POST", "/pipelines/{name}/versions/{version}", self.call, model=named),
        ]

    async def rerank(self, request: Request, body: bytes) -> Response:
        asked = parse(_Rerank, body)
        model = self._catalog.for_task(asked.model, ServedPipeline, "rerank")
        is_probability = isinstance(model.pipeline, Rerank) and model.pipeline._is_probability
        activations = {None: None, True: "none", False: "none" if is_probability else "sigmoid"}
        with model.statistics.measuring():
            data = {"query": asked.query, "text": asked.texts}
            answer = await model.call(data, {"activation": activations[asked.raw_scores]})
            if answer.truncated and asked.truncate is False:
                raise InvalidArgument(
                    f"{answer.truncated:,} of the texts are too long for the model, "
                    "and 'truncate' is false"
                )
        ranks: list[dict[str, Any]] = [
            {"index": index, "score": float(score)} | ({"text": text} if asked.return_text else {})
            for index, (score, text) in enumerate(
                zip(answer.outputs["score"], asked.texts, strict=True)
            )
        ]
        ranks.sort(key=lambda rank: -rank["score"])
        return json_reply(ranks[: asked.top_n], answer.headers())

    async def call(self, request: Request, body: bytes) -> Response:
        model = self._catalog.in_path(request)
        if not isinstance(model, ServedPipeline | ServedGenerator):
            raise InvalidArgument(
                f"{model.name!r} takes tensors, at /v2/models/{model.name}/infer; "
                "for this route, serve it with --pipeline"
            )
        with model.statistics.measuring():
            model.check_room()
            data = read_object(body)
            if not isinstance(settings := data.pop("parameters", None) or {}, dict):
                raise InvalidArgument("field 'parameters' must be an object of settings")
            answer = await model.call(data, settings)
            return json_reply(with_base64(answer.outputs), answer.headers())

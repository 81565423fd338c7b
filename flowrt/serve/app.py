"""Put the routes of all protocols over one set of models."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from flowrt.api.options import whole_number
from flowrt.api.session import InferenceSession
from flowrt.errors import InvalidArgument
from flowrt.pipelines import Pipeline
from flowrt.pipelines.generation import Generate
from flowrt.serve.bodies import BodyReader
from flowrt.serve.catalog import Catalog
from flowrt.serve.failures import status_of
from flowrt.serve.limits import Limits
from flowrt.serve.models.base import ModelEntry, ServedModel
from flowrt.serve.models.generator import ServedGenerator
from flowrt.serve.models.pipeline import ServedPipeline
from flowrt.serve.models.session import ServedSession
from flowrt.serve.routes.completions import CompletionRoutes
from flowrt.serve.routes.inference import InferenceRoutes
from flowrt.serve.routes.monitoring import MonitoringRoutes
from flowrt.serve.routes.openai import OpenAiRoutes, openai_error
from flowrt.serve.routes.pipelines import PipelineRoutes
from flowrt.serve.routes.replies import Endpoint, error_reply, plain_error

API_KEY_VARIABLE = "FLOWRT_API_KEY"


def create_app(
    models: Mapping[str, InferenceSession | Pipeline] | Iterable[ModelEntry],
    *,
    limits: Limits | None = None,
    api_key: str | None = None,
    report: bool = False,
) -> Starlette:
    """An ASGI app for these sessions and pipelines, which stay the caller's to close.

    They start to warm up at once, since a mounted app is not told when its server starts.
    `api_key` defaults to the environment's FLOWRT_API_KEY.
    """
    limits, api_key = limits or Limits(), checked_key(api_key)
    entries = map(ModelEntry, models, models.values()) if isinstance(models, Mapping) else models
    catalog = Catalog(_served(entry, limits) for entry in entries)
    operations = [
        *OpenAiRoutes(catalog).operations(),
        *InferenceRoutes(catalog).operations(),
        *CompletionRoutes(catalog).operations(),
        *PipelineRoutes(catalog).operations(),
        *MonitoringRoutes(catalog, report).operations(),
    ]
    bodies = BodyReader(limits)
    routes = [Route(o.path, Endpoint(o, bodies, api_key), methods=[o.method]) for o in operations]

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        for model in catalog:
            await asyncio.to_thread(model.stop)

    for model in catalog:
        model.start()
    handlers = {HTTPException: _no_route}
    return Starlette(routes=routes, exception_handlers=handlers, lifespan=lifespan)


def checked_key(api_key: str | None) -> str | None:
    """An empty key is most likely a secret that failed to arrive, so it does not mean "no key"."""
    key = os.environ.get(API_KEY_VARIABLE) if api_key is None else api_key
    if key is not None and not key.strip():
        raise InvalidArgument(f"the API key is empty; set {API_KEY_VARIABLE} to one, or unset it")
    return key and key.strip()


def _served(entry: ModelEntry, limits: Limits) -> ServedModel:
    whole_number("a model's version", entry.version, least=0)
    match entry.model:
        case Generate():
            return ServedGenerator(entry, entry.model, limits)
        case Pipeline():
            return ServedPipeline(entry, entry.model, limits)
        case InferenceSession():
            return ServedSession(entry, entry.model, limits)
    kind = type(entry.model).__name__
    raise TypeError(f"{entry.name!r} must be an InferenceSession or a Pipeline, got {kind}")


async def _no_route(request: Request, error: Exception) -> Response:
    is_openai = request.scope["path"].startswith(f"{request.scope.get('root_path', '')}/v1/")
    form = partial(openai_error, code="unknown_url" if status_of(error) == 404 else None)
    return error_reply(error, form if is_openai else plain_error)

"""Prometheus's metrics, and the HTML report of a model's latest runs."""

import asyncio
from collections import deque

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from flowrt.display.names import counted
from flowrt.errors import InvalidArgument
from flowrt.observe.profiler import trace_of
from flowrt.observe.report import render_report
from flowrt.schedule.timeline import Timeline
from flowrt.serve.catalog import Catalog
from flowrt.serve.failures import listed
from flowrt.serve.metrics import make_registry
from flowrt.serve.models.base import ServedModel
from flowrt.serve.routes.replies import Operation

RUNS_KEPT = 32


class MonitoringRoutes:
    def __init__(self, catalog: Catalog, report: bool) -> None:
        self._catalog = catalog
        self._registry = make_registry(catalog)
        self._runs = {model: _watch(model) for model in catalog if report}
        self._rendering = asyncio.Lock()

    def operations(self) -> list[Operation]:
        reports = ("/report", "/report/{name}", "/report/{name}/versions/{version}")
        return [
            Operation("GET", "/metrics", self.metrics),
            *(Operation("GET", path, self.report) for path in reports),
        ]

    async def metrics(self, request: Request, body: bytes) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)

    async def report(self, request: Request, body: bytes) -> Response:
        if not self._runs:
            raise HTTPException(404, "reports are off; start the server with --report")
        names = [model.name for model in self._catalog.newest()]
        if "name" not in request.path_params and len(names) > 1:
            raise InvalidArgument(f"name a model, as in /report/NAME; they are {listed(names)}")
        name = request.path_params.get("name", names[0])
        model = self._catalog.find(name, request.path_params.get("version"))
        if not (runs := [*self._runs[model].copy()]):
            raise HTTPException(404, f"{name!r} has not run a request yet")
        async with self._rendering:
            return HTMLResponse(await asyncio.to_thread(_render, model, runs))


def _watch(model: ServedModel) -> deque[Timeline]:
    runs: deque[Timeline] = deque(maxlen=RUNS_KEPT)

    def keep(run: Timeline) -> None:
        if not model.warming:
            runs.append(run)

    model.session._watchers.append(keep)
    return runs


def _render(model: ServedModel, runs: list[Timeline]) -> str:
    title = f"{model.label}: the last {counted(len(runs), 'run')}"
    return render_report(trace_of(runs, model.session.plan()), title)

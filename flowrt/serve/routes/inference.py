"""The Open Inference Protocol's routes, and some of Triton's extensions."""

from dataclasses import asdict
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from flowrt.errors import InvalidArgument
from flowrt.serve.bodies import header_number
from flowrt.serve.catalog import Catalog
from flowrt.serve.inference_protocol import JSON_LENGTH, read_request, write_reply
from flowrt.serve.models.base import QueuedModel, ServedModel
from flowrt.serve.routes.replies import Operation, json_reply
from flowrt.serve.tensors import TensorInfo
from flowrt.version import __version__

_PLATFORM = "onnx_onnxv1"
_EXTENSIONS = ("binary_tensor_data", "model_configuration", "statistics")


class InferenceRoutes:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    def operations(self) -> list[Operation]:
        of_a_model = [
            operation
            for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
            for operation in (
                Operation("POST", f"{model}/infer", self.infer, model=self._catalog.in_path),
                Operation("GET", model, self.metadata),
                Operation("GET", f"{model}/ready", self.model_ready),
                Operation("GET", f"{model}/config", self.config),
                Operation("GET", f"{model}/stats", self.statistics),
            )
        ]
        return [
            Operation("GET", "/v2/models/stats", self.statistics),
            *of_a_model,
            Operation("GET", "/v2", self.server),
            Operation("GET", "/v2/health/live", self.live, needs_key=False),
            Operation("GET", "/v2/health/ready", self.ready, needs_key=False),
            Operation("POST", "/v2/repository/index", self.index),
            Operation("POST", "/v2/repository/models/{name}/load", self.refuse_loading),
            Operation("POST", "/v2/repository/models/{name}/unload", self.refuse_loading),
        ]

    async def infer(self, request: Request, body: bytes) -> Response:
        model = self._catalog.in_path(request)
        with model.statistics.measuring():
            model.check_room()
            call = read_request(model, body, header_number(request, JSON_LENGTH))
            answer = await model.infer(call.inputs, call.parameters)
            content, json_length = write_reply(model, call, answer.outputs)
        if json_length is None:
            return Response(content, 200, answer.headers(), "application/json")
        headers = answer.headers() | {JSON_LENGTH: str(json_length)}
        return Response(content, 200, headers, "application/octet-stream")

    async def server(self, request: Request, body: bytes) -> Response:
        return json_reply({"name": "flowrt", "version": __version__, "extensions": _EXTENSIONS})

    async def live(self, request: Request, body: bytes) -> Response:
        return json_reply({"live": True})

    async def ready(self, request: Request, body: bytes) -> Response:
        ready = all(model.ready for model in self._catalog)
        return json_reply({"ready": ready}, status=200 if ready else 503)

    async def model_ready(self, request: Request, body: bytes) -> Response:
        model = self._catalog.in_path(request)
        ready = model.ready
        return json_reply({"name": model.name, "ready": ready}, status=200 if ready else 503)

    async def metadata(self, request: Request, body: bytes) -> Response:
        model = self._catalog.in_path(request)
        tensors = {
            side: [{"name": n, "datatype": i.datatype, "shape": i.shape} for n, i in infos.items()]
            for side, infos in (("inputs", model.inputs), ("outputs", model.outputs))
        }
        versions = [*self._catalog.versions(model.name)]
        return json_reply(
            {"name": model.name, "versions": versions, "platform": _PLATFORM, **tensors}
        )

    async def config(self, request: Request, body: bytes) -> Response:
        """Triton can only describe a batch that every tensor has on its first axis."""
        model = self._catalog.in_path(request)
        rows = model.batch_rows if isinstance(model, QueuedModel) and model.rows_lead else 0
        return json_reply(
            {
                "name": model.name,
                "platform": _PLATFORM,
                "backend": "flowrt",
                "max_batch_size": rows,
                "input": [_configured(*item, rows) for item in model.inputs.items()],
                "output": [_configured(*item, rows) for item in model.outputs.items()],
                **({"dynamic_batching": {}} if model.merges else {}),
                "parameters": {"batching": {"string_value": model.batching}},
            }
        )

    async def statistics(self, request: Request, body: bytes) -> Response:
        if "version" in request.path_params:
            models = [self._catalog.in_path(request)]
        elif name := request.path_params.get("name"):
            models = [*self._catalog.versions(name).values()]
        else:
            models = [*self._catalog]
        return json_reply({"model_stats": [*map(_statistics, models)]})

    async def index(self, request: Request, body: bytes) -> Response:
        return json_reply(
            [
                {"name": m.name, "version": m.version, "state": "READY" if m.ready else "LOADING"}
                for m in self._catalog
            ]
        )

    async def refuse_loading(self, request: Request, body: bytes) -> Response:
        raise InvalidArgument("models are chosen when the server starts, and never by a request")


def _configured(name: str, info: TensorInfo, max_batch_size: int) -> dict[str, Any]:
    datatype = "STRING" if info.datatype == "BYTES" else info.datatype
    dims = info.shape[1:] if max_batch_size else info.shape
    optional = {"optional": True} if info.optional else {}
    return {"name": name, "data_type": f"TYPE_{datatype}", "dims": dims, **optional}


def _statistics(model: ServedModel) -> dict[str, Any]:
    counts = model.statistics
    return {
        "name": model.name,
        "version": model.version,
        "last_inference": counts.last_request_ms,
        "inference_count": counts.rows,
        "execution_count": counts.batches,
        "inference_stats": {
            "success": asdict(counts.success),
            "fail": asdict(counts.fail),
            "queue": asdict(counts.queue),
            "compute_infer": asdict(counts.compute),
        },
        "batch_stats": [
            {"batch_size": rows, "compute_infer": asdict(duration)}
            for rows, duration in sorted(counts.batch_sizes.copy().items())
        ],
    }

"""A pipeline behind a queue. The pipeline itself sorts the rows of a batch by length."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from flowrt.api.options import RunOptions
from flowrt.errors import Fail, FlowrtError, InvalidArgument
from flowrt.pipelines import Pipeline, steps
from flowrt.pipelines.classify import Classify, Rerank
from flowrt.pipelines.columns import concatenate, row_count
from flowrt.pipelines.embed import Embed
from flowrt.pipelines.encoder import Encoder
from flowrt.schedule.local.runner import LocalRunner
from flowrt.serve.batcher import Answer, Job
from flowrt.serve.limits import Limits
from flowrt.serve.models.base import ModelEntry, QueuedModel
from flowrt.serve.models.columns import characters, read_columns, read_settings, tensor_column
from flowrt.serve.models.session import input_infos
from flowrt.serve.models.values import to_tensor
from flowrt.serve.models.warm_up import warm_up
from flowrt.serve.tensors import TensorInfo
from flowrt_kernels.dtypes import STRING, Array

_TASKS: dict[str, type[Pipeline]] = {"embed": Embed, "classify": Classify, "rerank": Rerank}
# Texts wait untokenized, so that a full queue takes no more memory than its bodies.
_CHARACTERS_PER_TOKEN = 4


class ServedPipeline(QueuedModel):
    def __init__(self, entry: ModelEntry, pipeline: Pipeline, limits: Limits) -> None:
        super().__init__(entry, pipeline.session, limits, _cores(pipeline))
        self.pipeline = pipeline
        pipeline.allow_paths = False
        self.batch_rows = min(self.batch_rows, pipeline.rows_at_once)
        self._has_own_loop = type(pipeline).compute is not Pipeline.compute
        fed, any_type = input_infos(self.session), TensorInfo(STRING, [-1], any_type=True)
        # A column may be named like one of the model's inputs, and yet hold something else.
        if isinstance(pipeline, Encoder):
            fed = {}
        elif self._has_own_loop or type(pipeline).preprocess is not Pipeline.preprocess:
            fed = {name: replace(info, any_type=True) for name, info in fed.items()}
        self.inputs = {
            name: fed.get(name, any_type)
            for choice in pipeline._column_choices()
            for name in choice
        }
        self.outputs = dict.fromkeys(pipeline.gives, TensorInfo(None, [-1]))
        refusal = "the pipeline has its own loop" if self._has_own_loop else pipeline._merge_refusal
        self.merges = refusal is None
        budget = f" or about {self.limits.batch_tokens:,} tokens" if pipeline.padding else ""
        self.batching = (
            f"requests are never merged, because {refusal}"
            if refusal
            else f"requests are merged, up to {self.batch_rows:,} rows{budget}, "
            "because the model's rows are proven separate"
        )

    def does(self, task: str) -> bool:
        return task in _TASKS and isinstance(self.pipeline, _TASKS[task])

    async def infer(self, tensors: Mapping[str, Array], parameters: Mapping[str, Any]) -> Answer:
        data = {name: tensor_column(name, tensor) for name, tensor in tensors.items()}
        return await self.call(data, read_settings(self.pipeline, parameters))

    async def call(self, data: Mapping[str, Any], settings: Mapping[str, Any]) -> Answer:
        self.check_room()
        columns = read_columns(self.pipeline, data, self.limits)
        rows, tokens = row_count(columns), characters(columns) / _CHARACTERS_PER_TOKEN
        share = max(max(rows, 1) / self.batch_rows, tokens / self.limits.batch_tokens)
        settings = self.pipeline._call_settings(settings)
        answer = await self._submit(Job(columns, rows, self.merges or None, share, settings))
        self.statistics.tokens["input"] += answer.tokens
        return answer

    def _run(self, jobs: Sequence[Job], options: RunOptions) -> list[Answer]:
        if self._has_own_loop:
            return [Answer(self.pipeline(job.inputs, **job.settings)) for job in jobs]
        if jobs[0].rows > self.pipeline.rows_at_once:
            return [self._run_in_parts(job, options) for job in jobs]
        requests = [steps.prepare(self.pipeline, job.inputs, **job.settings) for job in jobs]
        results = zip(steps.run(self.pipeline, requests, options), requests, strict=True)
        return [Answer(columns, request.tokens, request.truncated) for columns, request in results]

    def _run_in_parts(self, job: Job, options: RunOptions) -> Answer:
        """A few thousand small images would take gigabytes if all were decoded at once."""
        parts, size = list[Answer](), self.pipeline.rows_at_once
        for start in range(0, job.rows, size):
            if options.terminate:
                raise Fail("the client has left")
            columns = {name: column[start : start + size] for name, column in job.inputs.items()}
            try:
                parts += self._run([Job(columns, size, settings=job.settings)], options)
            except InvalidArgument as error:
                if not start:
                    raise
                raise InvalidArgument(f"counting from row {start}: {error}") from error
        tokens, truncated = sum(p.tokens for p in parts), sum(p.truncated for p in parts)
        return Answer(concatenate([part.outputs for part in parts]), tokens, truncated)

    def _warm_up(self) -> None:
        example = self.pipeline.example() if self._entry.example is None else self._entry.example
        if example is None:
            warm_up(self.session)
            return
        with suppress(FlowrtError):  # Only the example has to pass.
            warm_up(self.session)
        results = {name: to_tensor(column) for name, column in self.pipeline(example).items()}
        self.outputs = {
            name: TensorInfo(tensor.dtype, [-1, *self._row_shape(tensor)])
            for name, tensor in results.items()
        }

    def _row_shape(self, tensor: Array) -> Sequence[int]:
        """A user's pipeline may give each row a size of its own."""
        return tensor.shape[1:] if self.does("embed") else [-1] * (tensor.ndim - 1)


def _cores(pipeline: Pipeline) -> int:
    """Texts are cut by length into small runs, which go faster side by side than on all cores."""
    session = pipeline.session
    is_local = isinstance(session._runner, LocalRunner)
    return session._plain_run.context.threads if pipeline.padding and is_local else 1

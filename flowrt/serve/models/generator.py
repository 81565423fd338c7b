"""The generate pipeline, which keeps a running batch of its own. Requests join it directly."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from time import perf_counter_ns
from typing import Any

from starlette.exceptions import HTTPException

from flowrt.errors import FlowrtError, InvalidArgument
from flowrt.pipelines.generation import Generate, Generation
from flowrt.serve.batcher import Answer
from flowrt.serve.failures import overloaded
from flowrt.serve.limits import Limits
from flowrt.serve.models.base import ModelEntry, ServedModel
from flowrt.serve.models.columns import read_columns, read_settings, tensor_column
from flowrt.serve.tensors import TensorInfo
from flowrt_kernels.dtypes import STRING, Array

Prompt = tuple[Any, Mapping[str, Any]]
"""A text or a list of messages, and its settings."""


class ServedGenerator(ServedModel):
    def __init__(self, entry: ModelEntry, pipeline: Generate, limits: Limits) -> None:
        super().__init__(entry, pipeline.session, limits)
        if entry.max_batch_size:
            raise InvalidArgument(
                f"{entry.name!r} generates, so max_batch_size does not apply; "
                "remove it, and give the pipeline the setting max_sequences"
            )
        self.pipeline = pipeline
        self.inputs = self.outputs = {"text": TensorInfo(STRING, [-1])}
        refusal = pipeline._merge_refusal
        self.merges = refusal is None
        self._places = 1 if refusal else pipeline.max_sequences
        self.batching = (
            f"generations run one at a time, because {refusal}"
            if refusal
            else f"generations join a running batch of up to {self._places}"
        )
        self._admitted = 0

    def does(self, task: str) -> bool:
        return task == "generate"

    @property
    def waiting(self) -> int:
        return max(0, self._admitted - self._places)

    def check_room(self, count: int = 1) -> None:
        room = self.limits.queue + self._places
        if count > room:
            raise HTTPException(413, f"the request asks for {count:,} texts; the limit is {room:,}")
        if self._admitted + count > room:
            raise overloaded(f"the model's queue is full, at {self.limits.queue:,} prompts")

    @asynccontextmanager
    async def generating(self, prompts: Sequence[Prompt]) -> AsyncIterator[list[Generation]]:
        """Start a generation for each prompt. Those that are unfinished at the exit are stopped."""
        self.check_room(len(prompts))
        self._admitted += len(prompts)
        generations: list[Generation] = []
        started = perf_counter_ns()
        try:
            with ExitStack() as stack:
                for prompt in prompts:
                    generations.append(stack.enter_context(await self._submit(prompt)))
                yield generations
            self.statistics.add_batch(len(prompts), [0], perf_counter_ns() - started)
            self._has_run = True
        finally:
            self._admitted -= len(prompts)
            self.statistics.tokens["input"] += sum(each.prompt_tokens for each in generations)
            self.statistics.tokens["output"] += sum(each.new_tokens for each in generations)

    async def _submit(self, prompt: Prompt) -> Generation:
        """A long prompt takes a while to tokenize, and its client may leave meanwhile."""
        text, settings = prompt[0], self.pipeline._call_settings(prompt[1])
        task = asyncio.create_task(asyncio.to_thread(self.pipeline.submit, text, **settings))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_cancel_generation)
            raise

    async def infer(self, tensors: Mapping[str, Array], parameters: Mapping[str, Any]) -> Answer:
        data = {name: tensor_column(name, tensor) for name, tensor in tensors.items()}
        return await self.call(data, read_settings(self.pipeline, parameters))

    async def call(self, data: Mapping[str, Any], settings: Mapping[str, Any]) -> Answer:
        [column] = read_columns(self.pipeline, data, self.limits).values()
        started = perf_counter_ns()
        async with self.generating([(prompt, settings) for prompt in column]) as generations:
            texts = [await whole_text(generation) for generation in generations]
        return Answer({"text": texts}, run_ns=perf_counter_ns() - started)

    def _warm_up(self) -> None:
        if self._entry.example is None:
            self.pipeline.warm_up()
            return
        with suppress(FlowrtError):  # Only the example has to pass.
            self.pipeline.warm_up()
        self.pipeline(self._entry.example)


async def whole_text(generation: Generation) -> str:
    return "".join([piece async for piece in generation])


def _cancel_generation(task: asyncio.Task[Generation]) -> None:
    if not task.cancelled() and task.exception() is None:
        task.result().cancel()

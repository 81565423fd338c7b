"""A session behind a queue. Requests merge along the axes that the proof of separate rows names."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from flowrt.api.feeds import USUAL
from flowrt.api.options import RunOptions
from flowrt.api.session import InferenceSession
from flowrt.partition.batching.proof import SeparateRows
from flowrt.serve.batcher import Answer, Job
from flowrt.serve.limits import Limits
from flowrt.serve.models.base import ModelEntry, QueuedModel
from flowrt.serve.models.values import tensor_info, to_feed
from flowrt.serve.models.warm_up import warm_up
from flowrt.serve.tensors import TensorInfo
from flowrt_kernels import sizes
from flowrt_kernels.dtypes import STRING, Array
from flowrt_kernels.specs import Value


class ServedSession(QueuedModel):
    def __init__(self, entry: ModelEntry, session: InferenceSession, limits: Limits) -> None:
        super().__init__(entry, session, limits)
        self._engine = session._engine
        self.inputs, self.outputs = input_infos(session), _output_infos(session)
        proof = self._engine.usual.rows
        if isinstance(proof, SeparateRows):
            self._rows: SeparateRows | None = proof
            self.batching = (
                f"requests of equal shape are merged along {proof.size!r}, "
                f"up to {self.batch_rows:,} rows, because the rows are proven separate"
            )
        else:
            self._rows = None
            self.batching = f"requests are never merged, because {proof.reason}"
        self.merges = self._rows is not None
        self.rows_lead = (
            self._rows is not None
            and self._rows.inputs == dict.fromkeys(self.inputs, 0)
            and not any(self._rows.outputs)
        )

    async def infer(self, tensors: Mapping[str, Array], parameters: Mapping[str, Any]) -> Answer:
        specs = self._engine.model.inputs
        given = {name: to_feed(name, specs[name], tensor) for name, tensor in tensors.items()}
        feeds, variant = self._engine.feeds.check(given)
        axes = self._rows.inputs if self._rows else {}
        # The proof is of the usual variant, and of inputs that are equally long.
        lengths = {feeds[name].shape[axis] for name, axis in axes.items() if variant == USUAL}
        if len(lengths) != 1:
            rows = next((len(tensor) for tensor in tensors.values() if tensor.ndim), 1)
            return await self._submit(Job(feeds, rows))
        [rows] = lengths
        size = sum(tensor.nbytes for tensor in tensors.values())
        share = max(rows / self.batch_rows, size / self.limits.tensor_bytes)
        return await self._submit(Job(feeds, rows, _group(feeds, axes), share))

    def _run(self, jobs: Sequence[Job], options: RunOptions) -> list[Answer]:
        feeds = dict(jobs[0].inputs)
        if len(jobs) == 1 or self._rows is None:
            values = self.session.run(None, feeds, options)
            return [Answer(dict(zip(self.outputs, values, strict=True)))]
        for name, axis in self._rows.inputs.items():
            feeds[name] = np.concatenate([job.inputs[name] for job in jobs], axis)
        values = self.session.run(None, feeds, options)
        merged = [*zip(self.outputs, values, self._rows.outputs, strict=True)]
        return [
            Answer({name: _cut(value, axis, start, stop) for name, value, axis in merged})
            for start, stop in pairwise([0, *accumulate(job.rows for job in jobs)])
        ]

    def _warm_up(self) -> None:
        if self._entry.example is None:
            warm_up(self.session)
        else:
            self.session.run(None, self._entry.example)


def input_infos(session: InferenceSession) -> dict[str, TensorInfo]:
    """Initializers are left out: to override one, a client would compile a model of its own."""
    specs = session._engine.model.inputs
    return {arg.name: tensor_info(specs[arg.name], arg.shape) for arg in session.get_inputs()}


def _output_infos(session: InferenceSession) -> dict[str, TensorInfo]:
    declared, graph = session._engine.model.outputs, session._engine.usual.plan.graph
    infos = {}
    for arg, value in zip(session.get_outputs(), graph.outputs, strict=True):
        inferred, shape = graph.spec(value), list(arg.shape)
        if declared[arg.name].kind != "tensor" or inferred.dtype is None:
            infos[arg.name] = tensor_info(declared[arg.name], shape)
            continue
        # A declared size can be wrong: LightGBM's labels have a row each, but are declared [1].
        for axis, size in enumerate(inferred.shape or ()):
            if not isinstance(size, int) and not sizes.is_unknown(size):
                shape[axis] = None
        infos[arg.name] = tensor_info(inferred, shape)
    return infos


def _group(feeds: Mapping[str, Value], axes: Mapping[str, int]) -> Hashable | None:
    """What merged requests share: their shapes but for the rows, and inputs that have no rows."""
    parts: list[Hashable] = []
    for name, value in sorted(feeds.items()):
        if name in axes:
            parts.append((value.dtype, value.shape[: axes[name]], value.shape[axes[name] + 1 :]))
        elif isinstance(value, np.ndarray):
            content = tuple(value.reshape(-1)) if value.dtype == STRING else value.tobytes()
            parts.append((value.dtype, value.shape, content))
        elif value is None:
            parts.append(None)
        else:
            return None
    return tuple(parts)


def _cut(value: Value, axis: int, start: int, stop: int) -> Value:
    """A sequence has an item for each row."""
    rows = slice(start, stop)
    return value[rows] if isinstance(value, list) else value[(slice(None),) * axis + (rows,)]

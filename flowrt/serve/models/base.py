"""What the routes know of a model, whether it is a session or a pipeline."""

from __future__ import annotations

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from flowrt.api.options import RunOptions
from flowrt.api.session import InferenceSession
from flowrt.errors import ClusterUnavailable, InvalidArgument
from flowrt.pipelines import Pipeline
from flowrt.serve.batcher import Answer, Batcher, Job
from flowrt.serve.limits import Limits
from flowrt.serve.statistics import Statistics
from flowrt.serve.tensors import TensorInfo
from flowrt_kernels.dtypes import Array

log = logging.getLogger("flowrt")

_RETRY_SECONDS = 1


@dataclass(frozen=True)
class ModelEntry:
    """One version of a model, and how to serve it."""

    name: str
    model: InferenceSession | Pipeline
    _: KW_ONLY
    version: int = 1
    limits: Limits | None = None
    """In place of the app's, for this model's tensors, queue and batches."""
    max_batch_size: int | None = None
    """The most rows in a batch. A request with more is refused."""
    example: Any = None
    """A session's feeds, or a pipeline's data, for the run that makes it ready."""


class ServedModel(ABC):
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    merges: bool
    batching: str
    """Whether requests are merged and why, in words."""

    def __init__(self, entry: ModelEntry, session: InferenceSession, limits: Limits) -> None:
        self.name, self.version = entry.name, str(entry.version)
        self.label = self.name if entry.version == 1 else f"{self.name} (version {self.version})"
        self.session, self.limits = session, entry.limits or limits
        self.statistics = Statistics()
        self.warming = True
        self._has_run = False
        self._entry = entry
        self._stopped = threading.Event()
        self._warm_up_thread = threading.Thread(target=self._become_ready, name="flowrt-warm-up")

    @property
    def ready(self) -> bool:
        return self._has_run and not self.warming

    def does(self, task: str) -> bool:
        """Whether it is a pipeline, or the built-in one of this name."""
        return False

    @property
    @abstractmethod
    def waiting(self) -> int: ...

    @abstractmethod
    def check_room(self) -> None:
        """Refuse a request that the queue has no place for."""

    @abstractmethod
    async def infer(self, tensors: Mapping[str, Array], parameters: Mapping[str, Any]) -> Answer:
        """The outputs for a request of the Open Inference Protocol."""

    @abstractmethod
    def _warm_up(self) -> None: ...

    def start(self) -> None:
        log.info("%s: %s", self.label, self.batching)
        self._warm_up_thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._warm_up_thread.join()

    def _become_ready(self) -> None:
        """A cluster's workers may start long after the server."""
        while not self._try_warm_up():
            if self._stopped.wait(_RETRY_SECONDS) or not threading.main_thread().is_alive():
                break
        self.warming = False

    def _try_warm_up(self) -> bool:
        """False if it is worth another try."""
        try:
            self._warm_up()
        except ClusterUnavailable as error:
            log.warning("%s is not ready yet: %s", self.label, error)
            return False
        except Exception as error:
            log.warning(
                "%s is not ready until a request passes, because its first run failed: %s\n"
                "Give it real inputs with --example.",
                self.label,
                error,
            )
        else:
            self._has_run = True
            log.info("%s is ready", self.label)
        return True


class QueuedModel(ServedModel):
    """A model whose requests go through a `Batcher`."""

    rows_lead = True
    """Whether every input and output has a row for each row of the batch, on its first axis."""

    def __init__(
        self, entry: ModelEntry, session: InferenceSession, limits: Limits, cores: int = 1
    ) -> None:
        super().__init__(entry, session, limits)
        self.batch_rows = entry.max_batch_size or self.limits.batch_rows
        width = session._runner.width
        self._batcher = Batcher(self._run, width, self.limits.queue, self.statistics, cores)

    @property
    def waiting(self) -> int:
        return self._batcher.waiting

    def check_room(self) -> None:
        self._batcher.check_room()

    def stop(self) -> None:
        super().stop()
        self._batcher.stop()

    async def _submit(self, job: Job) -> Answer:
        if (most := self._entry.max_batch_size) and job.rows > most:
            raise InvalidArgument(f"the model's max_batch_size is {most}, got {job.rows:,} rows")
        answer = await self._batcher.submit(job)
        self._has_run = True
        return answer

    @abstractmethod
    def _run(self, jobs: Sequence[Job], options: RunOptions) -> list[Answer]:
        """Answer the jobs of one batch. A thread of the batcher's calls it."""

"""Where a session's work goes: this process, or a cluster."""

from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Protocol

from flowrt.errors import InvalidArgument
from flowrt.schedule.executable import Executable
from flowrt.schedule.local.runner import LocalRunner
from flowrt.schedule.local.schedulers import LOCAL_SCHEDULERS
from flowrt.schedule.serialization import PortableModel
from flowrt.schedule.sharding import Shapes, Sharding
from flowrt.schedule.shutdown import import_dask
from flowrt.schedule.tasks import Run, Values
from flowrt_kernels.specs import Value


class Runner(Protocol):
    """It pickles as its settings alone."""

    address: str
    """`options.scheduler`, as text that another process can use."""

    def prepare(self, executable: Executable) -> None:
        """Do now what would delay the first run, or fail it."""

    def arrange(self, executable: Executable, shapes: Shapes) -> tuple[Executable, Sharding]:
        """What `run` executes for these shapes."""

    def run(self, executable: Executable, feeds: Values, run: Run) -> list[Value]:
        """One call, as soon as possible."""

    def run_each(
        self, executable: Executable, pieces: Sequence[Values], run: Run
    ) -> list[list[Value]]:
        """The pieces of one batch among many, at the least cost."""

    def width(self) -> int:
        """How many batches should be under way at once."""

    def map_tasks(
        self, model: PortableModel, function: Callable[..., Any], items: Iterable[Any], run: Run
    ) -> Generator[tuple[Any, Any], None, None]:
        """Each item with `function(engine, runner, run, item)`, as the calls finish.

        On a cluster each call is a task, which may run more than once, even at the same time.
        Closing the generator cancels the calls that are left.
        """

    def runs_tasks_remotely(self, executable: Executable) -> bool:
        """Whether `map_tasks` calls its function on workers, and not in this process."""

    def slots(self, run: Run) -> int:
        """How many calls of `map_tasks` can run at once. A cluster waits for its first worker."""

    def offer(self, model: PortableModel) -> Callable[[], Any] | None:
        """A small function by which a task gets the engine, if collections go to this cluster."""

    def weight_limit(self) -> float:
        """The bytes of weights that one stage should not exceed."""

    def close(self) -> None: ...


def make_runner(scheduler: Any, threads: int, shards: int, wait: float) -> Runner:
    if isinstance(scheduler, str) and scheduler in LOCAL_SCHEDULERS:
        return LocalRunner(scheduler, threads, shards)
    import_dask("flowrt.schedule.cluster.runner")
    from distributed import Client

    from flowrt.schedule.cluster.runner import ClusterRunner

    target = getattr(scheduler, "scheduler_address", scheduler)
    if not (isinstance(target, Client) or (isinstance(target, str) and ":" in target)):
        raise InvalidArgument(
            "scheduler must be 'threads', 'synchronous', a distributed.Client or an address "
            f"such as 'tcp://127.0.0.1:8786', got {scheduler!r}"
        )
    return ClusterRunner(scheduler, threads, shards, wait)

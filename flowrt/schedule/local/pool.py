"""Threads for tasks, which still take work after the main thread has returned.

`ThreadPoolExecutor` refuses work from then on, and Ctrl-C in its `submit` can leave a lock held.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Pool:
    """Its threads start when needed. They are daemons, so whoever submits work must wait for it."""

    def __init__(self, name: str, most_threads: int) -> None:
        self._name = name
        self._most_threads = most_threads
        self.reset()

    def reset(self) -> None:
        """Begin with no threads, as a forked child must."""
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle: list[None] = []  # An item for each thread that waits for a job.
        self._threads = 0

    def submit(self, job: Callable[[], None]) -> None:
        """The job must catch its own errors."""
        # The thread comes first, so that an interrupt cannot leave a job without one.
        if self._find_thread():
            self._jobs.put(job)
        else:
            job()

    def close(self) -> None:
        """Let the threads end after the jobs submitted so far."""
        self._jobs.put(None)

    def _find_thread(self) -> bool:
        """False if all are busy and no more can start, as in Python 3.12's `atexit` handlers."""
        try:
            self._idle.pop()
        except IndexError:
            if self._threads < self._most_threads:
                name = f"{self._name}-{self._threads}"
                try:
                    threading.Thread(target=self._serve, name=name, daemon=True).start()
                except RuntimeError:
                    return False
                self._threads += 1
        return True

    def _serve(self) -> None:
        jobs, idle = self._jobs, self._idle
        while job := jobs.get():
            job()
            del job  # An idle thread must not keep a session or its results alive.
            idle.append(None)
        jobs.put(None)

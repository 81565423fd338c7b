"""Real `dask scheduler` and `dask worker` processes, on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from unittest import mock

from dask.utils import key_split
from distributed import Client, LocalCluster

import flowrt
import flowrt_kernels


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


@contextmanager
def local_cluster(**settings):
    """Dask's own, which would leave its workers' thread counts in this process's environment."""
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with mock.patch.dict(os.environ), LocalCluster(**local, **settings) as cluster:
        yield cluster


class Cluster:
    """Its processes run in a folder of their own, so they cannot import the tests."""

    def __init__(self, folder, port=0, **environment):
        self.folder = folder
        self.workers = {}
        self._processes = []
        (folder / "packages").mkdir()
        for package in (flowrt, flowrt_kernels):  # The copies under test.
            (folder / "packages" / package.__name__).symlink_to(package.__path__[0])
        file = folder / "scheduler.json"
        self.scheduler = self._start(
            "scheduler", "--port", port, "--scheduler-file", file, **environment
        )
        eventually(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
        self.address = json.loads(file.read_text())["address"]
        self.client = Client(self.address, timeout=240, set_as_default=False)
        self.client.get_task_stream()  # The first call starts the record.

    def _start(self, role, *arguments, **environment):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        inherited = os.environ | {"PYTHONPATH": str(self.folder / "packages")}
        with (self.folder / f"{role}{len(self._processes)}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", role, *local, *map(str, arguments)],
                cwd=self.folder,
                env=inherited | environment,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process

    def add_workers(self, count=1, threads=1, memory="0", **environment):
        """Their addresses, once the scheduler knows them."""
        options = ["--no-nanny", "--nthreads", threads, "--memory-limit", memory]
        options += ["--local-directory", self.folder]
        started = {}
        for _ in range(count):
            name = f"worker{len(self._processes)}"
            arguments = [self.address, "--name", name, *options]
            started[name] = self._start("worker", *arguments, **environment)

        def addresses():
            known = self.client.scheduler_info()["workers"].items()
            named = {info["name"]: at for at, info in known if info["status"] == "running"}
            return started.keys() <= named.keys() and {named[n]: p for n, p in started.items()}

        joined = eventually(addresses)
        self.workers.update(joined)
        return list(joined)

    def kill(self, address):
        process = self.workers.pop(address)
        process.kill()
        process.wait()

    def resize(self, count):
        """Have this many workers, whatever an earlier test left."""
        for address in [at for at, process in self.workers.items() if process.poll() is not None]:
            self.kill(address)
        while len(self.workers) > count:
            self.kill(list(self.workers)[-1])
        if len(self.workers) < count:
            self.add_workers(count - len(self.workers))
        eventually(lambda: len(self.client.nthreads()) == count)
        return self

    def weights_received(self):
        """The bytes of weights in use on each worker, over the sessions that it holds now."""

        def count():
            module = __import__("sys").modules.get("flowrt.schedule.cluster.downloads")
            return sum(
                size
                for cache in [*getattr(module, "_caches", {}).values()]
                for device in [*cache.devices.values()]
                for size in device.sizes.values()
            )

        return self.client.run(count)

    def downloads(self):
        """How often a worker has asked for weights, over the cluster's whole life."""
        topics = self.client.get_events()
        asked = [m for topic in topics if topic.startswith("flowrt-") for _, m in topics[topic]]
        return len([message for message in asked if message["key"] not in message["wanted"]])

    def gathers(self):
        """When results passed through the scheduler. Its log keeps only the latest 1,000 events."""
        events = self.client.get_events("all")
        return {when for when, message in events if message.get("action") == "gather"}

    def tasks_run(self, name):
        """How many tasks the dashboard has shown under this name, over the cluster's whole life."""
        return sum(key_split(task["key"]) == name for task in self.client.get_task_stream())

    def close(self):
        self.client.close()
        for process in self._processes:
            process.kill()
            process.wait()

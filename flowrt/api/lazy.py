"""`session.delayed`: a run's partitions and transfers as tasks of the caller's own Dask graph."""

import uuid
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dask.base import is_dask_collection
from dask.delayed import Delayed, delayed

from flowrt.api.serialized_model import Handle
from flowrt.device.backend import RunContext
from flowrt.partition.variant import Variant
from flowrt.schedule.executable import FEEDS
from flowrt.schedule.results import owned
from flowrt.schedule.tasks import Run, Values
from flowrt.schedule.threads import borrow_threads, return_threads, task_cancelled
from flowrt_kernels.specs import Value


def delayed_outputs(handle: Handle, feeds: Mapping[str, Any]) -> dict[str, Delayed]:
    engine = handle.engine
    # Dask's hash ignores strides and a reused key returns a stale result, so keys are new.
    token = uuid.uuid4().hex
    model = delayed(handle, name=handle.key, traverse=False)

    def call(name: str, function: Any, *arguments: Any) -> Any:
        return delayed(function, pure=False)(model, *arguments, dask_key_name=f"{name}-{token}")

    if any(map(is_dask_collection, feeds.values())):
        engine.feeds.check_names(feeds)
        # Their shapes are not known yet, so assume nothing about them.
        variant = replace(engine.feeds.variant_for(feeds, {}), empty=True, untied=True)
        results = {FEEDS: call(FEEDS, _checked, dict(feeds))}
    else:
        values, variant = engine.feeds.check(feeds)
        results = {FEEDS: delayed(values, name=f"{FEEDS}-{token}", traverse=False)}
    executable = engine.executable(variant)
    chosen = delayed(variant, name=f"variant-{token}", traverse=False)
    for index, task in enumerate(executable.tasks):
        sources = [results[name] for name in executable.sources(task.inputs)]
        results[task.name] = call(task.name, _run_task, chosen, index, *sources)
    pairs = zip(engine.model.outputs, executable.plan.graph.outputs, strict=True)
    return {
        name: call(f"output{index}", _pick, chosen, index, results[executable.sources([value])[0]])
        for index, (name, value) in enumerate(pairs)
    }


def _checked(handle: Handle, feeds: Mapping[str, Any]) -> Values:
    return handle.engine.feeds.check(feeds)[0]


def _run_task(handle: Handle, variant: Variant, index: int, *sources: Values) -> Values:
    """Another process makes the same plan, and compiles only the tasks that it is given."""
    engine = handle.engine  # Holding it keeps the back ends open.
    task = engine.executable(variant).tasks[index]
    try:
        context = RunContext(borrow_threads(handle.threads), stopped=task_cancelled())
        return task.on_host(Run(context), *sources)
    finally:
        try:
            return_threads()
        except BaseException:  # Ctrl-C cut it short.
            return_threads()
            raise


def _pick(handle: Handle, variant: Variant, index: int, source: Values) -> Value:
    executable = handle.engine.executable(variant)
    value = ChainMap(source, executable.constants)[executable.plan.graph.outputs[index]]
    # Dask shares a result among its readers, so each output takes a copy.
    return owned([value], copy=True)[0]

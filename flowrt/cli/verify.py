"""`flowrt verify`: run a model two ways, and say where and why they disagree."""

import math
from contextlib import ExitStack
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

from typer import Exit, Option

from flowrt.cli import flags
from flowrt.cli.inputs import complete_inputs
from flowrt.cli.output import print_json, print_table, say
from flowrt.errors import InvalidArgument
from flowrt.formats.load import as_onnx_file
from flowrt.observe.compare import MATCH_TOLERANCE, cosine, largest_error
from flowrt.observe.verify import diagnosis, runners


class Reference(StrEnum):
    NUMPY = "numpy"
    CPU = "cpu"
    ONNXRUNTIME = "onnxruntime"


_DESCRIPTIONS = {
    Reference.NUMPY: "plain NumPy, no rewrites",
    Reference.CPU: "the CPU",
    Reference.ONNXRUNTIME: "onnxruntime",
}
_CAUSES = {
    "random": "The model draws random numbers there, so no two runs agree.",
    "rounding": "A quantizer rounds to the next step there, as any tiny difference in its input "
    "can make it. That need not be a fault: judge the outputs, with --tolerance.",
    "operator": "At fault: the operator, in flowrt or in the reference. "
    "The two differ even with no rewrites, on flowrt's NumPy operators.",
    "kernel": "At fault: the device's kernel, or its precision. "
    "The rewritten model is right on the NumPy operators.",
}
_MOST_ROWS = 20


def verify(
    model: flags.Model,
    inputs: flags.Inputs = None,
    against: Annotated[
        Reference | None,
        Option(help="What to compare with. By default numpy, or cpu with --device or --precision."),
    ] = None,
    tolerance: Annotated[
        float, Option(help="The difference allowed, as a share of a tensor's largest value.")
    ] = MATCH_TOLERANCE,
    dims: flags.Dims = None,
    *,
    shared: flags.SessionFlags,
    json: flags.Json = False,
) -> None:
    """Find the first tensor at which two ways of running a model disagree.

    With --precision, report what it costs in accuracy against float32.
    """
    if not 0 <= tolerance < math.inf:
        raise InvalidArgument(f"--tolerance must be a finite number from 0 up, got {tolerance}")
    is_exact = shared.precision == "float32"
    is_plain = is_exact and shared.device.startswith("cpu")
    against = against or (Reference.NUMPY if is_plain else Reference.CPU)
    with shared.open(model) as session, ExitStack() as stack:
        feeds = complete_inputs(session, inputs, dims)
        oracle = runners.NumpyRunner(session._engine.model, *session._engine.feeds.check(feeds))
        reference: runners.Runner = oracle
        if against is Reference.CPU:
            on_cpu = stack.enter_context(flags.SessionFlags(shared.threads).open(model))
            reference = runners.SessionRunner(on_cpu, feeds)
        elif against is Reference.ONNXRUNTIME:
            onnx_file = stack.enter_context(as_onnx_file(oracle.model.path))
            reference = runners.OnnxruntimeRunner(onnx_file, feeds)
        subject = runners.SessionRunner(session, feeds)
        if not is_exact:
            names = [*oracle.model.outputs]
            results = subject.compute(names), reference.compute(names)
            _report_cost(*results, shared.precision, against, json)
            return
        verdict = diagnosis.verify(subject, reference, oracle, tolerance)
    if json:
        settings = {"match": verdict.cause is None, "against": against, "tolerance": tolerance}
        print_json(settings | _without_infinities(asdict(verdict)))
    else:
        _print_outputs(verdict, f"Against {_DESCRIPTIONS[against]}", tolerance)
        _print_cause(verdict, tolerance)
    if verdict.cause is not None:
        raise Exit(1)


def _report_cost(
    actual: runners.Values, expected: runners.Values, precision: str, against: Reference, json: bool
) -> None:
    errors = {name: largest_error(actual[name], value) for name, value in expected.items()}
    cosines = {name: cosine(actual[name], value) for name, value in expected.items()}
    if json:
        found = {"errors": _without_infinities(errors), "cosines": cosines}
        print_json({"precision": precision, "against": against} | found)
        return
    rows = [
        (name, f"{errors[name]:.1e}", "-" if cosines[name] is None else f"{cosines[name]:.6f}")
        for name in sorted(errors, key=lambda name: -errors[name])[:_MOST_ROWS]
    ]
    title = f"{precision} against float32 on {_DESCRIPTIONS[against]}"
    print_table(title, ("output", ">error", ">cosine"), rows)
    say("An error is the largest difference, as a share of the output's largest value.")
    if math.inf in errors.values():
        say("It is inf where shapes, whole numbers or the places of NaN and infinity differ.")


def _without_infinities(data: Any) -> Any:
    """Replace infinite errors by null, since JSON has no infinity."""
    if isinstance(data, dict):
        return {key: _without_infinities(value) for key, value in data.items()}
    return None if data == math.inf else data


def _print_outputs(verdict: diagnosis.Verdict, title: str, tolerance: float) -> None:
    if verdict.failure is not None:
        say(f"{title}: only the reference runs. {verdict.failure}")
        return
    worst = sorted(verdict.errors.items(), key=lambda item: -item[1])[:_MOST_ROWS]
    rows = [(n, f"{e:.1e}", "matches" if e <= tolerance else "differs") for n, e in worst]
    print_table(title, ("output", ">error", "verdict"), rows)


def _print_cause(verdict: diagnosis.Verdict, tolerance: float) -> None:
    if verdict.cause is None:
        say(f"Every output matches, within {tolerance:g} of its largest value.")
        return
    if first := verdict.first:
        say(f"First tensor that differs: {first.tensor!r}, by {first.error:.1e}")
        say(f"  worst:      {first.where}")
        say(f"  written by: {first.node}")
    if verdict.step:
        say(f"  run as:     {verdict.step}")
    if verdict.cause == "rewrite":
        names = ", ".join(f'"{name}"' for name in verdict.rewrites)
        say(f"At fault: the rewrite {' and the rewrite '.join(verdict.rewrites)}.")
        say(f"To run without it: options.disabled_rewrites = {{{names}}}")
    else:
        say(_CAUSES[verdict.cause])

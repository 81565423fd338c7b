"""List what users can reach: names, parameters, keys of returned data, commands and flags.

`python -m tests.public_names` adds what is new to `public_names.txt`. It never drops an entry.
"""

import importlib
import inspect
import re
from enum import Enum
from importlib import resources
from pathlib import Path
from typing import get_args

import numpy as np
import typer.main

import flowrt
from flowrt.cli import app
from flowrt.extend import node_work

LIST = Path(__file__).with_suffix(".txt")
_MODULES = ("", ".errors", ".extend", ".backend", ".serve", ".testing", ".webnn")
_SPECIAL = re.compile(r"__(call|contains|enter|exit|getitem|iter|len)__|_repr_\w+_")


def listed():
    return LIST.read_text().splitlines()


def current():
    return sorted({*_exports(), *_returned(), *_commands()})


def broken(entries, found):
    """The entries that a program could no longer rely on."""
    signatures = dict(line[:-1].split("(", 1) for line in found if line.endswith(")"))

    def still_works(entry):
        name, _, parameters = entry[:-1].partition("(")
        is_callable = entry.endswith(")") and name in signatures
        return is_callable and accepts_calls_of(signatures[name], parameters)

    return [entry for entry in sorted({*entries} - {*found}) if not still_works(entry)]


def accepts_calls_of(new, old):
    """Whether each call that fits the parameters `old` means the same under `new`."""
    (new_order, new_defaults), (old_order, old_defaults) = _parse(new), _parse(old)
    added = {name: default for name, default in new_defaults.items() if name not in old_defaults}
    return (
        new_order[: len(old_order)] == old_order
        and all(n in new_defaults and d in ("", new_defaults[n]) for n, d in old_defaults.items())
        and all(default or name.startswith("*") for name, default in added.items())
    )


def _parse(parameters):
    """The names that may be given by position, and each name's default or ''."""
    pairs = [part.partition("=")[::2] for part in parameters.split(", ") if part]
    order = []
    for name, _ in pairs:
        if name.startswith("*"):
            break
        order.append(name)
    return order, {name: default for name, default in pairs if name != "*"}


class _Default:
    """Shown without a comma or an address, so that a line splits and stays the same."""

    def __init__(self, value):
        self._text = value.name if isinstance(value, Enum) else repr(value)

    def __repr__(self):
        return re.sub(r"<.* at 0x.*>", "...", self._text).replace(", ", ",")


def _signature(name, function):
    parameters = [
        p.replace(
            annotation=p.empty, default=p.empty if p.default is p.empty else _Default(p.default)
        )
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _is_ours(thing):
    return getattr(thing, "__module__", "").startswith("flowrt")


def _members(name, cls):
    for base in filter(_is_ours, cls.__mro__):
        assigned = re.findall(r"self\.(\w+)(?=(?:, self\.\w+)*(?:: [^=\n]+)? = )", _source(base))
        for member in {*vars(base), *inspect.get_annotations(base), *assigned}:
            if member.startswith("_") and not _SPECIAL.fullmatch(member):
                continue
            value = getattr(cls, member, None)
            if inspect.isfunction(value) or inspect.ismethod(value):
                yield _signature(f"{name}.{member}", value)
            else:
                yield f"{name}.{member}"


def _source(cls):
    try:
        return inspect.getsource(cls)
    except OSError:  # a class that a call made
        return ""


def _exports():
    for module in (importlib.import_module(f"flowrt{suffix}") for suffix in _MODULES):
        own = [name for name, value in vars(module).items() if _is_ours(value)]
        for export in getattr(module, "__all__", own):
            name, value = f"{module.__name__}.{export}", getattr(module, export)
            if not callable(value):
                yield name
            elif not inspect.isclass(value):
                yield _signature(name, value)
            elif issubclass(value, Enum):
                yield from (f"{name}.{k} = {v.value!r}" for k, v in value.__members__.items())
            elif issubclass(value, Exception):
                yield from (f"{name} is caught as {base.__name__}" for base in value.__mro__[1:-2])
            else:
                yield _signature(name, value)
                yield from _members(name, value)


def _returned():
    """Objects whose classes are not exported. Only flowrt makes them, so they list no __init__."""
    model = resources.files("flowrt") / "demo" / "digits.onnx"
    options = flowrt.SessionOptions(placement={"/features/*": "wse"})
    with flowrt.InferenceSession(str(model), options) as session:
        trace = session.profile({"images": np.zeros((1, 1, 8, 8), np.float32)}, runs=1)
        graph = session._engine.model.graph
    plan, node = trace.plan, next(iter(graph))
    [floorplan] = plan.floorplans.values()
    objects = {
        "plan": plan,
        "plan.sharding": plan.sharding,
        "floorplan": floorplan,
        "floorplan.spans()[i]": floorplan.spans()[0],
        "trace": trace,
        "trace.node_times()[i]": trace.node_times()[0],
        "trace.operator_times()[i]": trace.operator_times()[0],
        "operator": node.operator,
        "work": node_work(graph, node, {"batch": 1}),
    }
    for name, value in objects.items():
        yield from _members(name, type(value))
    keys = {
        "plan.graph.nodes[name]": {key for node in plan.graph.nodes.values() for key in node},
        "plan.summary()": plan.summary(),
        "plan.summary()['partitions'][i]": plan.summary()["partitions"][0],
        "plan.summary()['transfers'][i]": plan.summary()["transfers"][0],
        "floorplan.summary()": floorplan.summary(),
        "trace.summary()": trace.summary(),
    }
    yield from (f"{name}[{key!r}]" for name, found in keys.items() for key in found)


def _commands():
    main = typer.main.get_command(app)
    for name, command in {"": main, **main.commands}.items():
        declared = inspect.signature(command.callback, eval_str=True).parameters
        for parameter in command.params:
            choices = _choices(declared[parameter.name].annotation)
            start = f"$ flowrt {name}".strip()
            default = "is required" if parameter.required else f"= {parameter.default}"
            for flag in parameter.opts:
                yield f"{start} {flag} {default}"
                yield from (f"{start} {flag} {choice}" for choice in choices)


def _choices(annotation):
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return [member.value for member in annotation]
    if isinstance(annotation, str):  # inside a Literal
        return [annotation]
    return [choice for part in get_args(annotation) for choice in _choices(part)]


if __name__ == "__main__":
    found = current()
    LIST.write_text("\n".join(sorted([*found, *broken(listed(), found)])) + "\n")

"""Write the page of operators from their declarations: `python docs/list_operators.py`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from onnx import defs

from flowrt_kernels.registry import Operator, all_operators

PAGE = Path(__file__).parent / "reference" / "operators.md"

INTRODUCTION = """\
# Operators

<!-- Written by docs/list_operators.py. Edit that, and run it. -->

flowrt runs every operator of ONNX's standard domains except {missing}, in every version from
opset 7 to opset {newest}. It also runs model-local functions, and
[operators of your own](../guides/custom-operators.md). A model that needs anything else is
refused when it loads, with a list of all that is missing.

- **From** is the first version of the domain in which the operator runs. Further numbers are the
  versions at which it takes a new kernel.
- **Rows** says whether the operator declares the axes along which rows stay separate. A batch is
  only sharded if every operator that reads it does. If, Loop and Scan are judged by their bodies,
  and Shape and Size by the use made of their results.

Of `com.microsoft`, some variants are refused by name: shared past and present buffers, quantized
caches, rotary embeddings inside Attention, and weights packed for a GPU.
[Adding an operator](../development/adding-an-operator.md)
says how the operators are tested against ONNX's suite.
"""


def page() -> str:
    domains: dict[str, dict[str, Mapping[int, Operator]]] = {}
    for (domain, name), versions in sorted(all_operators().items()):
        if domain != "flowrt" and not any(operator.custom for operator in versions.values()):
            domains.setdefault(domain, {})[name] = versions
    standard = {(schema.domain, schema.name) for schema in defs.get_all_schemas()}
    missing = sorted(name for _, name in standard - all_operators().keys())
    lines = [INTRODUCTION.format(missing=", ".join(missing), newest=defs.onnx_opset_version())]
    for domain, operators in domains.items():
        lines += section(domain, operators)
    return "\n".join(lines)


def section(domain: str, operators: Mapping[str, Mapping[int, Operator]]) -> Iterator[str]:
    yield f"## {domain or 'ai.onnx'}\n"
    yield "| Operator | From | Rows |\n|---|---|---|"
    for name, versions in operators.items():
        note = "" if domain or defs.has(name) else " (ONNX Runtime's)"
        rows = "yes" if versions[max(versions)].rows else ""
        yield f"| {name}{note} | {', '.join(map(str, sorted(versions)))} | {rows} |"
    yield ""


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

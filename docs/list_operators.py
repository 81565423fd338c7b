"""Write the page of operators from their declarations: `python docs/list_operators.py`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from textwrap import fill

from onnx import defs

from flowrt_kernels.registry import Operator, all_operators

PAGE = Path(__file__).parent / "reference" / "operators.md"

INTRODUCTION = """\
# Operators

<!-- Written by docs/list_operators.py. Edit that, and run it. -->

flowrt runs every operator of ONNX's standard domains except {missing}, in every version from
opset 7 to opset {newest}. It also runs model-local functions and
[custom operators](../guides/custom-operators.md). A model that needs anything else is refused when
it loads. [Moving from ONNX Runtime](../from-onnxruntime.md#operators) lists the variants that are
refused, and the results that differ.

`Softmax-1/13` runs from version 1 of its domain, with a new kernel at version 13. An operator
marked † is ONNX Runtime's own. A batch is sharded only if every operator that reads it can keep
rows separate. If, Loop and Scan are judged by their bodies, and Shape and Size by how their
results are used.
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
    groups: dict[str, list[str]] = {}
    for name, versions in operators.items():
        mark = "" if domain or defs.has(name) else "†"
        group = "Can keep rows separate" if versions[max(versions)].rows else "No rule for rows"
        groups.setdefault(group, []).append(f"{name}-{'/'.join(map(str, sorted(versions)))}{mark}")
    for group, names in sorted(groups.items()):
        yield fill(f"**{group}:** {', '.join(names)}", 100, break_on_hyphens=False) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

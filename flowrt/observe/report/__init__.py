"""The HTML report: one file that holds its data, its styles and its scripts."""

import html
import json
from importlib import resources
from string import Template

from flowrt.display.names import printable
from flowrt.graph.large import collector_paused_if_large
from flowrt.observe.report.data import report_data
from flowrt.observe.traces.measurements import Measurements

_STYLES = "theme page graph roofline floorplan details table timeline"
# In the order in which they need each other.
_SCRIPTS = """
    format dom theme model selection search address camera views summary layout graph roofline
    floorplan track timeline table overview details main
"""


def render_report(trace: Measurements, title: str | None) -> str:
    with collector_paused_if_large(len(trace.plan._tasks.graph)):
        data = json.dumps(report_data(trace), separators=(",", ":"))
    return Template(_source("page.html")).substitute(
        title=html.escape(printable(title or trace.plan._tasks.graph.name or "model")),
        styles="\n".join(_source(f"styles/{name}.css") for name in _STYLES.split()),
        # With no "<" in it, nothing in the data can end its script element.
        data=data.replace("<", r"\u003c"),
        licence=_source("vendor/LICENSE"),
        dagre=_source("vendor/dagre.min.js"),
        scripts="\n".join(_source(f"scripts/{name}.js") for name in _SCRIPTS.split()),
    )


def _source(path: str) -> str:
    return resources.files(__name__).joinpath(path).read_text(encoding="utf-8")

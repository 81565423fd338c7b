"""The timings of some runs, with the files that they can be written to."""

import os
from pathlib import Path

from flowrt.display.names import counted
from flowrt.display.units import format_seconds
from flowrt.observe.traces import table_file, trace_file
from flowrt.observe.traces.advice import Advice, advise
from flowrt.observe.traces.measurements import Measurements


class Trace(Measurements):
    """What `session.profile` measured. Every time is wall time, unless it is called modelled."""

    def advice(self) -> list[Advice]:
        """The few changes that would save most, largest first."""
        return advise(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write Chrome trace events, in ONNX Runtime's schema."""
        trace_file.write(path, self._runs, self.plan)

    def save_table(self, path: str | os.PathLike[str]) -> None:
        """Write `node_times` as CSV."""
        table_file.write(path, self.node_times())

    def report(self, path: str | os.PathLike[str], *, title: str | None = None) -> None:
        """Write one HTML file, which needs no network."""
        Path(path).write_text(self.html(title=title), encoding="utf-8")

    def html(self, *, title: str | None = None) -> str:
        """The report's text."""
        from flowrt.observe.report import render_report

        return render_report(self, title)

    def _repr_svg_(self) -> str:
        return self.plan._picture(self).render("svg").decode()

    def __repr__(self) -> str:
        return f"<Trace of {counted(len(self._runs), 'run')}: {format_seconds(self.seconds)} each>"

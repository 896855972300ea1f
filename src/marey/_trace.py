"""`marey.load`: a trace, together with the analyses and reports that its table cannot import."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import marey.trace.workers  # noqa: F401

# isort: split
import polars as pl

from marey.analysis.clock_offsets import align
from marey.analysis.summary import summarise
from marey.capture.notices import tell
from marey.trace.export import export, is_one_timeline
from marey.trace.opening import open_trace
from marey.trace.recording import Recording
from marey.trace.stream import EventStream, HealthEntry
from marey.trace.table import Table


class _Summary(dict[str, Any]):
    def __str__(self) -> str:
        from marey.report.terminal import summary_as_text

        return summary_as_text(self)

    def _repr_html_(self) -> str:
        from marey.report.web.notebook import summary_as_html

        return summary_as_html(self)


class Trace:
    """A recording or trace file, loaded into memory. `marey.load` makes it."""

    def __init__(self, table: Table) -> None:
        self._table = table

    @property
    def events(self) -> pl.DataFrame:
        """One row for each event, in order of start time."""
        return self._table.events

    @property
    def metadata(self) -> dict[str, Any]:
        """Versions, the machine, what the program added, and the same for each process."""
        return self._table.metadata

    @property
    def health(self) -> list[HealthEntry]:
        """What the trace lacks and why. Each entry has a `code`, a `message` and a `count`."""
        return self._table.health()

    def summary(self) -> dict[str, Any]:
        """What `marey summary --json` gives. Print it for the tables."""
        return _Summary(summarise(self._table))

    def export(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """By suffix: .json, .json.gz, .pftrace, .parquet, .folded, or a plug-in's format.

        A folder gets a JSON file for each rank. One timeline of several gets their clocks aligned.
        """
        output = os.fspath(path)
        stream: EventStream = self._table
        if is_one_timeline(output):
            stream, notes = align(stream, stream.processes)
            for note in notes:
                tell(note)
        export(stream, output, force=force, as_trace=Trace)

    def show(self, *, height: int = 720) -> object:
        """The report, for a notebook to show as a cell's result. `height` is in pixels."""
        from marey.report.web.notebook import EmbeddedReport

        return EmbeddedReport(self._table, height)

    def _repr_html_(self) -> str:
        return _Summary(self.summary())._repr_html_()

    def __repr__(self) -> str:
        return (
            f"<marey.Trace: {self._table.height:,} events, {len(self._table.processes)} processes>"
        )


def load(path: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Trace:
    """Load a recording or a trace file. A folder of them, or several, are the ranks of one job.

    A recording may still be being written, and a file may be cut off or badly escaped.
    """
    return Trace(Table(open_trace([Path(each) for each in (path, *more)])))


def load_window(path: Path, window_ns: tuple[int, int] | None) -> Trace:
    return Trace(Table(Recording(path, window_ns=window_ns)))

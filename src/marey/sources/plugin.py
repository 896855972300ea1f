"""Sources that other packages register under the entry point group `marey.sources`."""

from __future__ import annotations

from typing import Any, SupportsFloat, cast

from marey import _native
from marey.base.health import HealthCode
from marey.base.plugins import find_plugins
from marey.capture.process_file import ProcessFile
from marey.capture.source import Source

GROUP = "marey.sources"


class Sink:
    """A plug-in's way into one capture. Any thread may use it. After the stop it does nothing."""

    def __init__(self, file: ProcessFile, source: str) -> None:
        self._file = file
        self._source = source

    def now(self) -> int:
        """The capture's clock, in ticks that only `record` understands."""
        return self._file.recorder.now()

    def record(self, name: str, start: int, end: int, /, **args: object) -> None:
        """Add an event between two readings of `now`, to this capture alone."""
        if self._source not in self._file.paused:
            self._file.recorder.record_interval(name, start, end, tuple(args), tuple(args.values()))

    def counter(self, name: str, value: SupportsFloat, /) -> None:
        """Add the current value of a number, to this capture alone."""
        if self._source not in self._file.paused:
            self._file.recorder.record_counter(_native.PLUGINS, name, value)

    def add_metadata(self, key: str, value: object) -> None:
        self._file.add_metadata(str(key), value)

    def report(self, code: str, message: str, count: int = 1) -> None:
        """Say in health what the trace lacks. The first time, this also warns."""
        self._file.report(cast(HealthCode, str(code)), str(message), int(count))  # Or its own.


class PluginSource(Source):
    event_kinds = _native.PLUGINS
    _plugin: Any = None
    _sink: Sink | None = None

    def _call(self, method: str, *arguments: object) -> Any:
        return getattr(self._plugin, method)(*arguments) if hasattr(self._plugin, method) else None

    def why_unavailable(self) -> str | None:
        self._plugin = find_plugins(GROUP)[self.name].load()()
        reason = self._call("why_unavailable")
        return None if reason is None else str(reason)

    def prepare(self) -> None:
        self._call("prepare")

    def start(self, file: ProcessFile) -> None:
        self._sink = Sink(file, self.name)
        self._call("start", self._sink)

    def stop(self, file: ProcessFile) -> None:
        # A forked child has its own instance. The parent's may wait for threads that are gone.
        sink, self._sink = self._sink, None
        if sink is not None and not file.is_inherited:
            self._call("stop", sink)

    def report_cut_short(self, file: ProcessFile) -> None:
        message = f"The stop was interrupted, so the {self.name} source may lack its last events."
        file.report("source_failed", message, is_warning=False)

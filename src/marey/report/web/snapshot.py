"""What `marey view` holds of a job, and when it reads the job again."""

from __future__ import annotations

import contextlib
import io
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from marey.capture import layout
from marey.report.web import groups, timeline_data
from marey.report.web.plain import Data
from marey.report.web.room import Room
from marey.report.web.sections import Sections
from marey.trace.cuts import Cut, Limits
from marey.trace.opening import find_job
from marey.trace.perfetto import write_perfetto


class _Stamp(NamedTuple):
    is_live: bool  # Writes through a mapping change neither a file's size nor its time.
    files: list[tuple[str, int, int]]


def _stamp(paths: Sequence[Path]) -> _Stamp:
    files, is_live = [], False
    for path in paths:
        for file in (path, *path.glob("*"), *path.glob(f"*/*{layout.FILE_SUFFIX}")):
            with contextlib.suppress(OSError):
                status = os.stat(file)
                files.append((str(file), status.st_size, status.st_mtime_ns))
                is_live |= file.suffix == layout.FILE_SUFFIX and layout.is_live(str(file))
    return _Stamp(is_live, sorted(files))


class _Reading:
    """Knows when a job is worth reading again."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self.stamp, self._rested_at = paths, _stamp(paths), 0.0

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """The job may need the cores, so following it takes at most half of the time."""
        started = time.monotonic()
        yield
        self._rested_at = max(2 * time.monotonic() - started, self._rested_at)

    def is_due_again(self) -> bool:
        has_rested = time.monotonic() >= self._rested_at
        return has_rested and (self.stamp.is_live or _stamp(self._paths) != self.stamp)


class Snapshot:
    """One group of ranks, as it was at one moment. Events' indexes hold only within a snapshot."""

    def __init__(self, paths: Sequence[Path], group: int, version: int) -> None:
        self.version, self.read = version, _Reading(paths)
        with self.read.timed():
            job = find_job(paths)
            self.groups = groups.split(job.parts)
            self.group = min(group, len(self.groups) - 1)
            self.timeline, self.layout = groups.open_timeline(job, self.groups[self.group])
        self.layout |= {
            "version": version,
            "is_live": self.read.stamp.is_live,
            "group": self.group,
            "groups": [groups.title_of(each) for each in self.groups],
        }
        self._reading = threading.Lock()  # A stream has one reader at a time.

    def critical_paths(self, step: int | None) -> Data:
        with self._reading:
            return timeline_data.critical_paths(self.timeline, step)

    def for_perfetto(self, window_ns: tuple[int, int]) -> bytes:
        timeline, file = self.timeline, io.BytesIO()
        start_ns = min((process.start_ns for process in timeline.processes), default=0)
        from_ns, to_ns = (ns - start_ns for ns in timeline.absolute(window_ns))
        with self._reading:
            cut = Cut(timeline.stream, Limits(from_ns, to_ns))
            write_perfetto(cut, cut.processes, file)
        return file.getvalue()


class Viewed:
    """Raises TraceError or OSError whenever it reads, and then keeps what it had."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        self._loading, self._asking = threading.Lock(), threading.Lock()
        self._sections = Sections(lambda: find_job(paths))
        self._sections_read = _Reading(paths)
        self.snapshot = Snapshot(paths, 0, 0)

    def current(self, group: int | None = None, *, follows: bool = False) -> Snapshot:
        with self._loading:
            old = self.snapshot
            group = old.group if group is None else min(group, len(old.groups) - 1)
            if group != old.group or (follows and old.read.is_due_again()):
                self.snapshot = Snapshot(self._paths, group, old.version + 1)
            return self.snapshot

    def section(self, name: str) -> Data:
        with self._asking:
            if self._sections_read.is_due_again():
                self._sections = Sections(lambda: find_job(self._paths))
                self._sections_read = _Reading(self._paths)
            with self._sections_read.timed():
                return self._sections.section(name, Room())

    def group_of(self, rank: int) -> int | None:
        snapshot = self.snapshot
        if len(snapshot.groups) == 1:
            return 0
        with self._asking:
            paths = self._sections.paths_of_rank(rank)
        for number, group in enumerate(snapshot.groups):
            if any(groups.holds_rank(part, rank, paths) for part in group):
                return number
        return None

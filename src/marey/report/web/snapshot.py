"""What `marey view` holds of a job, and when it reads the job again."""

from __future__ import annotations

import contextlib
import io
import itertools
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from marey.formats.opening import Job, Part, find_job
from marey.formats.perfetto import write_perfetto
from marey.report.web import groups, timeline_data
from marey.report.web.plain import Data
from marey.report.web.room import Room
from marey.report.web.sections import Sections
from marey.storage import layout
from marey.trace.cuts import Cut, Limits
from marey.trace.errors import TraceError

# Other tabs may still show earlier snapshots.
_NEWEST_FEW = 3
_MOST_EARLIER = 8
_MOST_EARLIER_EVENTS = 1_000_000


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

    def __init__(
        self, paths: Sequence[Path], group: int, version: int, strays: set[tuple[str, int]]
    ) -> None:
        """`strays` has the source and size of each file known to be no trace, and gains more."""
        self.version, self.read, self._strays = version, _Reading(paths), strays
        self.is_picked_from = False
        with self.read.timed():
            self._open(find_job(paths), group)
        is_starting = not self.timeline.processes and any(path.is_dir() for path in paths)
        has_changed = _stamp(paths) != self.read.stamp
        self.layout |= {
            "version": version,
            "is_live": self.read.stamp.is_live or is_starting or has_changed,
            "group": self.group,
            "groups": [groups.title_of(each) for each in self.groups],
        }
        self._reading = threading.Lock()  # A stream has one reader at a time.

    def _open(self, job: Job, group: int) -> None:
        """A group that turns out to hold no trace gives way to the next."""
        self.groups = self._without_strays(groups.split(job.parts), job) or [job.parts]
        while True:
            self.group = min(group, len(self.groups) - 1)
            try:
                self.timeline, self.layout = groups.open_timeline(job, self.groups[self.group])
                break
            except TraceError:
                others = self._without_strays(self.groups, job)
                if len(others) in (0, len(self.groups)):
                    raise
                self.groups = others
        if len(self.groups) > 1:
            self.groups = self._without_strays(self.groups, job)

    def _without_strays(self, split: list[list[Part]], job: Job) -> list[list[Part]]:
        self._strays |= {(it.source, it.size) for it in job.parts if groups.is_stray(it, job)}
        kept = ([it for it in each if (it.source, it.size) not in self._strays] for each in split)
        return list(filter(None, kept))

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
        self._versions = itertools.count(1)
        self._strays: set[tuple[str, int]] = set()
        self._snapshots = [Snapshot(paths, 0, 0, self._strays)]  # The newest first.

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshots[0]

    def snapshot_of(self, version: int) -> Snapshot | None:
        return next((each for each in self._snapshots if each.version == version), None)

    def current(self, group: int | None = None, *, follows: bool = False) -> Snapshot:
        with self._loading:
            newest = self.snapshot
            group = newest.group if group is None else min(group, len(newest.groups) - 1)
            old = next((each for each in self._snapshots if each.group == group), None)
            if old is not None and not (follows and old.read.is_due_again()):
                return old
            self._snapshots = self._worth_keeping(always=old or newest)
            try:
                new = Snapshot(self._paths, group, next(self._versions), self._strays)
            except (TraceError, OSError):
                if old is None:
                    raise
                note = "the trace can no longer be read. This is what it held."
                old.layout["notes"] = [*old.timeline.notes, note]
                return old
            # A reader who picked something out meanwhile stays with the old one.
            is_held = old is not None and old.is_picked_from
            self._snapshots = [new, *self._worth_keeping(always=old if is_held else None)]
            return new

    def _worth_keeping(self, always: Snapshot | None) -> list[Snapshot]:
        """Each group's newest few, and those on which a reader has stopped following."""
        kept: list[Snapshot] = []
        room = _MOST_EARLIER_EVENTS
        for each in self._snapshots:
            is_wanted = (
                each.is_picked_from or sum(each.group == it.group for it in kept) < _NEWEST_FEW
            )
            fits = each.timeline.event_count <= room and len(kept) < _MOST_EARLIER
            if each is always or (is_wanted and fits):
                kept.append(each)
                room -= each.timeline.event_count
        return kept

    def section(self, name: str) -> Data:
        with self._asking:
            if self._sections_read.is_due_again() and all(it.exists() for it in self._paths):
                self._sections = Sections(lambda: find_job(self._paths))
                self._sections_read = _Reading(self._paths)
            with self._sections_read.timed():
                return self._sections.section(name, Room())

    def holding(self, rank: int, *, follows: bool) -> Snapshot:
        """Or the newest, if there is no such rank."""
        split = self.snapshot.groups
        if len(split) == 1:
            return self.current(follows=follows)
        has_files = any(part.stream is None for group in split for part in group)
        with self._asking:
            ranks_in = self._sections.ranks_in if has_files else {}
        holders = (
            number
            for number, group in enumerate(split)
            if any(groups.holds_rank(part, rank, ranks_in) for part in group)
        )
        snapshot = self.current(next(holders, None), follows=follows)
        groups.tell_ranks(snapshot.layout, snapshot.timeline, ranks_in)
        return snapshot

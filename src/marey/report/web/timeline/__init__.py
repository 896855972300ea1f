"""A trace as rows of events, of which any view costs only as much as it has pixels.

Times here count from `origin_ns`, on the clock of the lowest rank. An event is known by its index,
which counts through the rows, and within a row by time.
"""

from __future__ import annotations

from concurrent.futures import Future
from typing import NamedTuple

import polars as pl

from marey._timeline import Index
from marey.analysis.model.clock_offsets import align
from marey.report.web.timeline.counters import Counter, counters_of
from marey.report.web.timeline.details import Details
from marey.report.web.timeline.steps import ImpliedSteps
from marey.trace import tracks
from marey.trace.stream import EventStream
from marey.trace.workers import Workers

ABSENT = -(2**63)  # For a track's null thread, device or stream.
NEVER = (0, 0)
ALWAYS = (-(2**61), 2**61)

_EVENTS_FOR_A_PROBE = 64
_FEWEST_PROBES = 16

Label = tuple[str, str]

_INDEXED = (
    *(pl.col(name).fill_null(ABSENT) for name in ("tid", "lane", "device", "stream")),
    *(pl.col(name).fill_null(0) for name in ("start_ns", "duration_ns")),
    pl.col("finished").fill_null(True).cast(pl.Int64),
    *(pl.col(name).fill_null(-1) for name in ("id", "parent_id")),
    *(pl.col(name).fill_null("") for name in ("name", "category")),
)


class Track(NamedTuple):
    process: int
    tid: int
    lane: int
    device: int
    stream: int
    first_row: int
    rows: int


class Slices(NamedTuple):
    rows: list[tuple[int, bytes]]  # As `Index.slices` describes.
    labels: list[Label]
    packed_singles: bytes

    @property
    def singles(self) -> list[int]:
        """The indexes of the events that have a slice to themselves."""
        return memoryview(self.packed_singles).cast("I").tolist()


class Match(NamedTuple):
    matches: int
    before: int
    event: int


class Timeline:
    def __init__(self, whole: EventStream) -> None:
        self.stream, self.notes = align(whole, whole.processes)
        self.processes = self.stream.processes
        self.offsets_ns = [
            original.start_ns - aligned.start_ns
            for original, aligned in zip(whole.processes, self.processes, strict=True)
        ]
        self._index = Index()
        self.details = Details(self._index)
        self.counters: list[Counter] = []
        self.event_count = 0  # As a summary counts: with counters' values, and no implied steps.
        self._implied = ImpliedSteps()
        self._probes = [pl.Series("start_ns", dtype=pl.Int64)]
        self._read()
        found, first_ns, last_ns = self._index.stack()
        self.tracks = [Track(*each) for each in found]
        times = [time for counter in self.counters for time in counter.extent_ns]
        times += [first_ns, last_ns] * bool(found)
        self.origin_ns = min([*times, *(each.start_ns for each in self.processes)], default=0)
        self.extent_ns = tuple(
            pick(times, default=self.origin_ns) - self.origin_ns for pick in (min, max)
        )
        self._names: pl.Series | None = None

    def _read(self) -> None:
        """One batch is indexed while the next is decoded."""
        adding: Future[None] | None = None
        with Workers(1) as pool:
            for number, process in enumerate(self.processes):
                points: list[pl.DataFrame] = []
                for batch in self.stream.batches(process):
                    if adding is not None:
                        adding.result()
                    adding = pool.submit(self._add, number, batch, points)
                if adding is not None:
                    adding.result()
                self.counters += counters_of(number, points)
        for process, steps in self._implied.settle(self.processes).items():
            self._draw(self.processes.index(process), steps)

    def _add(self, process: int, batch: pl.DataFrame, points: list[pl.DataFrame]) -> None:
        self.event_count += batch.height
        self._implied.note(self.processes[process], batch)
        if (batch["category"] == "counter").any() or (batch["name"] == "[memory]").any():
            batch = batch.with_columns(is_counter=tracks.is_drawable_counter())
            points.append(tracks.counter_points(batch))
            batch = batch.filter(~pl.col("is_counter"))
        if batch.height:
            self._draw(process, batch)

    def _draw(self, process: int, events: pl.DataFrame) -> None:
        self._index.add(process, events.select(_INDEXED).__arrow_c_stream__())
        self.details.add(events)
        starts = events["start_ns"].gather_every(_EVENTS_FOR_A_PROBE, _EVENTS_FOR_A_PROBE // 2)
        self._probes.append(starts.drop_nulls())

    def crowded_end(self) -> tuple[int, int] | None:
        """The end of the trace, if that is short and has nearly all events, as a ring's does."""
        starts, (first_ns, last_ns) = pl.concat(self._probes).sort(), self.extent_ns
        if starts.len() < _FEWEST_PROBES:
            return None
        length_ns = (last_ns + self.origin_ns - starts[starts.len() // 100]) * 21 // 20
        return (last_ns - length_ns, last_ns) if 0 < 4 * length_ns < last_ns - first_ns else None

    def with_steps(self, events: pl.DataFrame) -> pl.DataFrame:
        """Gives events from `Details.of` their implied steps. GPU work's is that of its launch."""
        first_rows = pl.Series([track.first_row for track in self.tracks], dtype=pl.Int64)
        owners = pl.Series([track.process for track in self.tracks], dtype=pl.Int64)
        owners = owners.gather(first_rows.search_sorted(events["row"], "right") - 1)
        for number in owners.unique():
            steps = self._implied.step_at(self.processes[number], events["start_ns"])
            if steps is not None:
                is_own = (owners == number) & ~events["is_on_device"]
                events = events.with_columns(step=steps.zip_with(is_own, events["step"]))
        return events

    def slices(
        self,
        rows: list[int],
        window_ns: tuple[int, int],
        grain_ns: int,
        *,
        limit: int,
        exact_ns: tuple[int, int] = NEVER,
    ) -> Slices | None:
        """Short events that begin in the same grain are merged. None if there are too many."""
        from_ns, to_ns = self.absolute(window_ns)
        exact = self.absolute(exact_ns)
        found = self._index.slices(rows, from_ns, to_ns, grain_ns, exact, self.origin_ns, limit)
        return None if found is None else Slices(*found)

    def absolute(self, window_ns: tuple[int, int]) -> tuple[int, int]:
        from_ns, to_ns = (min(max(ns + self.origin_ns, -(2**62)), 2**62) for ns in window_ns)
        return from_ns, to_ns

    def totals(self, rows: list[int], window_ns: tuple[int, int]) -> list[tuple[int, int, Label]]:
        """Each name's time within the window and its count, the longest first."""
        found = self._index.totals(rows, *self.absolute(window_ns))
        return sorted(found, key=lambda each: (-each[0], each[2]))

    def find(self, text: str, start_ns: int, event: int, *, is_back: bool) -> Match:
        """The next event whose name has the text in any case, in order of start and index."""
        if self._names is None:
            self._names = pl.Series(self._index.names(), dtype=pl.String).str.to_lowercase()
        is_wanted = bytes(self._names.str.contains(text.lower(), literal=True).to_list())
        after_ns, _ = self.absolute((start_ns, 0))
        return Match(*self._index.find(is_wanted, after_ns, event, is_back))

"""Views of a trace for export: with its clocks aligned, and cut down to the part of interest."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import polars as pl

from marey.base.options import parse_steps
from marey.base.units import parse_duration_ns
from marey.trace.errors import TraceError
from marey.trace.stream import STEP_LANE, EventStream, HealthEntry, Process, merge_metadata


class Limits(NamedTuple):
    from_ns: int | None = None  # Since the start of the trace.
    to_ns: int | None = None
    steps: range | int | None = None  # Steps' numbers, or how many of the first.
    min_duration_ns: int | None = None

    @classmethod
    def parse(
        cls, start: str | None, end: str | None, steps: str | None, min_duration: str | None
    ) -> Limits:
        from_ns, to_ns, shortest_ns = (
            None if text is None else parse_duration_ns(flag, text)
            for flag, text in (("--from", start), ("--to", end), ("--min-duration", min_duration))
        )
        if to_ns is not None and to_ns <= (from_ns or 0):
            raise ValueError(f"--to {end} is not after --from {start or 0}.")
        chosen: range | int | None = None
        if steps is not None:
            first, stop = parse_steps("--steps", steps)
            chosen = range(first, stop) if ":" in steps else stop
        return cls(from_ns, to_ns, chosen, shortest_ns)


class Aligned:
    """Some processes of a trace, each moved back by as much as its clock was ahead."""

    def __init__(
        self, whole: EventStream, processes: Sequence[Process], offsets_ns: Mapping[Process, int]
    ) -> None:
        self._whole, self._offsets_ns, self.health = whole, offsets_ns, whole.health
        copies = {process: dataclasses.replace(process) for process in processes}
        self._originals = {copy: process for process, copy in copies.items()}
        for process, copy in copies.items():
            copy.parent = None if process.parent is None else copies.get(process.parent)
            copy.start_ns -= offsets_ns.get(process, 0)
        self.processes = list(copies.values())
        is_whole = len(processes) == len(whole.processes)
        self.metadata = dict(whole.metadata) if is_whole else merge_metadata(self.processes)
        if moved := {str(each.rank): ns for each, ns in offsets_ns.items() if ns}:
            self.metadata["marey_clock_offsets_ns"] = moved

    def batches(self, process: Process) -> Iterator[pl.DataFrame]:
        original = self._originals[process]
        offset_ns = self._offsets_ns.get(original, 0)
        for batch in self._whole.batches(original):
            times = [name for name in ("start_ns", "launch_ns") if name in batch.columns]
            yield batch.with_columns(pl.col(times) - offset_ns) if offset_ns else batch
        process.end_ns, process.recorded_ns = original.end_ns - offset_ns, original.recorded_ns
        process.has_stopped, process.thread_names = original.has_stopped, original.thread_names
        process.overwritten_ns = original.overwritten_ns


def _overlaps(from_ns: int | None, to_ns: int | None) -> pl.Expr:
    start = pl.col("start_ns")
    is_after = True if from_ns is None else start + pl.col("duration_ns").clip(1) > from_ns
    return pl.all_horizontal(is_after, True if to_ns is None else start < to_ns)


class Cut:
    """The events within the limits, each of them whole. Health counts the others."""

    def __init__(self, whole: EventStream, limits: Limits) -> None:
        self.processes, self.metadata = whole.processes, whole.metadata
        self._whole, self._limits = whole, limits
        self._origin_ns = min((process.start_ns for process in self.processes), default=0)
        self._left_out: dict[str, int] = {}
        self._kept = 0
        self._steps = None if limits.steps is None else self._find_steps(limits.steps)

    def _find_steps(self, wanted: range | int) -> pl.DataFrame:
        columns = dict.fromkeys(("rank", "step", "start_ns", "duration_ns"), pl.Int64)
        ranges = (
            batch.filter(pl.col("lane") == STEP_LANE).select(*columns)
            for process in self.processes
            for batch in self._whole.batches(process)
        )
        steps = pl.concat([pl.DataFrame(schema=columns), *ranges])
        numbers = steps["step"].drop_nulls().unique().sort().to_list()
        if not numbers:
            raise TraceError(
                "the trace has no steps. Call marey.step() or the profiler's step() in the loop, "
                "or cut by time with --from and --to."
            )
        chosen = (
            numbers[:wanted] if isinstance(wanted, int) else [n for n in numbers if n in wanted]
        )
        if not chosen:
            raise TraceError(
                f"the trace has none of those steps. For all that it has, give "
                f"--steps {numbers[0]}:{numbers[-1] + 1}"
            )
        return steps.filter(pl.col("step").is_in(chosen))

    def _rules(self, process: Process) -> Iterator[tuple[str, pl.Expr]]:
        """What to call the events that each rule leaves out, and those that it keeps."""
        from_ns, to_ns, _, shortest_ns = self._limits
        if from_ns is not None or to_ns is not None:
            window = [None if ns is None else self._origin_ns + ns for ns in (from_ns, to_ns)]
            yield "outside --from and --to", _overlaps(*window)
        if self._steps is not None:
            own = self._steps.filter(pl.col("rank").eq_missing(process.rank))
            steps = self._steps if own.is_empty() else own
            start = pl.col("start_ns")
            during = steps.select(start.min(), end=(start + pl.col("duration_ns")).max()).row(0)
            is_chosen = pl.col("step").is_in(self._steps["step"].unique().implode())
            # Workers count no steps, and work launched before the trace has none.
            yield "outside --steps", pl.coalesce(is_chosen, _overlaps(*during))
        if shortest_ns is not None:
            stays = (pl.col("category") == "counter") | (pl.col("lane") == STEP_LANE)
            yield "shorter than --min-duration", stays | (pl.col("duration_ns") >= shortest_ns)

    def batches(self, process: Process) -> Iterator[pl.DataFrame]:
        rules = list(self._rules(process))
        for batch in self._whole.batches(process):
            for reason, is_kept in rules:
                before, batch = batch.height, batch.filter(is_kept)
                self._left_out[reason] = self._left_out.get(reason, 0) + before - batch.height
            self._kept += batch.height
            yield batch

    def left_out(self) -> str | None:
        reasons = [f"{count:,} {reason}" for reason, count in self._left_out.items() if count]
        total = self._kept + sum(self._left_out.values())
        kept = f"{self._kept:,} of {total:,} events"
        return f"kept {kept}, and left out {', '.join(reasons)}." if reasons else None

    def check_any_kept(self) -> None:
        if not self._kept and (left_out := self.left_out()):
            seconds = (max(each.end_ns for each in self.processes) - self._origin_ns) / 1e9
            raise TraceError(
                f"nothing was written, since the cut {left_out} The trace is {seconds:.3f}s long."
            )

    def health(self) -> list[HealthEntry]:
        if (left_out := self.left_out()) is None:
            return self._whole.health()
        count = sum(self._left_out.values())
        entry: HealthEntry = {"code": "cut", "message": f"The export {left_out}", "count": count}
        return [*self._whole.health(), entry]

"""Finds the steps of a trace that marks none, and tells the steady ones from the start-up."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from marey.analysis.engine import intervals
from marey.trace.stream import STEP_LANE, Process

# Optimizers that follow one another this closely, for their length, end the same step.
_BACK_TO_BACK = 0.05
_SLOW_START = 2


def steps_of_optimizers(events: pl.DataFrame, processes: Sequence[Process]) -> pl.DataFrame:
    """Each ends with an optimizer's step. Step 0 begins with the process."""
    calls = events.filter(
        pl.col("name").str.starts_with("Optimizer.step#"), pl.col("tid").is_not_null(), "finished"
    )
    if calls.is_empty():
        return calls
    starts = {process.pid: process.start_ns for process in processes}
    each = calls.partition_by("pid", as_dict=True)
    ranges = [_ranges(own, starts.get(own["pid"][0])) for own in each.values()]
    return pl.concat(ranges).select(events.columns).sort("start_ns", "pid")


def _ranges(calls: pl.DataFrame, start_ns: int | None) -> pl.DataFrame:
    calls = intervals.outermost(calls)
    # Of several optimizers, the one that runs most often, and last.
    counts = calls.group_by("name").agg(pl.len(), pl.col("start_ns").min())
    calls = calls.filter(name=counts.sort("len", "start_ns")["name"][-1])
    until_next = pl.col("start_ns").shift(-1) - pl.col("end_ns")
    neighbours = pl.min_horizontal(until_next.shift(), until_next.shift(-1))
    is_followed = (until_next < _BACK_TO_BACK * neighbours) & (until_next < pl.col("duration_ns"))
    calls = calls.filter(~is_followed.fill_null(False))
    first_ns = calls["start_ns"][0] if start_ns is None else min(start_ns, calls["start_ns"][0])
    number = pl.int_range(pl.len(), dtype=pl.Int64)
    return calls.with_columns(
        start_ns=pl.col("end_ns").shift(fill_value=first_ns),
        id=pl.lit(None, pl.Int64),
        step=number,
        name=pl.format("ProfilerStep#{}", number),
        lane=pl.lit(STEP_LANE, pl.Int64),
        self_ns=pl.lit(0, pl.Int64),
    ).with_columns(duration_ns=intervals.LENGTH)


def label_steps(events: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """By the steps of the process that has most."""
    if steps.is_empty():
        return events
    own = steps.filter(pid=busiest(steps, "pid"))
    edges = pl.concat([own["start_ns"].head(1), own["end_ns"]])
    index = edges.search_sorted(events["launch_ns"].fill_null(events["start_ns"]), "right")
    numbers = pl.Series([None, *own["step"], None], dtype=pl.Int64)
    return events.with_columns(step=numbers.gather(index))


def busiest(rows: pl.DataFrame, column: str) -> int:
    """The commonest value, or the lowest of those."""
    value: int = rows[column].drop_nulls().mode().sort()[0]
    return value


def whole(steps: pl.DataFrame, process: Process) -> pl.DataFrame:
    """Without what follows the last call of step(), which runs to the end of the recording."""
    if steps.height < 2:
        return steps
    last = steps.row(-1, named=True)
    is_stub = last["duration_ns"] * 10 < steps["duration_ns"].head(-1).sort()[steps.height // 2 - 1]
    return steps.head(-1) if is_stub or last["end_ns"] >= process.end_ns else steps


def steady(steps: pl.DataFrame, process: Process) -> pl.DataFrame:
    """The whole steps after the start-up. That is step 0, and step 1 too if it is slow."""
    later = whole(steps, process).filter(pl.col("step") != 0)
    if later.height > 1 and later["step"][0] == 1:
        others = later["duration_ns"].tail(-1).sort()
        if later["duration_ns"][0] > _SLOW_START * others[others.len() // 2]:
            return later.tail(-1)
    return later

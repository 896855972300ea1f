"""The window: the time for which a process's events were kept. Totals and shares lie within it."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from marey.analysis.engine import intervals
from marey.trace.stream import Process

# An event's part of its name's total. A name inside itself counts once, by its outermost call.
TOTAL_NS = pl.col("duration_ns") * ~pl.col("recursive").fill_null(False)

_TIMES = intervals.NOTHING.schema
_END_NS = pl.col("start_ns") + pl.col("duration_ns")


def window_of(process: Process) -> pl.DataFrame:
    """A cover. The process's batches must have been read."""
    return pl.DataFrame(process.windows, _TIMES, orient="row")


def between_windows(processes: Sequence[Process]) -> pl.DataFrame:
    """A cover of the time between cycles. Nothing is known of it, so none is idle."""
    gaps = [(it.start_ns + start, it.start_ns + end) for it in processes for start, end in it.gaps]
    return intervals.union(pl.DataFrame(gaps, _TIMES, orient="row")) if gaps else intervals.NOTHING


def without_overwritten_time(events: pl.DataFrame, process: Process) -> pl.DataFrame:
    """A ring also keeps open spans, and the last events of idle threads, from before its window."""
    start_ns = process.start_ns + process.overwritten_ns
    if not process.overwritten_ns or not (events["start_ns"] < start_ns).any():
        return events
    kept = events.filter(start_ns <= _END_NS)
    kept = within(kept, intervals.between(start_ns, intervals.FOREVER))
    return kept.with_columns(pl.col("start_ns").clip(start_ns))


def within(events: pl.DataFrame, cover: pl.DataFrame) -> pl.DataFrame:
    """The events, with only the `duration_ns` and `self_ns` that they have inside the cover."""
    inside_ns = intervals.overlap_ns(events.select("start_ns", end_ns=_END_NS), cover)
    events = events.with_columns(inside_ns=inside_ns)
    cut = events.filter(pl.col("inside_ns") > 0, pl.col("inside_ns") < pl.col("duration_ns"))
    of_children = (
        events.select("parent_id", "tid", "lane", "inside_ns")
        .join(cut.select("tid", "lane", parent_id="id"), ["parent_id", "tid", "lane"], "semi")
        .group_by("parent_id")
        .agg(pl.col("inside_ns").sum())
    )
    children_ns = pl.col("id").replace_strict(
        of_children["parent_id"], of_children["inside_ns"], default=0, return_dtype=pl.Int64
    )
    return events.with_columns(
        duration_ns="inside_ns",
        self_ns=pl.min_horizontal("self_ns", (pl.col("inside_ns") - children_ns).clip(0)),
    ).drop("inside_ns")

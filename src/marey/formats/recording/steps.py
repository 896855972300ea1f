"""Gives events their step, and each step a range, from the moments when steps began."""

from __future__ import annotations

import polars as pl

from marey.trace.stream import AFTER_LAST_STEP, STEP_LANE

# The time, the number of the step that began, the thread, and whether the step is recorded.
Mark = tuple[int, int, int, bool]

_SCHEMA = {"start_ns": pl.Int64, "step": pl.Int64, "tid": pl.Int64, "is_recorded": pl.Boolean}


class Steps:
    """`known_from_ns` is where the marks start: later than the capture, once a ring wraps.

    `has_lead_in` says that the time from there to the first mark is a recorded step too.
    """

    def __init__(self, marks: list[Mark], known_from_ns: int, *, has_lead_in: bool) -> None:
        marks = sorted(
            (mark for mark in marks if mark[0] >= known_from_ns), key=lambda mark: mark[0]
        )
        if marks and marks[0][1] > 0:
            marks.insert(0, (known_from_ns, marks[0][1] - 1, marks[0][2], has_lead_in))
        self._marks = pl.DataFrame(marks, schema=_SCHEMA, orient="row")
        self._numbers = pl.concat([pl.Series([None], dtype=pl.Int64), self._marks["step"]])

    def label(self, batch: pl.DataFrame) -> pl.DataFrame:
        if self._marks.is_empty():
            return batch
        times = batch["start_ns"]
        if "launch_ns" in batch.columns:  # The GPU may still be at one step's work in the next.
            times = batch["launch_ns"].fill_null(times)
        index = self._marks["start_ns"].search_sorted(times, side="right")
        return batch.with_columns(step=self._numbers.gather(index))

    def ranges(self, first_id: int, end_ns: int, *, is_last_finished: bool) -> pl.DataFrame:
        """They have their own lane and no self time, since a step may begin inside any span."""
        start = pl.col("start_ns")
        timed = self._marks.with_columns(
            duration_ns=(start.shift(-1, fill_value=end_ns) - start).clip(0),
            finished=start.shift(-1).is_not_null() | is_last_finished,
            args=pl.when(start.shift(-1).is_null() & is_last_finished)
            .then(pl.lit(AFTER_LAST_STEP))
            .otherwise(pl.lit("{}")),
        )
        return timed.filter("is_recorded").with_columns(
            id=pl.int_range(pl.len()) + first_id,
            name=pl.format("ProfilerStep#{}", "step"),
            category=pl.lit("user_annotation"),
            lane=pl.lit(STEP_LANE, pl.Int64),
            self_ns=pl.lit(0, pl.Int64),
            recursive=pl.lit(False),
        )

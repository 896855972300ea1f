"""Gives events their step, and each step a range, from the moments when `step()` was called."""

from __future__ import annotations

import polars as pl

from marey.trace.stream import STEP_LANE


class Steps:
    """`calls` has the time, the number of the step that began, and the thread, of each call.

    `known_from_ns` is where the record of calls starts: later than the capture, once a ring wraps.
    """

    def __init__(
        self, calls: list[tuple[int, int, int]], first_step: int | None, known_from_ns: int
    ) -> None:
        calls = sorted(call for call in calls if call[0] >= known_from_ns)
        self._has_calls = bool(calls)
        if calls:
            calls.insert(0, (known_from_ns, calls[0][1] - 1, calls[0][2]))
        elif first_step:
            calls = [(known_from_ns, first_step, 0)]
        schema = dict.fromkeys(("start_ns", "step", "tid"), pl.Int64)
        self._steps = pl.DataFrame(calls, schema=schema, orient="row")
        self._numbers = pl.concat([pl.Series([None], dtype=pl.Int64), self._steps["step"]])

    def label(self, batch: pl.DataFrame) -> pl.DataFrame:
        if self._steps.is_empty():
            return batch
        index = self._steps["start_ns"].search_sorted(batch["start_ns"], side="right")
        return batch.with_columns(step=self._numbers.gather(index))

    def ranges(self, first_id: int, end_ns: int, *, is_last_finished: bool) -> pl.DataFrame:
        """They have their own lane and no self time, since a step may begin inside any span."""
        start = pl.col("start_ns")
        return self._steps.filter(self._has_calls).with_columns(
            id=pl.int_range(pl.len()) + first_id,
            name=pl.format("ProfilerStep#{}", "step"),
            category=pl.lit("user_annotation"),
            lane=pl.lit(STEP_LANE, pl.Int64),
            duration_ns=(start.shift(-1, fill_value=end_ns) - start).clip(0),
            self_ns=pl.lit(0, pl.Int64),
            finished=start.shift(-1).is_not_null() | is_last_finished,
            args=pl.lit("{}"),
            recursive=pl.lit(False),
        )

"""What each thread was in the middle of, when a process was killed or its ring was dumped."""

from __future__ import annotations

from typing import Any

import polars as pl

from marey.trace.stream import SAMPLE_LANE, STEP_LANE, Process

_COLUMNS = ("tid", "lane", "id", "name", "category", "start_ns", "duration_ns")
_MOST_FOR_A_THREAD = 200


class OpenEvents:
    def __init__(self) -> None:
        self._parts: list[pl.DataFrame] = []

    def note(self, batch: pl.DataFrame) -> pl.DataFrame:
        """Returns the batch."""
        if not batch["finished"].all():
            self._parts.append(batch.filter(~pl.col("finished")).select(_COLUMNS))
        return batch

    def by_thread(self, process: Process) -> list[dict[str, Any]]:
        """The main thread comes first. Each list ends with what began last."""
        if process.has_stopped or not self._parts:
            return []
        events = pl.concat(self._parts).drop_nulls("tid").sort("start_ns", "id")
        threads = []
        for (tid,), own in events.partition_by("tid", as_dict=True).items():
            assert isinstance(tid, int)
            is_sample, shown = pl.col("lane") == SAMPLE_LANE, ("name", "category", "duration_ns")
            timed = own.filter(~is_sample).sort(pl.col("lane") != STEP_LANE, maintain_order=True)
            threads.append(
                {
                    "tid": tid,
                    "name": process.thread_names.get(tid),
                    "events": timed.select(shown).tail(_MOST_FOR_A_THREAD).to_dicts(),
                    "frames": own.filter(is_sample)
                    .select(shown)
                    .tail(_MOST_FOR_A_THREAD)
                    .to_dicts(),
                }
            )
        return sorted(threads, key=lambda each: (each["tid"] != process.pid, not each["events"]))

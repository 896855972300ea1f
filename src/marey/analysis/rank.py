"""One rank's events in memory, which is what each question is asked of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import polars as pl

from marey.trace.stream import BATCH_COLUMNS, DETAIL_COLUMNS, DEVICE_WORK, STEP_LANE, Process

_COLUMNS = {**BATCH_COLUMNS, **DETAIL_COLUMNS}


class Rank:
    """`events` has every batch column and detail column, and `end_ns`, in no set order."""

    def __init__(self, processes: Sequence[Process], batches: Iterable[pl.DataFrame]) -> None:
        self.processes = list(processes)
        whole = pl.concat([pl.DataFrame(schema=_COLUMNS), *batches], how="diagonal", rechunk=False)
        self.events = whole.with_columns(end_ns=pl.col("start_ns") + pl.col("duration_ns"))

    @cached_property
    def work(self) -> pl.DataFrame:
        """Kernels, copies and sets, in order of start."""
        return self.events.filter(pl.col("category").is_in(DEVICE_WORK)).sort("start_ns", "id")

    @cached_property
    def steps(self) -> pl.DataFrame:
        """The steps' ranges, in order of start."""
        return self.events.filter(pl.col("lane") == STEP_LANE).sort("start_ns")

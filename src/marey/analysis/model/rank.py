"""One rank's events in memory, which is what each question is asked of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import polars as pl

from marey.analysis.engine.tree import Tree
from marey.analysis.model.step_ranges import label_steps, steps_of_optimizers
from marey.trace.stream import BATCH_COLUMNS, DETAIL_COLUMNS, DEVICE_WORK, STEP_LANE, Process

_COLUMNS = {**BATCH_COLUMNS, **DETAIL_COLUMNS}


class Rank:
    """`events` has every batch column and detail column, and `end_ns`, in no set order.

    `steps` has the steps' ranges, in order of start. Where none is marked, they are made from the
    optimizer's steps: those are not among the events, but give the events their `step`.
    """

    def __init__(self, processes: Sequence[Process], batches: Iterable[pl.DataFrame]) -> None:
        self.processes = list(processes)
        whole = pl.concat([pl.DataFrame(schema=_COLUMNS), *batches], how="diagonal", rechunk=False)
        self.events = whole.with_columns(end_ns=pl.col("start_ns") + pl.col("duration_ns"))
        self.steps = self.events.filter(pl.col("lane") == STEP_LANE).sort("start_ns")
        if self.steps.is_empty():
            self.steps = steps_of_optimizers(self.events, self.processes)
            self.events = label_steps(self.events, self.steps)

    @cached_property
    def work(self) -> pl.DataFrame:
        """Kernels, copies and sets, in order of start."""
        return self.events.filter(pl.col("category").is_in(DEVICE_WORK)).sort("start_ns", "id")

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.events)

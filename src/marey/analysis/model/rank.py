"""One rank's events in memory, which is what each question is asked of."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

import polars as pl

from marey.analysis.engine.tree import Tree
from marey.analysis.model import steps
from marey.analysis.model.window import without_overwritten_time
from marey.trace.stream import BATCH_COLUMNS, DETAIL_COLUMNS, DEVICE_WORK, Process

_COLUMNS = {**BATCH_COLUMNS, **DETAIL_COLUMNS}


class Rank:
    """`events` are those of the window, with every batch and detail column and `end_ns`.

    `steps` has the whole steps' ranges, in order of start. Inferred ones are not among the events,
    but give the events their `step`.
    """

    def __init__(self, processes: Sequence[Process], batches: Iterable[pl.DataFrame]) -> None:
        self.processes = list(processes)
        whole = pl.concat([pl.DataFrame(schema=_COLUMNS), *batches], how="diagonal", rechunk=False)
        if any(each.overwritten_ns for each in processes):
            whole = pl.concat(
                without_overwritten_time(whole.filter(pid=each.pid), each) for each in processes
            )
        self.events = whole.with_columns(end_ns=pl.col("start_ns") + pl.col("duration_ns"))
        if (ranges := self.events.filter(steps.IS_STEP_RANGE)).height:
            self.steps = steps.marked(ranges, processes)
        else:
            self.steps = steps.inferred(self.events, processes)
            self.events = steps.label_steps(self.events, self.steps)

    @cached_property
    def work(self) -> pl.DataFrame:
        """Kernels, copies and sets, in order of start."""
        return self.events.filter(pl.col("category").is_in(DEVICE_WORK)).sort("start_ns", "id")

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.events)

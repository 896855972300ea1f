"""One rank's events in memory, which is what each question is asked of."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

import polars as pl

from marey.analysis.engine.tree import Tree
from marey.analysis.model import steps
from marey.analysis.model.window import END_NS, in_window, is_partial, steps_in_window
from marey.trace.stream import BATCH_COLUMNS, DETAIL_COLUMNS, DEVICE_WORK, Process

_COLUMNS = {**BATCH_COLUMNS, **DETAIL_COLUMNS}


class Rank:
    """`events` are those of the window, with every batch and detail column and `end_ns`.

    `steps` has the whole steps' ranges, in order of start. Inferred ones are not among the events,
    but give the events their `step`. A pause lies between `start_ns` and `end_ns`, but is no part
    of `duration_ns`.
    """

    def __init__(self, processes: Sequence[Process], batches: Iterable[pl.DataFrame]) -> None:
        self.processes = list(processes)
        whole = pl.concat([pl.DataFrame(schema=_COLUMNS), *batches], how="diagonal", rechunk=False)
        self.events = whole.with_columns(end_ns=END_NS)
        if any(map(is_partial, processes)):
            own = (in_window([self.events.filter(pid=each.pid)], each) for each in processes)
            self.events = pl.concat(itertools.chain.from_iterable(own))
        if (ranges := self.events.filter(steps.IS_STEP_RANGE)).height:
            self.steps = steps.marked(ranges, processes)
        else:
            self.steps = steps.inferred(self.events, processes)
            self.events = steps.label_steps(self.events, self.steps)
        self.steps = steps_in_window(self.steps, processes)

    @cached_property
    def work(self) -> pl.DataFrame:
        """Kernels, copies and sets, in order of start."""
        return self.events.filter(pl.col("category").is_in(DEVICE_WORK)).sort("start_ns", "id")

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.events)

"""The steps of a trace that marks none, as the analyses find them."""

from __future__ import annotations

import polars as pl

from marey.analysis.model.steps import inferred, label_steps
from marey.formats.opening import by_rank
from marey.trace.stream import STEP_LANE, Process


class ImpliedSteps:
    def __init__(self) -> None:
        self._calls: dict[Process, list[pl.DataFrame]] = {}
        self._marking: set[Process] = set()
        self._steps_of_rank: dict[Process, pl.DataFrame] = {}

    def note(self, process: Process, batch: pl.DataFrame) -> None:
        if process in self._marking or (batch["lane"] == STEP_LANE).any():
            self._marking.add(process)
        elif (is_call := batch["name"].str.starts_with("Optimizer.step#")).any():
            self._calls.setdefault(process, []).append(batch.filter(is_call))

    def settle(self, processes: list[Process]) -> dict[Process, pl.DataFrame]:
        """Each process's own steps, as events. All batches must have been noted."""
        for rank in by_rank(processes):
            calls = [batch for each in rank for batch in self._calls.get(each, [])]
            if calls and self._marking.isdisjoint(rank):
                events = pl.concat(calls, how="diagonal").with_columns(
                    end_ns=pl.col("start_ns") + pl.col("duration_ns"), parent_id=None, args=None
                )
                steps = inferred(events.cast(calls[0].schema), rank)
                self._steps_of_rank |= dict.fromkeys(rank, steps)
        own = {each: steps.filter(pid=each.pid) for each, steps in self._steps_of_rank.items()}
        return {process: steps for process, steps in own.items() if steps.height}

    def step_at(self, process: Process, times_ns: pl.Series) -> pl.Series | None:
        """None where steps are not implied."""
        steps = self._steps_of_rank.get(process)
        if steps is None or steps.is_empty():
            return None
        times = pl.DataFrame({"start_ns": times_ns, "launch_ns": times_ns})
        return label_steps(times, steps)["step"]

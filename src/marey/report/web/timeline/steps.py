"""The steps that the timeline draws: those marked, or else those that the analyses find."""

from __future__ import annotations

import polars as pl

from marey.analysis.model.steps import inferred, label_steps
from marey.formats.opening import by_rank
from marey.trace.stream import AFTER_LAST_STEP, STEP_LANE, Process


class Steps:
    def __init__(self) -> None:
        self._calls: dict[Process, list[pl.DataFrame]] = {}
        self._marked: dict[Process, list[pl.DataFrame]] = {}
        self._steps_of_rank: dict[Process, pl.DataFrame] = {}

    def note(self, process: Process, batch: pl.DataFrame) -> pl.DataFrame:
        """Returns what is to be drawn of the batch."""
        if (is_step := batch["lane"] == STEP_LANE).any():
            if (is_tail := is_step & batch["args"].eq_missing(AFTER_LAST_STEP)).any():
                batch, is_step = batch.filter(~is_tail), is_step.filter(~is_tail)
            ranges = batch.select("step", "start_ns", "duration_ns").filter(is_step)
            self._marked.setdefault(process, []).append(ranges)
        elif process not in self._marked:
            if (is_call := batch["name"].str.starts_with("Optimizer.step#")).any():
                self._calls.setdefault(process, []).append(batch.filter(is_call))
        return batch

    def settle(self, processes: list[Process]) -> dict[Process, pl.DataFrame]:
        """Each process's implied steps, as events. All batches must have been noted."""
        for rank in by_rank(processes):
            calls = [batch for each in rank for batch in self._calls.get(each, [])]
            if calls and self._marked.keys().isdisjoint(rank):
                events = pl.concat(calls, how="diagonal").with_columns(
                    end_ns=pl.col("start_ns") + pl.col("duration_ns"), parent_id=None, args=None
                )
                steps = inferred(events.cast(calls[0].schema), rank)
                self._steps_of_rank |= dict.fromkeys(rank, steps)
        own = {each: steps.filter(pid=each.pid) for each, steps in self._steps_of_rank.items()}
        return {process: steps for process, steps in own.items() if steps.height}

    def of_rank(self, rank: list[Process]) -> pl.DataFrame:
        """The `step`, `start_ns` and `duration_ns` of those that are drawn."""
        columns = dict.fromkeys(("step", "start_ns", "duration_ns"), pl.Int64)
        marked = [ranges for each in rank for ranges in self._marked.get(each, [])]
        implied = self._steps_of_rank.get(rank[0], pl.DataFrame(schema=columns))
        return pl.concat([*marked, implied.select(*columns)]).drop_nulls()

    def implied_at(self, process: Process, times_ns: pl.Series) -> pl.Series | None:
        """None where steps are not implied."""
        steps = self._steps_of_rank.get(process)
        if steps is None or steps.is_empty():
            return None
        times = pl.DataFrame({"start_ns": times_ns, "launch_ns": times_ns})
        return label_steps(times, steps)["step"]

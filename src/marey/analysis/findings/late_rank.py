"""Finds a rank that keeps the others waiting, step after step."""

from __future__ import annotations

import polars as pl

from marey.analysis.engine.scale import Reduced, stack
from marey.analysis.findings.local import Problem, shortened
from marey.analysis.model.rank import Rank
from marey.analysis.questions import stragglers
from marey.base.units import format_duration
from marey.trace.errors import NoDataError

_DOING = {
    "data_loading": "loading data",
    "garbage_collection": "collecting garbage",
    "compilation": "compiling",
    "kernel": "running kernels",
    "copy": "copying",
    "host": "on the host",
}


def arrivals_of(rank: Rank, self_times: pl.DataFrame | None) -> pl.DataFrame | None:
    """What the verdict needs of the rank. `rank` has too few host events to give `self_times`."""
    try:
        table = stragglers.reduce(rank, self_times)
    except NoDataError:
        return None
    kept = table.filter(pl.col("is_judged").fill_null(True))
    # A few rows of a large table would keep all of its text in memory.
    return pl.DataFrame(kept.to_dict(as_series=False), kept.schema)


def find_late_rank(ranks: list[Reduced[pl.DataFrame]]) -> tuple[int, Problem] | None:
    """Raises NoDataError if no collective is in the traces of two ranks."""
    if len(ranks) < 2:
        raise NoDataError("there is only one rank.")
    table, verdict = stragglers.compare(stack(ranks))
    if verdict is None:
        return None
    latest = table.row(0, named=True)
    explained_ns = verdict.time_ns * latest["cause_ns"] / latest["late_ns"]
    evidence = (
        f"It came last to {latest['last']:,} of {latest['collectives']:,} collectives, and spent "
        f"{format_duration(explained_ns)} more than the others "
        f"{_DOING.get(latest['cause'], latest['cause'])}"
    )
    if latest["culprit"] is not None:
        evidence += f", in {shortened(latest['culprit'])}"
    problem = Problem("straggler", verdict.time_ns, verdict.period_ns, verdict.start_ns, evidence)
    return latest["rank"], problem

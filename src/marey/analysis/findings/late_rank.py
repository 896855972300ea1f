"""Finds a rank that keeps the others waiting, step after step."""

from __future__ import annotations

from typing import NamedTuple

import polars as pl

from marey.analysis.engine import intervals
from marey.analysis.engine.scale import Reduced, stack
from marey.analysis.findings.local import Problem, shortened
from marey.analysis.model.rank import Rank
from marey.analysis.questions import stragglers
from marey.base.units import format_duration
from marey.trace.errors import NoDataError

_LEAST_SHARE = 0.15
_LEAST_NS_A_ROUND = 2_000_000
_LEAST_SHARE_OF_ROUNDS = 0.7
_FEWEST_ROUNDS, _FAR_LATER = 3, 5
# Of each rank, so that thousands of ranks fit in memory.
_MOST_CALLS = 400
_MOST_NAMES = 32
_IS_CALL = pl.col("collective").is_not_null()
_DOING = {
    "data_loading": "loading data",
    "garbage_collection": "collecting garbage",
    "compilation": "compiling",
    "kernel": "running kernels",
    "copy": "copying",
    "host": "on the host",
}


class Arrivals(NamedTuple):
    table: pl.DataFrame  # As the stragglers question reduces a rank, for some of the steady steps.
    period_ns: int
    sampled: float  # The share of the steady calls that the table has.


def arrivals_of(rank: Rank, period: pl.DataFrame, names: pl.DataFrame) -> Arrivals | None:
    """`names` has the self times, since `rank` has too few of the host's events to give them."""
    try:
        table = stragglers.reduce(rank)
    except NoDataError:
        return None
    calls = table.filter(_IS_CALL)
    if period["step"].count():
        calls = kept = calls.filter(pl.col("step").is_in(period["step"].implode()))
        stride = min(calls.height // _MOST_CALLS + 1, period.height) | 1  # Odd, to miss no rhythm.
        if stride > 1 and period.height > 2:
            kept = calls.filter(pl.col("step") % stride == 0)
    else:  # The first call waits for the slowest start-up.
        calls = calls.with_columns(pl.col("since_ns") * (pl.int_range(pl.len()) > 0))
        kept = calls.with_columns(step=pl.lit(None, pl.Int64)).head(_MOST_CALLS)
    kept = kept.head(2 * _MOST_CALLS)
    if kept.is_empty():
        return None
    on_host = names.sort(-pl.col("self_ns"), "name").head(_MOST_NAMES)
    totals = [
        table.filter(~_IS_CALL, pl.col("cause") != "host").head(_MOST_NAMES),
        on_host.select("name", cause=pl.lit("host"), total_ns="self_ns"),
    ]
    table = _detached(pl.concat([kept, *totals], how="diagonal"))
    return Arrivals(table, intervals.length_ns(period), kept.height / calls.height)


def _detached(table: pl.DataFrame) -> pl.DataFrame:
    """A few rows of a large table would keep all of its text in memory."""
    return pl.DataFrame(table.to_dict(as_series=False), table.schema)


def _leads(table: pl.DataFrame, rank: int, source: str) -> pl.DataFrame:
    """For each step, or each call if there are none: how much longer the others were in there."""
    member = ("rank", "source")
    calls = table.filter(_IS_CALL).select(*member, "step", "start_ns", "duration_ns")
    rounds = (
        calls.with_columns(round=pl.coalesce("step", pl.int_range(pl.len()).over(member)))
        .group_by(*member, "round")
        .agg(pl.col("start_ns").min(), pl.col("duration_ns").sum())
    )
    is_own = (pl.col("rank") == rank) & (pl.col("source") == source)
    others = rounds.filter(~is_own).group_by("round").agg(usual=pl.col("duration_ns").median())
    leads = rounds.filter(is_own).join(others, on="round")
    if not calls["step"].count():
        leads = leads.filter(pl.col("round") > 0)
    lead_ns = (pl.col("usual") - pl.col("duration_ns")).cast(pl.Int64)
    return leads.select("start_ns", lead_ns=lead_ns).sort("lead_ns", "start_ns")


def find_late_rank(ranks: list[Reduced[Arrivals]]) -> tuple[int, Problem] | None:
    """Raises NoDataError if no collective is in the traces of two ranks."""
    if len(ranks) < 2:
        raise NoDataError("there is only one rank.")
    table = stack([Reduced(each.rank, each.source, each.value.table) for each in ranks])
    latest, runner_up = stragglers.combine(table).head(2).to_dicts()
    rank, source = latest["rank"], latest["source"]
    own = next(each.value for each in ranks if (each.rank, each.source) == (rank, source))
    leads = _leads(table, rank, source)
    if leads.is_empty():
        return None
    # On a busy machine the ranks take turns at being late, and those turns cancel out.
    late_ns = min(latest["late_ns"], int(leads["lead_ns"].sum()))
    least_ns = max(_LEAST_SHARE * own.period_ns * own.sampled, _LEAST_NS_A_ROUND * leads.height)
    times_late = (leads["lead_ns"] > least_ns / leads.height / 2).sum()
    is_habit = times_late >= _LEAST_SHARE_OF_ROUNDS * leads.height
    stands_out = times_late >= _FEWEST_ROUNDS and late_ns > _FAR_LATER * runner_up["late_ns"]
    if late_ns < least_ns or not (is_habit or stands_out):
        return None
    evidence = (
        f"It came last to {latest['last']:,} of {latest['collectives']:,} collectives, and spent "
        f"{format_duration(min(latest['cause_ns'], late_ns) / own.sampled)} more than the others "
        f"{_DOING.get(latest['cause'], latest['cause'])}"
    )
    if latest["culprit"] is not None:
        evidence += f", in {shortened(latest['culprit'])}"
    time_ns = min(int(late_ns / own.sampled), own.period_ns)
    return rank, Problem("straggler", time_ns, own.period_ns, leads["start_ns"][-1], evidence)

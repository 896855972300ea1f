"""Which ranks keep the others waiting at collectives, and what they were doing instead.

One row for each rank, the latest first. `late_ns` adds up how much later than the median rank it
arrived at each of its matched `collectives`, counting no moment twice. `last` is how often it
arrived last, `wait_ns` is its own waiting, and `span_ns` is the time that its collectives
cover. `cause` is what it spent more time on than the other ranks did since the collective before:
`data_loading`, `garbage_collection`, `compilation`, `kernel`, `copy`, or else `host`. `cause_ns` is
the part of `late_ns` that this explains, and `culprit` names the event of that kind on which it
spent the most time beyond the other ranks.
"""

from __future__ import annotations

import polars as pl

from marey.analysis.model.collective_calls import calls_of, is_collective
from marey.analysis.model.kinds import COMPILATION, DATA_LOADING, is_garbage_collection, is_named
from marey.analysis.model.rank import Rank
from marey.analysis.questions.collectives import split
from marey.analysis.questions.question import Question
from marey.trace.errors import NoDataError
from marey.trace.stream import STEP_LANE

# A moment that has several of these goes to the first.
_CAUSES = ("garbage_collection", "compilation", "data_loading", "kernel", "copy")
_NAMES_KEPT = 64


def _with_causes(rank: Rank) -> pl.DataFrame:
    workers = [process.pid for process in rank.processes if process.is_worker]
    events = rank.events.filter(~pl.col("pid").is_in(workers), pl.col("lane") != STEP_LANE)
    category = pl.col("category")
    cause = (
        pl.when(is_collective(events))
        .then(None)
        .when(category == "kernel")
        .then(pl.lit("kernel"))
        .when(category.is_in(["gpu_memcpy", "gpu_memset"]))
        .then(pl.lit("copy"))
        .when(pl.col("device").is_not_null())
        .then(None)
        .when(is_garbage_collection(events))
        .then(pl.lit("garbage_collection"))
        .when(is_named(events, COMPILATION))
        .then(pl.lit("compilation"))
        .when(is_named(events, DATA_LOADING))
        .then(pl.lit("data_loading"))
        .otherwise(pl.lit("host"))
    )
    columns = ("name", "category", "start_ns", "end_ns", "duration_ns", "self_ns")
    return events.select(*columns, cause=cause).drop_nulls("cause")


def _covered_until(events: pl.DataFrame, moments: pl.DataFrame) -> pl.Series:
    """The time before each of the moments, which are in order, in which any event ran."""
    reach = pl.col("end_ns").cum_max()
    added = (reach - pl.max_horizontal("start_ns", reach.shift())).clip(0)
    steps = events.sort("start_ns").select("start_ns", reach=reach, covered=added.cum_sum())
    beyond = (pl.col("reach") - pl.col("start_ns")).clip(0)
    found = moments.select("start_ns").join_asof(steps, on="start_ns")
    return found.select((pl.col("covered") - beyond).fill_null(0)).to_series()


def _time_by_name(events: pl.DataFrame) -> pl.DataFrame:
    time = pl.when(pl.col("cause") == "host").then("self_ns").otherwise("duration_ns")
    totals = events.group_by("cause", "name").agg(total_ns=time.sum())
    in_order = totals.sort(-pl.col("total_ns"), "name")
    return in_order.filter(pl.int_range(pl.len()).over("cause") < _NAMES_KEPT)


def reduce(rank: Rank) -> pl.DataFrame:
    """The collectives, each with what led up to it, and after them the longest names' totals."""
    calls = calls_of(rank).with_row_index().sort("start_ns")
    events = _with_causes(rank)
    before = pl.zeros(calls.height, pl.Int64, eager=True)
    for count, cause in enumerate(_CAUSES, 1):
        covered = _covered_until(events.filter(pl.col("cause").is_in(_CAUSES[:count])), calls)
        own, before = covered - before, covered
        calls = calls.with_columns((own - own.shift(fill_value=0)).alias(cause))
    previous = pl.col("start_ns").shift().fill_null(rank.events["start_ns"].min())
    calls = calls.with_columns(since_ns=pl.col("start_ns") - previous).sort("index").drop("index")
    return pl.concat([calls, _time_by_name(events)], how="diagonal")


def _culprits(totals: pl.DataFrame, members: int) -> pl.DataFrame:
    total = pl.col("total_ns")
    of_others = (total.sum().over("cause", "name") - total) / max(members - 1, 1)
    return (
        totals.with_columns(excess=total - of_others)
        .sort(-pl.col("excess"), "name")
        .unique(["rank", "source", "cause"], keep="first")
        .select("rank", "source", "cause", "excess", "name")
    )


def combine(reduced: pl.DataFrame) -> pl.DataFrame:
    is_call = pl.col("collective").is_not_null()
    calls = split(reduced.filter(is_call).drop("cause", "name", "total_ns")).drop_nulls("match")
    if calls.is_empty():
        raise NoDataError(
            "no collective is in the traces of two ranks. Give several ranks of one job, "
            "recorded over the same steps."
        )
    duration = pl.col("duration_ns")
    behind = duration.quantile(0.5, "higher").over("match").cast(pl.Int64) - duration
    calls = calls.with_columns(late_ns=pl.min_horizontal(behind.clip(0), "since_ns"))

    def explained_by(cause: str) -> pl.Expr:
        usual = pl.col(cause).quantile(0.5, "lower").over("match").cast(pl.Int64)
        return pl.min_horizontal((pl.col(cause) - usual).clip(0), "late_ns").alias(cause)

    unexplained = (pl.col("late_ns") - pl.sum_horizontal(_CAUSES)).clip(0)
    ranks = (
        calls.with_columns(map(explained_by, _CAUSES))
        .group_by("member", "rank", "source")
        .agg(
            pl.col("host").first(),
            pl.col("late_ns", "wait_ns", *_CAUSES).sum(),
            collectives=pl.len().cast(pl.Int64),
            last=pl.col("is_last").sum().cast(pl.Int64),
            span_ns=pl.col("end_ns").max() - (pl.col("start_ns") - pl.col("since_ns")).min(),
            unexplained=unexplained.sum(),
        )
        .with_columns(
            cause_ns=pl.when(pl.col("late_ns") > 0).then(pl.max_horizontal(*_CAUSES, "unexplained"))
        )
    )
    named = {**{each: each for each in _CAUSES}, "unexplained": "host"}
    cause = pl.coalesce(
        pl.when(pl.col(column) == pl.col("cause_ns")).then(pl.lit(name))
        for column, name in named.items()
    )
    culprits = _culprits(reduced.filter(~is_call), ranks.height)
    return (
        ranks.with_columns(cause=cause)
        .join(culprits, on=["rank", "source", "cause"], how="left", nulls_equal=True)
        .sort(-pl.col("late_ns"), "member")
        .select(
            *("rank", "source", "host", "collectives", "last", "late_ns", "wait_ns", "span_ns"),
            *("cause", "cause_ns"),
            culprit=pl.when(pl.col("excess") >= pl.col("cause_ns") / 4).then("name"),
        )
    )


QUESTION = Question(reduce, combine)

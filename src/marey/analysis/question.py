"""A question reduces each rank to a small table, and then combines those."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import polars as pl

from marey.analysis.rank import Rank
from marey.analysis.scale import HERE, Reduced, Running, each_rank
from marey.trace.errors import TraceError
from marey.trace.opening import Job
from marey.trace.stream import EventStream, Process


class NoDataError(TraceError):
    """The trace lacks what this question needs. The message says what, and how to record it."""


class Question(NamedTuple):
    """Both functions are module-level ones, or partials of them, and may raise NoDataError."""

    reduce: Callable[[Rank], pl.DataFrame]
    # Gets all ranks' tables as one, after the columns `rank` and `source`.
    combine: Callable[[pl.DataFrame], pl.DataFrame] | None = None


def _reduce(
    reduce: Callable[[Rank], pl.DataFrame], stream: EventStream, processes: list[Process]
) -> pl.DataFrame | str:
    batches = (batch for process in processes for batch in stream.batches(process))
    try:
        return reduce(Rank(processes, batches))
    except NoDataError as error:
        return str(error)


def stack(tables: list[Reduced[pl.DataFrame]]) -> pl.DataFrame:
    """In order of rank, after the columns `rank` and `source`. A launcher has a null rank."""
    labelled = [
        each.value.with_columns(rank=pl.lit(each.rank, pl.Int64), source=pl.lit(each.source))
        for each in sorted(tables, key=lambda each: (each.rank is None, each.rank or 0))
    ]
    return pl.concat(labelled, how="diagonal_relaxed").select(
        "rank", "source", pl.exclude("rank", "source")
    )


def ask(question: Question, job: Job, running: Running = HERE) -> pl.DataFrame:
    """Raises NoDataError if no rank can answer. Those that cannot are named in the job's health."""
    answers = list(each_rank(job, functools.partial(_reduce, question.reduce), running))
    tables = [
        Reduced(each.rank, each.source, each.value)
        for each in answers
        if isinstance(each.value, pl.DataFrame)
    ]
    lacking = [each for each in answers if isinstance(each.value, str) and each.rank is not None]
    if not tables:
        raise NoDataError(lacking[0].value if lacking else "the trace has no events.")
    if lacking:
        ranks = ", ".join(str(each.rank) for each in lacking[:8]) + ", ..." * (len(lacking) > 8)
        message = f"Rank {ranks} is left out: {lacking[0].value}"
        job.health.append({"code": "no_data", "message": message, "count": len(lacking)})
    table = stack(tables)
    table = table if question.combine is None else question.combine(table)
    is_repeated = any(entry["code"] == "rank_repeated" for entry in job.health)
    return table if is_repeated else table.drop("source", strict=False)

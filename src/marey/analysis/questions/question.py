"""A question reduces each rank to a small table, and then combines those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import polars as pl

from marey.analysis.engine.scale import HERE, Reduced, Running, each_rank, stack
from marey.analysis.model.rank import Rank
from marey.formats.opening import Job
from marey.trace.errors import NoDataError
from marey.trace.stream import EventStream, Process

_MOST_TABLES_PENDING = 16


class Question(NamedTuple):
    """Its functions are module-level ones, or partials of them, and may raise NoDataError."""

    reduce: Callable[[Rank], pl.DataFrame]
    # Gets all ranks' tables as one, after the columns `rank` and `source`.
    combine: Callable[[pl.DataFrame], pl.DataFrame] | None = None
    # Adds up some ranks' tables, so that thousands take no room. Their ranks are then not known.
    merge: Callable[[pl.DataFrame], pl.DataFrame] | None = None


class Answer(NamedTuple):
    table: pl.DataFrame | None
    lack: str = ""  # Why there is no table, or which ranks it leaves out.
    ranks_lacking: int = 0


def _reduce(
    reducers: list[Callable[[Rank], pl.DataFrame]], stream: EventStream, processes: list[Process]
) -> list[pl.DataFrame | str]:
    rank = Rank(processes, (batch for process in processes for batch in stream.batches(process)))
    reduced: list[pl.DataFrame | str] = []
    for reduce in reducers:
        try:
            reduced.append(reduce(rank))
        except NoDataError as error:
            reduced.append(str(error))
    return reduced


def ask(question: Question, job: Job, running: Running = HERE) -> pl.DataFrame:
    """Raises NoDataError if no rank can answer. Those that cannot are named in the job's health."""
    [(table, lack, ranks_lacking)] = ask_each([question], job, running)
    if table is None:
        raise NoDataError(lack)
    if lack:
        job.health.append({"code": "no_data", "message": lack, "count": ranks_lacking})
    return table


def ask_each(questions: Sequence[Question], job: Job, running: Running = HERE) -> list[Answer]:
    """Reads the job only once."""
    reduce = functools.partial(_reduce, [question.reduce for question in questions])
    everyone = []
    pending: list[list[pl.DataFrame]] = [[] for _ in questions]
    for each in each_rank(job, reduce, running):
        everyone.append(each)
        for place, (question, table) in enumerate(zip(questions, each.value, strict=True)):
            if question.merge is not None and isinstance(table, pl.DataFrame):
                pending[place].append(table)
                each.value[place] = table.clear()
                if len(pending[place]) > _MOST_TABLES_PENDING:
                    pending[place] = [question.merge(pl.concat(pending[place]))]
    is_repeated = any(entry["code"] == "rank_repeated" for entry in job.health)
    answers = []
    for place, question in enumerate(questions):
        own = [Reduced(each.rank, each.source, each.value[place]) for each in everyone]
        answer = _conclude(question, own, pending[place])
        if answer.table is not None and not is_repeated:
            answer = answer._replace(table=answer.table.drop("source", strict=False))
        answers.append(answer)
    return answers


def _conclude(
    question: Question, reduced: list[Reduced[pl.DataFrame | str]], pending: list[pl.DataFrame]
) -> Answer:
    tables = [
        Reduced(each.rank, each.source, each.value)
        for each in reduced
        if isinstance(each.value, pl.DataFrame)
    ]
    lacking = [each for each in reduced if isinstance(each.value, str) and each.rank is not None]
    if not tables:
        return Answer(None, str(lacking[0].value) if lacking else "the trace has no events.")
    table = stack(tables) if question.merge is None else question.merge(pl.concat(pending))
    try:
        table = table if question.combine is None else question.combine(table)
    except NoDataError as error:
        return Answer(None, str(error))
    if not lacking:
        return Answer(table)
    ranks = ", ".join(str(each.rank) for each in lacking[:8]) + ", ..." * (len(lacking) > 8)
    return Answer(table, f"Rank {ranks} is left out: {lacking[0].value}", len(lacking))

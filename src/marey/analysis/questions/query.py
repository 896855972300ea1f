"""SQL, in Polars' dialect, on the table `events`."""

from __future__ import annotations

import re

import polars as pl

from marey.analysis.model.inferred_steps import with_inferred_steps
from marey.trace.stream import EVENT_COLUMNS, EventStream
from marey.trace.table import Table

_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)


class QueryError(ValueError):
    """The SQL is at fault, and not the trace."""


def check(sql: str) -> None:
    """Finds most mistakes before a trace is read."""
    if not sql.strip(" \t\r\n;"):
        raise QueryError("the query is empty. Try: SELECT name, duration_ns FROM events")
    try:
        _plan(sql, pl.DataFrame(schema=EVENT_COLUMNS)).collect_schema()
    except (*_POLARS_ERRORS, UnicodeError, OSError) as error:
        raise _explained(error) from None


def query(stream: EventStream, sql: str) -> pl.DataFrame:
    events = Table(with_inferred_steps(Table(stream))).events
    try:
        return _plan(sql, events).collect()
    except _POLARS_ERRORS as error:
        raise _explained(error) from None


def _plan(sql: str, events: pl.DataFrame) -> pl.LazyFrame:
    return pl.SQLContext(events=events).execute(sql, eager=False)


def _explained(error: BaseException) -> QueryError:
    reason = " ".join(str(error).strip().partition("\n\n")[0].split())[:300]
    reason = re.sub(r"^sql parser error: |; valid columns.*", "", reason).rstrip(".")
    if isinstance(error, pl.exceptions.ColumnNotFoundError):
        reason += f". The columns of `events` are {', '.join(EVENT_COLUMNS)}"
    elif re.search(r"relation .* not found", reason):
        reason += ". The only table is `events`"
    return QueryError(f"bad SQL: {reason}.")

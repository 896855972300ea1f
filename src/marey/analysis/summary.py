"""Where the time went: self and total time by name, for the whole trace and for each process."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import polars as pl

from marey.trace.stream import STEP_LANE, EventStream, Process

DEFAULT_LIMIT = 1000

_KEYS = ("name", "category")
_SUMS = ("count", "total_ns", "self_ns", "background_wait_ns")
_EMPTY = pl.DataFrame(schema={**dict.fromkeys(_KEYS, pl.String), **dict.fromkeys(_SUMS, pl.Int64)})
# Where threads of the standard library sit when they have nothing to do.
_WAITING = (
    r"^(threading\.py\(\d+\): (Condition\.wait|Thread\.(_wait_for_tstate_lock|join))"
    r"|selectors\.py\(\d+\): \w+\.select"
    r"|socket\.py\(\d+\): socket\.accept"
    r"|concurrent/futures/thread\.py\(\d+\): _worker"
    r"|multiprocessing/connection\.py\(\d+\): Connection\._recv"
    r"|multiprocessing/pool\.py\(\d+\): Pool\._handle_tasks)$"
)


def summarise(stream: EventStream, limit: int = DEFAULT_LIMIT) -> dict[str, Any]:
    """Each list of names has up to `limit` sampled frames, and as many other events."""
    processes, whole = [], _EMPTY
    for process in stream.processes:
        names, steps = _reduce(process, stream.batches(process))
        processes.append(_describe(process, names, steps, limit))
        whole = _add_up([whole, names])
    ranks = sorted({process.rank for process in stream.processes if process.rank is not None})
    return {
        "ranks": [{"rank": rank, "gpu": None} for rank in ranks],
        "top": _top(whole, limit),
        "processes": processes,
        "findings": [],
        "health": stream.health(),
    }


def _add_up(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables).group_by(_KEYS).agg(pl.col(*_SUMS).sum())


def _reduce(
    process: Process, batches: Iterable[pl.DataFrame]
) -> tuple[pl.DataFrame, list[tuple[int, int]]]:
    tables, steps = [_EMPTY], []
    is_step = pl.col("lane") == STEP_LANE
    for batch in batches:
        times = batch.select("start_ns", "duration_ns", "lane").filter(is_step)
        steps += [(duration, start + duration) for start, duration, _ in times.rows()]
        tables.append(
            batch.lazy()
            .filter(~is_step)
            .group_by(_KEYS)
            .agg(
                count=pl.len().cast(pl.Int64),
                total_ns=(pl.col("duration_ns") * ~pl.col("recursive")).sum(),
                self_ns=pl.col("self_ns").sum(),
                background_wait_ns=(pl.col("self_ns") * (pl.col("tid") != process.pid)).sum(),
            )
            .collect()
        )
    is_waiting = (pl.col("category") == "python_sample") & pl.col("name").str.contains(_WAITING)
    return _add_up(tables).with_columns(pl.col("background_wait_ns") * is_waiting), steps


def _top(names: pl.DataFrame, limit: int) -> list[dict[str, Any]]:
    ordered = names.sort("self_ns", "total_ns", "name", descending=[True, True, False])
    place = pl.int_range(pl.len()).over(pl.col("category") == "python_sample")
    return ordered.filter(place < limit).to_dicts()


def _describe(
    process: Process, names: pl.DataFrame, steps: list[tuple[int, int]], limit: int
) -> dict[str, Any]:
    # What follows the last call of step() is not a whole step.
    whole = [duration for duration, end_ns in steps if end_ns < process.end_ns]
    typical = sorted(whole[1:] or whole)  # The first holds the start-up.
    return {
        "host": process.host,
        "pid": process.pid,
        "rank": process.rank,
        "program": process.program,
        "is_worker": process.is_worker,
        "duration_ns": process.recorded_ns,
        "events": int(names["count"].sum()) + len(steps),
        "names": names.height,
        "steps": {"count": len(whole), "median_ns": typical[len(typical) // 2]} if whole else None,
        "top": _top(names, limit),
    }

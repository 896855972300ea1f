"""Where the time went: self and total time by name, for the whole trace and for each process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import polars as pl

from marey.analysis.gpu import device_work, totals
from marey.analysis.in_progress import OpenEvents
from marey.trace.stream import DEVICE_WORK, STEP_LANE, EventStream, Process

DEFAULT_LIMIT = 1000

_KEYS = ("name", "category")
_SUMS = ("count", "total_ns", "self_ns", "background_wait_ns", "device_ns")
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
    """Each list of names has up to `limit` sampled frames, kinds of GPU work, and other events."""
    processes, whole, gpus = [], _EMPTY, {}
    for rank, members in itertools.groupby(stream.processes, lambda process: process.rank):
        work = []
        for process in members:
            open_events = OpenEvents()
            names, steps, own_work = _reduce(
                process, map(open_events.note, stream.batches(process))
            )
            facts = {"gpu": totals(own_work), "in_progress": open_events.by_thread(process)}
            processes.append(_describe(process, names, steps, limit) | facts)
            whole = _add_up([whole, names])
            work += own_work
        if rank is not None:
            gpus[rank] = totals(work)
    return {
        "ranks": [{"rank": rank, "gpu": gpus[rank]} for rank in sorted(gpus)],
        "top": _top(whole, limit),
        "processes": processes,
        "findings": [],
        "health": stream.health(),
    }


def _add_up(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables).group_by(_KEYS).agg(pl.col(*_SUMS).sum())


def _reduce(
    process: Process, batches: Iterable[pl.DataFrame]
) -> tuple[pl.DataFrame, list[tuple[int, int]], list[pl.DataFrame]]:
    tables, steps, work = [_EMPTY], [], []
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
                device_ns=pl.lit(0, pl.Int64),
            )
            .collect()
        )
        if batch["device"].null_count() < batch.height:
            work.append(device_work(batch))
        if "launcher" in batch.columns:
            tables.append(_launched(batch))
    is_waiting = (pl.col("category") == "python_sample") & pl.col("name").str.contains(_WAITING)
    return _add_up(tables).with_columns(pl.col("background_wait_ns") * is_waiting), steps, work


def _launched(batch: pl.DataFrame) -> pl.DataFrame:
    """The GPU time that each name launched itself, and not through an event inside it."""
    launched = batch.filter(pl.col("launcher") != "").group_by(
        name="launcher", category="launcher_category"
    )
    zeros = (pl.lit(0, pl.Int64).alias(name) for name in _SUMS[:-1])
    return launched.agg(*zeros, device_ns=pl.col("duration_ns").sum())


def _top(names: pl.DataFrame, limit: int) -> list[dict[str, Any]]:
    ordered = names.sort("self_ns", "total_ns", "name", descending=[True, True, False])
    place = pl.int_range(pl.len()).over(
        pl.col("category") == "python_sample",
        pl.col("category").is_in(DEVICE_WORK).alias("is_work"),
    )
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

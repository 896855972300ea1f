"""Where the time went: self and total time by name, for the whole trace and for each process."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import polars as pl

from marey.analysis.engine.scale import HERE, Reduced, Running, each_rank
from marey.analysis.findings.evidence import Evidence
from marey.analysis.findings.ranking import Clues, clues_of, findings_of
from marey.analysis.model import step_ranges
from marey.analysis.model.kinds import WAITING_FRAME
from marey.analysis.questions.gpu import totals
from marey.analysis.questions.in_progress import OpenEvents
from marey.formats.opening import Job, by_rank, job_of_stream
from marey.trace.stream import DEVICE_WORK, IS_OWN_WORK, STEP_LANE, EventStream, Process

DEFAULT_LIMIT = 1000

_KEYS = ("name", "category")
_SUMS = ("count", "total_ns", "self_ns", "background_wait_ns", "device_ns")
_EMPTY = pl.DataFrame(schema={**dict.fromkeys(_KEYS, pl.String), **dict.fromkeys(_SUMS, pl.Int64)})
_MANY_RANKS, _LIMIT_AMONG_MANY = 64, 20
_MOST_TABLES_PENDING = 32


@dataclass
class _RankSummary:
    processes: list[dict[str, Any]]
    names: pl.DataFrame
    gpu: dict[str, int] | None
    clues: Clues


def summarise(stream: EventStream, limit: int = DEFAULT_LIMIT) -> dict[str, Any]:
    """Each list of names has up to `limit` sampled frames, kinds of GPU work, and other events."""
    return _summarise(job_of_stream(stream), len(by_rank(stream.processes)), limit, HERE)


def summarise_job(job: Job, limit: int = DEFAULT_LIMIT, running: Running = HERE) -> dict[str, Any]:
    return _summarise(job, len(job.parts), limit, running)


def _summarise(job: Job, rank_count: int, limit: int, running: Running) -> dict[str, Any]:
    own_limit = limit if rank_count <= _MANY_RANKS else min(limit, _LIMIT_AMONG_MANY)
    everyone, tables = [], [_EMPTY]
    for each in each_rank(job, functools.partial(_reduce_rank, limit=own_limit), running):
        everyone.append(each)
        tables = _gather(tables, each.value.names)
        each.value.names = _EMPTY
    everyone.sort(key=lambda each: (each.rank is None, each.rank or 0))
    ranks = [each for each in everyone if each.rank is not None]
    is_repeated = len({each.rank for each in ranks}) < len(ranks)
    return {
        "ranks": [
            {"rank": each.rank, **({"source": each.source} if is_repeated else {})}
            | {"gpu": each.value.gpu}
            for each in ranks
        ],
        "top": _top(_add_up(tables), limit),
        "processes": [
            process | {"rank": each.rank} for each in everyone for process in each.value.processes
        ],
        **findings_of([Reduced(each.rank, each.source, each.value.clues) for each in ranks]),
        "health": job.health,
    }


def _reduce_rank(stream: EventStream, processes: list[Process], limit: int) -> _RankSummary:
    evidence, read = Evidence(), []
    for process in processes:
        open_events = OpenEvents()
        names = _reduce(process, map(open_events.note, stream.batches(process)), evidence)
        read.append((process, names, open_events.by_thread(process)))
    rank = evidence.rank(processes)
    gpu = totals(rank.work)
    described = [
        _describe(process, names, rank.steps.filter(pid=process.pid), limit)
        | {
            "gpu": gpu if len(processes) == 1 else totals(rank.work.filter(pid=process.pid)),
            "in_progress": in_progress,
        }
        for process, names, in_progress in read
    ]
    on_host = {process.pid: _on_host(names) for process, names, _ in read}
    whole = pl.concat(names for _, names, _ in read)
    return _RankSummary(described, whole, gpu, clues_of(rank, evidence, on_host))


def _on_host(names: pl.DataFrame) -> pl.DataFrame:
    own = names.filter(~pl.col("category").is_in([*DEVICE_WORK, "gpu_user_annotation", "gc"]))
    return own.select("name", self_ns=pl.col("self_ns") - pl.col("background_wait_ns"))


def _add_up(tables: list[pl.DataFrame]) -> pl.DataFrame:
    return pl.concat(tables).group_by(_KEYS).agg(pl.col(*_SUMS).sum())


def _gather(tables: list[pl.DataFrame], table: pl.DataFrame) -> list[pl.DataFrame]:
    return [_add_up([*tables, table])] if len(tables) > _MOST_TABLES_PENDING else [*tables, table]


def _reduce(process: Process, batches: Iterable[pl.DataFrame], evidence: Evidence) -> pl.DataFrame:
    tables = [_EMPTY]
    for batch in batches:
        names = (
            batch.lazy()
            .filter(pl.col("lane") != STEP_LANE)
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
        names = names.filter(~IS_OWN_WORK)
        evidence.note(process, batch, names)
        tables.append(names)
        if "launcher" in batch.columns:
            tables.append(_launched(batch))
    is_waiting = (pl.col("category") == "python_sample") & pl.col("name").str.contains(
        WAITING_FRAME
    )
    return _add_up(tables).with_columns(pl.col("background_wait_ns") * is_waiting)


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
    process: Process, names: pl.DataFrame, steps: pl.DataFrame, limit: int
) -> dict[str, Any]:
    # What follows the last call of step() is not a whole step.
    ended = step_ranges.whole(steps, process).filter(pl.col("end_ns") < process.end_ns)
    whole = ended["duration_ns"].to_list()
    typical = sorted(whole[1:] or whole)  # The first holds the start-up.
    return {
        "host": process.host,
        "pid": process.pid,
        "rank": process.rank,
        "program": process.program,
        "is_worker": process.is_worker,
        "duration_ns": process.recorded_ns,
        "events": int(names["count"].sum()) + steps["id"].count(),
        "names": names.height,
        "steps": {"count": len(whole), "median_ns": typical[len(typical) // 2]} if whole else None,
        "top": _top(names, limit),
    }

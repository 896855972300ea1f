"""Splits a large job into groups of ranks, of which a timeline holds one at a time."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping

from marey.formats.opening import Job, Part, open_job
from marey.report.web import timeline_data
from marey.report.web.plain import Data
from marey.report.web.timeline import Timeline
from marey.trace.missing_ranks import without_missing_ranks

_PARTS = 16
_MOST_EXTRA_PARTS = 2  # In the last group, since a launcher or a stray file deserves no group.
_MOST_BYTES = 256 << 20


def split(parts: list[Part]) -> list[list[Part]]:
    groups: list[list[Part]] = [[]]
    for place, part in enumerate(parts):
        size = sum(each.size for each in groups[-1]) + part.size
        is_full = len(groups[-1]) >= _PARTS and len(parts) - place > _MOST_EXTRA_PARTS
        if groups[-1] and (is_full or size > _MOST_BYTES):
            groups.append([])
        groups[-1].append(part)
    return groups


def is_stray(part: Part, job: Job) -> bool:
    """Whether a reading of the job has found it to be no trace."""
    return not part.is_named and os.path.basename(part.source) in job.passed_over


def holds_rank(part: Part, rank: int | None, ranks_in: Mapping[str, list[int]]) -> bool:
    if part.stream is None:
        return rank in ranks_in.get(part.source, ())
    return any(process.rank == rank for process in part.stream.processes)


def title_of(group: list[Part]) -> str:
    def name(part: Part) -> str:
        if part.stream is None:
            return os.path.basename(part.source)
        return "launcher" if (rank := part.stream.processes[0].rank) is None else f"rank {rank}"

    return " to ".join(dict.fromkeys(map(name, group[:1] + group[-1:])))


def open_timeline(job: Job, group: list[Part]) -> tuple[Timeline, Data]:
    """With its layout. Raises TraceError or OSError."""
    stream = open_job(dataclasses.replace(job, parts=group))
    timeline = Timeline(stream)
    health = stream.health()
    # A file that is read alone and names no rank becomes rank 0, with no remark.
    is_guess = len(group) < len(job.parts) and (
        any(entry["code"] == "rank_assumed" for entry in health)
        or (
            all(part.stream is None for part in group)
            and all(each.rank == 0 and "rank" not in each.metadata for each in stream.processes)
        )
    )
    layout = timeline_data.layout(timeline, knows_ranks=not is_guess)
    if len(group) < len(job.parts):  # The ranks that it lacks may be in the other groups.
        health = without_missing_ranks(health)
    return timeline, layout | {"health": list(dict.fromkeys(entry["code"] for entry in health))}


def tell_ranks(layout: Data, timeline: Timeline, ranks_in: Mapping[str, list[int]]) -> None:
    """Fills in those that only a reading of the whole job can tell."""
    for shown, process in zip(layout["processes"], timeline.processes, strict=True):
        ranks = ranks_in.get(process.source, [])
        if shown["rank"] is None and process.rank is not None and len(ranks) == 1:
            shown["rank"] = ranks[0]

"""Splits a large job into groups of ranks, of which a timeline holds one at a time."""

from __future__ import annotations

import dataclasses
import os

from marey.analysis.timeline import Timeline
from marey.report.web import timeline_data
from marey.report.web.plain import Data
from marey.trace.opening import Job, Part, open_job

_MOST_PARTS = 17  # Sixteen ranks and their launcher.
_MOST_BYTES = 256 << 20


def split(parts: list[Part]) -> list[list[Part]]:
    groups: list[list[Part]] = [[]]
    for part in parts:
        size = sum(each.size for each in groups[-1]) + part.size
        if groups[-1] and (len(groups[-1]) == _MOST_PARTS or size > _MOST_BYTES):
            groups.append([])
        groups[-1].append(part)
    return groups


def holds_rank(part: Part, rank: int | None, paths_of_rank: list[str]) -> bool:
    if part.stream is None:
        return part.source in paths_of_rank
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
    is_guess = len(group) < len(job.parts) and (
        any(entry["code"] == "rank_assumed" for entry in health)
        or (len(group) == 1 and group[0].stream is None)
    )
    layout = timeline_data.layout(timeline, knows_ranks=not is_guess)
    return timeline, layout | {"health": list(dict.fromkeys(entry["code"] for entry in health))}

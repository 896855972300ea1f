"""The timeline's answers to a page, as `../viewer/types.d.ts` describes them."""

from __future__ import annotations

import base64
import os
import re

import polars as pl

from marey.report.web.kinds import kind_of
from marey.report.web.plain import LONGEST_TEXT, Data, clipped, columns, records
from marey.report.web.timeline import ABSENT, Label, Slices, Timeline, Track
from marey.report.web.timeline.counters import Counter
from marey.report.web.timeline.critical import paths_of
from marey.trace import tracks
from marey.trace.errors import NoDataError
from marey.trace.stream import SAMPLE_LANE, STEP_LANE

_LONGEST_TITLE = 200
_MEMORY_CURVE = r"(CPU|GPU \d+) memory (allocated|reserved)"
_MOST_TOTALS = 1_000


def _label(label: Label, longest: int) -> tuple[str, str, str]:
    name, category = label
    return clipped(name, longest), clipped(category, _LONGEST_TITLE), kind_of(name, category)


def _place(timeline: Timeline, track: Track) -> tuple[int, ...]:
    """Steps come first, then the main thread, the other threads, the GPUs, and the rest."""
    if track.device != ABSENT:
        return track.process, 3, track.device < 0, track.device, track.stream, abs(track.lane)
    is_main = track.tid == timeline.processes[track.process].pid
    section = 0 if track.lane == STEP_LANE else 1 if is_main else 2
    if (track.lane == SAMPLE_LANE and not is_main) or track.tid in tracks.IDS_FOR_NAMES:
        section = 4
    return track.process, section, track.tid, track.lane == SAMPLE_LANE, track.lane


def _title(timeline: Timeline, track: Track) -> str:
    if track.device != ABSENT:
        device = tracks.device_title(track.device)
        stream = tracks.stream_title(track.device, track.stream, track.lane)
        return f"{device} {stream}".strip() if track.stream >= 0 else device
    if track.lane == STEP_LANE:
        return "steps"
    process = timeline.processes[track.process]
    thread = process.thread_names.get(track.tid)
    if not thread and track.tid in tracks.IDS_FOR_NAMES:
        thread = "no thread"
    elif not thread or (str(track.tid) not in thread and track.tid not in tracks.IDS_FOR_NAMES):
        thread = f"{thread or 'thread'} {track.tid}"
    if track.lane >= tracks.ASYNC_LANES:
        return f"async {track.lane - tracks.ASYNC_LANES + 1} of {thread}"
    lane = {0: "", SAMPLE_LANE: "samples of "}.get(track.lane, f"lane {track.lane} of ")
    return lane + thread


def layout(timeline: Timeline, *, knows_ranks: bool = True) -> Data:
    """Files that name no rank are numbered within the whole job, which a part of it cannot do."""
    processes = [
        {
            "title": clipped(
                tracks.title_of(each) if knows_ranks else os.path.basename(each.source),
                _LONGEST_TITLE,
            ),
            "rank": each.rank if knows_ranks else None,
            "pid": each.pid,
            "host": clipped(each.host, _LONGEST_TITLE),
            "origin": str(timeline.origin_ns + offset_ns),
        }
        for each, offset_ns in zip(timeline.processes, timeline.offsets_ns, strict=True)
    ]
    ordered = sorted(enumerate(timeline.tracks), key=lambda each: _place(timeline, each[1]))
    return {
        "processes": processes,
        "tracks": [
            {
                "number": number,
                "process": track.process,
                "title": clipped(_title(timeline, track), _LONGEST_TITLE),
                "first_row": track.first_row,
                "rows": track.rows,
                "is_sampled": track.lane == SAMPLE_LANE,
            }
            for number, track in ordered
        ],
        "counters": [
            {
                "process": each.process,
                "title": clipped(each.title, _LONGEST_TITLE),
                "low": each.low,
                "high": each.high,
                "is_bytes": bool(re.fullmatch(_MEMORY_CURVE, each.title)),
            }
            for each in timeline.counters
        ],
        "extent": timeline.extent_ns,
        "crowded": timeline.crowded_end(),
        "events": timeline.event_count,
        "notes": list(timeline.notes),
    }


def slices(found: Slices, longest: int = LONGEST_TEXT) -> Data:
    return {
        "rows": [(first, base64.b64encode(packed).decode()) for first, packed in found.rows],
        "labels": [_label(label, longest) for label in found.labels],
    }


def points(timeline: Timeline, counter: Counter, window_ns: tuple[int, int], grain_ns: int) -> Data:
    found = counter.points(timeline.absolute(window_ns), grain_ns)
    return columns(found.with_columns(pl.col("time") - timeline.origin_ns))


def events(timeline: Timeline, found: pl.DataFrame, links: pl.DataFrame | None) -> pl.DataFrame:
    """Takes what `Details.of` and `Details.links` give."""
    table = timeline.with_steps(found).select(
        *("index", "row", "name", "category", "duration_ns", "self_ns", "step", "finished"),
        *("end_tid", "args"),
        start=pl.col("start_ns") - timeline.origin_ns,
    )
    if links is None:
        return table
    grouped = links.group_by("index").agg(roles="role", targets="target")
    return table.join(grouped, "index", "left", maintain_order="left")


def totals(timeline: Timeline, rows: list[int], window_ns: tuple[int, int]) -> Data:
    found = timeline.totals(rows, window_ns)
    return {
        "rows": [
            {"name": clipped(name), "category": category, "time_ns": time_ns, "count": count}
            for time_ns, count, (name, category) in found[:_MOST_TOTALS]
        ],
        "count": len(found),
    }


def critical_paths(timeline: Timeline, step: int | None) -> Data:
    try:
        paths = paths_of(timeline, step)
    except NoDataError as error:
        return {"lack": str(error), "paths": []}
    return {
        "paths": [
            {
                "process": each.process,
                "step": each.step,
                "runs": each.runs.rows(),
                "kinds": records(each.kinds),
            }
            for each in paths
        ]
    }

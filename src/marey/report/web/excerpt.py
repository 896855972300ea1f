"""Cuts a timeline down to what fits in a report, and says what that leaves out.

The whole trace is kept at the finest grain that fits, so nothing vanishes: short neighbours become
one block. The other half of the room keeps every event of one stretch.
"""

from __future__ import annotations

from collections.abc import Callable

import polars as pl

from marey.base.units import format_duration
from marey.report.web import timeline_data
from marey.report.web.plain import LONGEST_TEXT, Data, columns
from marey.report.web.room import Room
from marey.report.web.timeline import ALWAYS, NEVER, Slices, Timeline

_EVENTS_OF_A_PAGE = 4_096
_SLICES_FOR_A_ROW = 4  # At the least, or else whole tracks are left out.
_SEARCH_ROUNDS = 7


def _greatest(most: int, fits: Callable[[int], bool]) -> int:
    """Nearly the greatest number up to `most` that fits, or 0."""
    while most and not fits(most):
        most //= 2
    low, high = most, 2 * most
    for _ in range(_SEARCH_ROUNDS):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _cut(
    timeline: Timeline, rows: list[int], limit: int, focus_ns: int
) -> tuple[Slices, int, tuple[int, int]]:
    """The slices, their grain, and the stretch in which none is merged."""
    if whole := timeline.slices(rows, ALWAYS, 1, limit=limit, exact_ns=ALWAYS):
        return whole, 0, ALWAYS
    first_ns, last_ns = timeline.extent_ns
    grain_ns = 1
    while not timeline.slices(rows, ALWAYS, grain_ns, limit=max(limit // 2, 3 * len(rows))):
        grain_ns *= 2

    def stretch(length_ns: int) -> tuple[int, int]:
        start_ns = max(min(focus_ns, last_ns - length_ns), first_ns)
        return (start_ns, start_ns + length_ns) if length_ns else NEVER

    def with_exact(length_ns: int, most: int = limit) -> Slices | None:
        return timeline.slices(rows, ALWAYS, grain_ns, limit=most, exact_ns=stretch(length_ns))

    length_ns = _greatest(last_ns - first_ns, lambda ns: with_exact(ns) is not None)
    found = with_exact(length_ns, 2**31)
    assert found is not None
    return found, grain_ns, stretch(length_ns)


def _tracks_that_fit(layout: Data, most_rows: int) -> list[Data]:
    kept = []
    for track in layout["tracks"]:
        if rows := min(track["rows"], most_rows):
            kept.append({**track, "rows": rows})
            most_rows -= rows
    return kept


def _details(timeline: Timeline, singles: list[int], limit: int) -> pl.DataFrame:
    """Of the events that are drawn, and of merged ones that those are linked to."""
    details = timeline.details
    drawn = details.of(singles)
    links = details.links(drawn)
    others = links["target"].unique()
    others = others.filter(~others.is_in(drawn["index"].implode())).sort().head(limit // 2)
    if others.len():
        linked = details.of(others.to_list())
        drawn, links = pl.concat([drawn, linked]), pl.concat([links, details.links(linked)])
    links = links.filter(pl.col("target").is_in(drawn["index"].implode()))
    return timeline_data.events(timeline, drawn.sort("index"), links)


def _counters(timeline: Timeline, room: Room) -> tuple[list[Data], bool]:
    """And whether they are thinned out."""
    counters, most = timeline.counters[: room.rows], max(room.slices // 4, 1)
    first_ns, last_ns = timeline.extent_ns
    is_thinned = sum(each.count for each in counters) > most
    grain_ns = (last_ns - first_ns) * len(counters) // most * is_thinned + 1
    return [timeline_data.points(timeline, each, ALWAYS, grain_ns) for each in counters], is_thinned


def excerpt(timeline: Timeline, layout: Data, critical: Data, room: Room) -> dict[str, Data]:
    """The block `timeline`, and pages of events that a page unpacks only for a click."""
    tracks = _tracks_that_fit(layout, max(room.slices // _SLICES_FOR_A_ROW, 1))
    rows = [track["first_row"] + depth for track in tracks for depth in range(track["rows"])]
    focus_ns = min((path["runs"][0][1] for path in critical["paths"] if path["runs"]), default=0)
    found, grain_ns, exact_ns = _cut(timeline, rows, room.slices, focus_ns)
    singles = found.singles
    counters, is_thinned = _counters(timeline, room)
    pages = list(_details(timeline, singles, room.slices).iter_slices(_EVENTS_OF_A_PAGE))

    left_out = []
    if grain_ns:
        left_out.append(
            f"{len(singles):,} of {timeline.event_count:,} events are drawn one by one. "
            f"Neighbours shorter than {format_duration(grain_ns)} are merged into blocks."
        )
    if lost := sum(track["rows"] for track in layout["tracks"]) - len(rows):
        left_out.append(f"The last {lost:,} rows are left out.")
    if lost := len(timeline.counters) - len(counters):
        left_out.append(f"The last {lost:,} counters are left out.")
    if is_thinned:
        left_out.append("Counters are thinned out, and keep their peaks.")
    if room.text < LONGEST_TEXT:
        left_out.append(f"Names and arguments end after {room.text:,} characters.")
    paths = [{**path, "runs": path["runs"][: room.slices // 8]} for path in critical["paths"]]
    if paths != critical["paths"]:
        left_out.append("Only the start of the critical path is drawn.")
    block = {
        "layout": {
            **layout,
            "tracks": tracks,
            "counters": layout["counters"][: len(counters)],
            "left_out": [*layout.get("left_out", []), *left_out],
            "exact": exact_ns if grain_ns and exact_ns != NEVER else None,
        },
        "rows": rows,
        "slices": timeline_data.slices(found, room.text),
        "points": counters,
        "critical": {**critical, "paths": paths},
        "pages": [page["index"][0] for page in pages],
    }
    return {
        "timeline": block,
        **{f"events-{number}": columns(page, room.text) for number, page in enumerate(pages)},
    }

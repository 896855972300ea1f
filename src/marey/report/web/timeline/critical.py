"""A step's critical path, as stretches of the timeline's tracks."""

from __future__ import annotations

from typing import NamedTuple

import polars as pl

from marey.analysis.engine import intervals
from marey.analysis.model.host import main_host
from marey.analysis.model.rank import Rank
from marey.analysis.questions import critical_path
from marey.formats.opening import by_rank
from marey.report.web.timeline import ABSENT, Timeline
from marey.trace.errors import NoDataError

_PLACE = ("tid", "device", "stream")


class Path(NamedTuple):
    process: int
    step: int | None
    runs: pl.DataFrame  # `track`, `start_ns` and `end_ns`, in order.
    kinds: pl.DataFrame  # `kind`, `time_ns` and `share`.


def paths_of(timeline: Timeline, step: int | None) -> list[Path]:
    """One for each rank that has the step, or for its median step. Raises NoDataError for none."""
    paths, reason = [], "the trace has no events."
    for processes in by_rank(timeline.processes):
        batches = (batch for each in processes for batch in timeline.stream.batches(each))
        rank = Rank(processes, batches)
        try:
            pieces = critical_path.path(rank, step)
        except NoDataError as error:
            reason = str(error)
            continue
        if pieces.height and (host := main_host(rank)) is not None:
            process = timeline.processes.index(host.process)
            runs = _runs(timeline, process, pieces)
            paths.append(Path(process, pieces["step"][0], runs, _kinds(pieces)))
    if not paths:
        raise NoDataError(reason)
    ranked = [each for each in paths if timeline.processes[each.process].rank is not None]
    return ranked or paths


def _runs(timeline: Timeline, process: int, pieces: pl.DataFrame) -> pl.DataFrame:
    places = [
        (track.tid if track.device == ABSENT else ABSENT, track.device, track.stream, number)
        for number, track in enumerate(timeline.tracks)
        if track.process == process and track.lane == 0
    ]
    tracks = pl.DataFrame(places, dict.fromkeys((*_PLACE, "track"), pl.Int64), orient="row")
    return (
        pieces.with_columns(pl.col(_PLACE).fill_null(ABSENT))
        .join(tracks.unique(_PLACE), _PLACE, maintain_order="left")
        .group_by(pl.col("track").rle_id().alias("run"), maintain_order=True)
        .agg(pl.col("track", "start_ns").first(), pl.col("end_ns").last())
        .select("track", pl.col(intervals.TIMES) - timeline.origin_ns)
    )


def _kinds(pieces: pl.DataFrame) -> pl.DataFrame:
    return (
        pieces.group_by("kind")
        .agg(time_ns=intervals.LENGTH.sum())
        .with_columns(share=pl.col("time_ns") / pl.col("time_ns").sum())
        .sort("time_ns", "kind", descending=[True, False])
    )

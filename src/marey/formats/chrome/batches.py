"""Turns the indexer's columns into the batches that every reader gives."""

from __future__ import annotations

import polars as pl

from marey.formats.chrome.tracks import Layout, Place
from marey.trace.stream import STEP_LANE, NativeColumns, Process, complete_batch, frame_of

_PLACE_SCHEMA = dict.fromkeys(Place._fields, pl.Int64) | {"category": pl.String}
_STEP_SCHEMA = dict.fromkeys(("start_ns", "end_ns", "step"), pl.Int64)


class BatchMaker:
    def __init__(
        self, layout: Layout, steps: list[tuple[int, int, int, int]], base_ns: int, is_clang: bool
    ) -> None:
        self._places = pl.DataFrame(layout.places, schema=_PLACE_SCHEMA, orient="row")
        self._is_xla = any(place.category for place in layout.places)
        self._is_clang = is_clang
        self._base_ns = base_ns
        ranges: dict[int, list[tuple[int, int, int]]] = {}
        for process, start_ns, end_ns, step in sorted(steps):
            ranges.setdefault(process, []).append((start_ns, end_ns, step))
        self._steps = {
            process: pl.DataFrame(rows, schema=_STEP_SCHEMA, orient="row")
            for process, rows in ranges.items()
        }

    def make(self, columns: NativeColumns, process: Process, number: int) -> pl.DataFrame:
        batch = frame_of(columns)
        place = self._places[batch["track"]]
        times = [name for name in ("start_ns", "launch_ns") if name in batch.columns]
        batch = batch.with_columns(
            *place.select("tid", "device", "stream"),
            pl.col(times) + self._base_ns,
            lane=place["lane"] + place["lane_step"] * batch["lane"],
            step=self._step_of(batch, place["lane"], number),
        )
        if self._is_xla:
            batch = batch.with_columns(_xla_columns(batch, place["category"]))
        if self._is_clang:  # It ends with totals that look like events.
            is_total = pl.col("name").str.starts_with("Total ") & pl.col("args").str.contains(
                '"count":'
            )
            batch = batch.with_columns(
                category=pl.when(is_total).then(pl.lit("total")).otherwise("category"),
                self_ns=pl.when(is_total).then(0).otherwise("self_ns"),
            )
        return complete_batch(batch, host=process.host or None, rank=process.rank, pid=process.pid)

    def _step_of(self, batch: pl.DataFrame, lane: pl.Series, number: int) -> pl.Expr:
        if (steps := self._steps.get(number)) is None:
            return pl.lit(None, pl.Int64)
        times = batch["start_ns"]
        if "launch_ns" in batch.columns:  # The GPU may still be at one step's work in the next.
            times = batch["launch_ns"].fill_null(times)
        after = steps["start_ns"].search_sorted(times, side="right").cast(pl.Int64)
        latest = steps[(after - 1).clip(0)]
        is_inside = (after > 0) & ((times < latest["end_ns"]) | (lane == STEP_LANE))
        return pl.when(is_inside).then(latest["step"])


def _xla_columns(batch: pl.DataFrame, row_category: pl.Series) -> list[pl.Expr]:
    name, has_none = pl.col("name"), pl.col("category") == ""
    is_work = has_none & (row_category == "kernel").fill_null(False)
    is_call = pl.col("correlation").is_not_null() if "correlation" in batch.columns else False
    category = (
        pl.when(is_work & name.str.contains(r"(?i)^memcpy|^__amd_rocclr_copyBuffer"))
        .then(pl.lit("gpu_memcpy"))
        .when(is_work & name.str.contains(r"(?i)^memset|^__amd_rocclr_fillBuffer"))
        .then(pl.lit("gpu_memset"))
        .when(has_none & row_category.is_not_null())
        .then(row_category)
        .when(has_none & is_call)
        .then(pl.lit("cuda_runtime"))
        .otherwise("category")
    )
    self_ns = pl.when(category == "gpu_user_annotation").then(0).otherwise("self_ns")
    return [category.alias("category"), self_ns.alias("self_ns")]

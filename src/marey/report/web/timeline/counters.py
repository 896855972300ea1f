"""A process's counters, at no more points than a view can show."""

from __future__ import annotations

import polars as pl

from marey.trace import tracks

_MANY_POINTS = 50_000
_LEVEL_BITS = 4


class Counter:
    def __init__(self, process: int, title: str, points: pl.DataFrame) -> None:
        self.process, self.title, self.count = process, title, points.height
        value = points["value"]
        self._levels = {1: points.select("time", low=value, high=value, last=value)}
        self.extent_ns: tuple[int, int] = (points["time"][0], points["time"][-1])
        self.low, self.high = points.select(low=value.min(), high=value.max()).row(0)

    def points(self, window_ns: tuple[int, int], grain_ns: int) -> pl.DataFrame:
        """The `time`, `low`, `high` and `last` value of each grain, and one point on each side."""
        near = _around(self._levels[1], window_ns)
        if near.height > _MANY_POINTS:
            level = 1 << (grain_ns.bit_length() - 1) // _LEVEL_BITS * _LEVEL_BITS
            if level not in self._levels:
                self._levels[level] = _coarser(self._levels[1], level)
            near = _around(self._levels[level], window_ns)
        return _coarser(near, grain_ns)


def _around(points: pl.DataFrame, window_ns: tuple[int, int]) -> pl.DataFrame:
    first, stop = points["time"].search_sorted(pl.Series(window_ns), "right")
    return points[max(first - 1, 0) : stop + 1]


def _coarser(points: pl.DataFrame, grain_ns: int) -> pl.DataFrame:
    cells = points.group_by((pl.col("time") // grain_ns).alias("cell"), maintain_order=True)
    return cells.agg(
        pl.col("time").first(), pl.col("low").min(), pl.col("high").max(), pl.col("last").last()
    ).drop("cell")


def counters_of(process: int, batches: list[pl.DataFrame]) -> list[Counter]:
    """Takes tables of `tracks.counter_points`."""
    if not batches:
        return []
    points = (
        pl.concat(batches)
        .with_columns(value=pl.col("args").cast(pl.Float64, strict=False))
        .filter(pl.col("value").is_finite())
        .sort("name", "key", "time", maintain_order=True)
    )
    return [
        Counter(process, tracks.counter_title(own["name"][0], own["key"][0]), own)
        for own in points.partition_by("name", "key")
    ]

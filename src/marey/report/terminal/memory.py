"""Draws the curves of the question `memory`, each as one line of text."""

from __future__ import annotations

import bisect
import itertools
from typing import TextIO

import polars as pl

from marey.base.units import format_duration
from marey.report.terminal.tables import format_amount

_BLOCKS, _ASCII_BLOCKS = "▁▂▃▄▅▆▇█", "_.:-=+*#"
_WIDTH = 48
_MOST_CURVES = 8


def _heights(times: list[int], levels: list[int]) -> list[int]:
    """The highest level of each column, counting the one that it starts with."""
    span_ns = times[-1] - times[0] + 1
    edges = [
        bisect.bisect_left(times, times[0] - (-span_ns * column // _WIDTH))
        for column in range(_WIDTH + 1)
    ]
    return [max(levels[max(first - 1, 0) : last]) for first, last in itertools.pairwise(edges)]


def write_curves(table: pl.DataFrame, file: TextIO) -> None:
    """Those of the highest peaks, if there are many."""
    blocks = _BLOCKS if (file.encoding or "").lower().startswith("utf") else _ASCII_BLOCKS
    keys = [name for name in ("rank", "source", "pid", "device") if name in table.columns]
    curves = table.filter(pl.col("kind") == "curve").partition_by(keys)
    for curve in sorted(curves, key=lambda each: -max(each["bytes"]))[:_MOST_CURVES]:
        times, levels = curve["start_ns"].to_list(), curve["bytes"].to_list()
        low, high = min(levels), max(levels)
        line = "".join(
            blocks[(height - low) * (len(blocks) - 1) // max(high - low, 1)]
            for height in _heights(times, levels)
        )
        rank = "" if curve["rank"][0] is None else f"rank {curve['rank'][0]}, "
        file.write(
            f"{line}  {rank}{curve['device'][0]}: {format_amount(low, 'B')} to "
            f"{format_amount(high, 'B')} in {format_duration(times[-1] - times[0])}\n"
        )
    file.write("\n")

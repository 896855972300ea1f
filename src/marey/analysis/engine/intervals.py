"""Sets of times, as tables with `start_ns` and `end_ns`.

A cover is such a table whose rows are in order and do not overlap.
"""

from __future__ import annotations

import polars as pl

TIMES = ("start_ns", "end_ns")
NOTHING = pl.DataFrame(schema=dict.fromkeys(TIMES, pl.Int64))
LENGTH = pl.col("end_ns") - pl.col("start_ns")

FOREVER = 2**63 - 1
_START, _END = pl.col("start_ns"), pl.col("end_ns")


def between(start_ns: int, end_ns: int) -> pl.DataFrame:
    return pl.DataFrame([(start_ns, end_ns)], schema=NOTHING.schema, orient="row")


def union(*tables: pl.DataFrame, bridging_ns: int = 0) -> pl.DataFrame:
    """A cover. Gaps of up to `bridging_ns` are filled."""
    if not (parts := [table[list(TIMES)] for table in tables if table.height]):
        return NOTHING
    # Series are cheaper than queries, which counts for thousands of small ranks.
    whole = pl.concat(parts) if len(parts) > 1 else parts[0]
    ordered = whole.filter(whole["end_ns"] > whole["start_ns"]).sort("start_ns")
    starts, ends = ordered["start_ns"], ordered["end_ns"].cum_max()
    is_apart = starts[1:] - ends[:-1] > bridging_ns
    return pl.DataFrame(
        [
            starts[:1].append(starts[1:].filter(is_apart)),
            ends[:-1].filter(is_apart).append(ends[-1:]),
        ]
    )


def length_ns(cover: pl.DataFrame) -> int:
    return int((cover["end_ns"] - cover["start_ns"]).sum())


def overlap_ns(windows: pl.DataFrame, cover: pl.DataFrame) -> pl.Series:
    """For each window, how much of it is covered."""
    if cover.is_empty() or windows.is_empty():
        return pl.zeros(windows.height, pl.Int64, eager=True)
    # Row i describes the times that come after the first i starts.
    lengths = cover["end_ns"] - cover["start_ns"]
    covered = pl.Series([0]).append(lengths.cum_sum())
    reach = pl.Series([0]).append(cover["end_ns"])
    times = windows["start_ns"].clone().append(windows["end_ns"])
    index = cover["start_ns"].search_sorted(times, "right")
    to_come = reach[index] - times
    until = covered[index] - to_come * ((to_come > 0) & (index > 0)).cast(pl.Int64)
    return (until[windows.height :] - until[: windows.height]).clip(0)


def holds(cover: pl.DataFrame, times: pl.Series) -> pl.Series:
    """For each time, whether it is covered."""
    begun = cover["start_ns"].search_sorted(times, "right")
    return begun > cover["end_ns"].search_sorted(times, "right")


def inside(windows: pl.DataFrame, cover: pl.DataFrame) -> pl.DataFrame:
    """The pieces of the windows that are covered. Of a column that both have, the cover's wins."""
    labels = cover.drop(TIMES)
    if cover.is_empty() or windows.is_empty():
        return windows.clear().with_columns(*labels.clear())
    pieces = (
        windows.with_columns(
            _first=cover["end_ns"].search_sorted(windows["start_ns"], "right"),
            _stop=cover["start_ns"].search_sorted(windows["end_ns"], "left"),
        )
        .filter(pl.col("_stop") > pl.col("_first"), _END > _START)
        .with_columns(_first=pl.int_ranges("_first", "_stop"))
        .explode("_first")
    )
    met = cover[pieces["_first"]]
    return pieces.drop("_first", "_stop").with_columns(
        *met.drop(TIMES),
        start_ns=pl.max_horizontal(_START, met["start_ns"]),
        end_ns=pl.min_horizontal(_END, met["end_ns"]),
    )


def outside(windows: pl.DataFrame, cover: pl.DataFrame) -> pl.DataFrame:
    """The pieces of the windows that are not covered."""
    if cover.is_empty() or windows.is_empty():
        return windows
    rest = pl.DataFrame(
        {
            "start_ns": pl.concat([pl.Series([-FOREVER]), cover["end_ns"]]),
            "end_ns": pl.concat([cover["start_ns"], pl.Series([FOREVER])]),
        }
    )
    return inside(windows, rest.filter(_END > _START))


def outermost(events: pl.DataFrame) -> pl.DataFrame:
    """A cover that gives each moment to the open event that began first."""
    ordered = events.sort(TIMES, descending=[False, True])
    clipped = ordered.with_columns(start_ns=pl.max_horizontal(_START, _END.cum_max().shift()))
    return clipped.filter(_END > _START)


def innermost(events: pl.DataFrame) -> pl.DataFrame:
    """A cover that gives each moment to the open event that began last. The events must nest."""
    # Sampled frames often begin and end together. Of those, the inner has the higher id.
    ordered = events.filter(_END > _START).sort(*TIMES, "id", descending=[False, True, False])
    opens = ordered.select(start_ns=_START, change=1, row=pl.int_range(pl.len()))
    closes = ordered.select(start_ns=_END, change=-1, row=pl.lit(None, pl.Int64))
    if ordered.is_empty():
        return ordered
    stretches = (
        pl.concat([closes, opens])
        .sort("start_ns", maintain_order=True)
        .with_columns(depth=pl.col("change").cum_sum(), end_ns=_START.shift(-1))
        .with_columns(pl.col("row").forward_fill().over("depth"))
        .filter(pl.col("depth") > 0, _END > _START)
    )
    return ordered[stretches["row"]].with_columns(*stretches.select(TIMES))

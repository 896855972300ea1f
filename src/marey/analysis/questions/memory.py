"""Each allocator's peak, what was live then, and its curve."""

from __future__ import annotations

import polars as pl

from marey.analysis.engine.tree import Tree
from marey.analysis.model.rank import Rank
from marey.analysis.questions.modules import place_in_modules
from marey.analysis.questions.operators import IS_OPERATOR
from marey.analysis.questions.question import Question
from marey.trace.arguments import with_arguments
from marey.trace.errors import NoDataError

_SLICES_OF_THE_CURVE = 200
_EARLIER = "(before the trace)"
_UNKNOWN = "(no addresses in the trace)"
_OUTSIDE = "(outside operators)"
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 9: "xla", 12: "xpu", 13: "mps", 15: "hpu"}
_COLUMNS = {
    "pid": pl.Int64,
    "device": pl.String,
    "kind": pl.String,
    "start_ns": pl.Int64,
    "bytes": pl.Int64,
    "reserved_bytes": pl.Int64,
    "count": pl.Int64,
    "name": pl.String,
    "module": pl.String,
}


def memory(rank: Rank) -> pl.DataFrame:
    changes = _changes(rank)
    if changes.is_empty():
        raise NoDataError(
            "the trace has no allocations. Record with `marey run --memory`, "
            "or with torch.profiler's profile_memory=True."
        )
    changes = _with_owners(rank.tree, changes)
    tables = []
    for (pid, device_type, index), own in changes.group_by("pid", "device_type", "index"):
        levels = _with_levels(own.sort("start_ns", "id"))
        until_peak = levels.head(int(levels["bytes"].arg_max() or 0) + 1)
        peak = until_peak.tail(1).select("start_ns", "bytes", "reserved_bytes", "name", "module")
        parts = {"peak": peak, "live": _live(until_peak), "curve": _curve(levels)}
        device = _DEVICE_TYPES.get(device_type, f"type {device_type}")
        device += f":{index}" if index >= 0 else ""
        labelled = (part.with_columns(kind=pl.lit(kind)) for kind, part in parts.items())
        table = pl.concat([pl.DataFrame(schema=_COLUMNS), *labelled], how="diagonal")
        table = table.with_columns(pid=pl.lit(pid, pl.Int64), device=pl.lit(device))
        tables.append(((device_type == 0, -peak["bytes"][0], pid, device), table))
    return pl.concat(table for _, table in sorted(tables, key=lambda each: each[0]))


def _changes(rank: Rank) -> pl.DataFrame:
    events = rank.events.with_row_index("row").filter(pl.col("name") == "[memory]")
    totals = ("total_allocated", "total_reserved")
    events = with_arguments(
        events, "allocator_type", "allocator_index", "address", "bytes", *totals
    )
    reserved = pl.col("total_reserved")
    return events.select(
        "row",
        "id",
        "pid",
        "start_ns",
        device_type=pl.col("allocator_type").fill_null(0),
        index=pl.col("allocator_index").fill_null(-1),
        address="address",
        size="bytes",
        bytes="total_allocated",
        reserved_bytes=pl.when(reserved > 0).then(reserved),  # The CPU's allocator keeps none.
    ).drop_nulls("size")


def _with_owners(tree: Tree, changes: pl.DataFrame) -> pl.DataFrame:
    """The innermost operator is mostly aten::empty, so the outermost of ATen's is named."""
    outer = tree.outermost(tree.mask(IS_OPERATOR & pl.col("name").str.starts_with("aten::")))
    inner = tree.nearest(tree.mask(pl.col("category").is_in(("cpu_op", "user_annotation"))))
    owners = outer.fill_null(inner).gather(changes["row"])
    return changes.with_columns(
        name=tree.events["name"].gather(owners).fill_null(_OUTSIDE),
        module=place_in_modules(tree)["module"].gather(changes["row"]),
    )


def _with_levels(changes: pl.DataFrame) -> pl.DataFrame:
    """Sets `bytes`, and adds a first row for the level before the first change."""
    if changes["bytes"].has_nulls():  # Until late 2021. What was freed must have been there.
        net = pl.col("size").cum_sum()
        changes = changes.with_columns(bytes=net - net.min().clip(upper_bound=0))
    before = changes.head(1).select(
        "start_ns", bytes=(pl.col("bytes") - pl.col("size")).clip(0), name=pl.lit(_EARLIER)
    )
    return pl.concat([before, changes], how="diagonal")


def _live(until_peak: pl.DataFrame) -> pl.DataFrame:
    last_changes = until_peak.drop_nulls("address").unique("address", keep="last")
    live = (
        last_changes.filter(pl.col("size") > 0)
        .group_by("name", "module")
        .agg(bytes=pl.col("size").sum(), count=pl.len().cast(pl.Int64))
    )
    if (rest := until_peak["bytes"][-1] - live["bytes"].sum()) > 0:
        name = _UNKNOWN if until_peak.height > 1 and last_changes.is_empty() else _EARLIER
        live = pl.concat([live, pl.DataFrame({"name": name, "bytes": rest})], how="diagonal")
    return live.sort("bytes", "name", "module", descending=[True, False, False])


def _curve(levels: pl.DataFrame) -> pl.DataFrame:
    """The highest and the last point of each slice of time, so that no peak or plateau is lost."""
    points = levels.select("start_ns", "bytes", "reserved_bytes")
    if points.height <= 2 * _SLICES_OF_THE_CURVE:
        return points
    elapsed = pl.col("start_ns") - pl.col("start_ns").min()
    sliced = points.with_columns(slice=elapsed // (elapsed.max() // _SLICES_OF_THE_CURVE + 1))
    place = pl.int_range(pl.len())
    is_kept = (place == pl.col("bytes").arg_max()) | (place == pl.len() - 1)
    return sliced.filter(is_kept.over("slice")).drop("slice")


QUESTION = Question(memory)

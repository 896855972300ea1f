"""Gives operators the time of the GPU work that they launched, a column at a time."""

from __future__ import annotations

import polars as pl

from marey.torch_profiler._tree import DEVICE_CATEGORIES, nearest

_IS_ON_DEVICE = pl.col("category").is_in(DEVICE_CATEGORIES)


def adopt_launching_threads(rows: pl.DataFrame) -> pl.DataFrame:
    """Work on a device has its launch's thread, and so its launch's Python stack."""
    launcher = pl.when(_IS_ON_DEVICE).then(pl.col("tid").gather("parent"))
    return rows.with_columns(tid=pl.coalesce(launcher, "tid", 0))


def add_device_times(rows: pl.DataFrame) -> pl.DataFrame:
    """Takes pruned rows. `owner` is the `row` of the operator or span that launched the work."""
    category = pl.col("category")
    is_owner = category.is_in(["cpu_op", "user_annotation"]) & ~pl.col("is_async")
    is_work = _IS_ON_DEVICE & (category != "gpu_user_annotation")
    marks = rows.select(is_owner=is_owner, work_ns=pl.when(is_work).then("duration_ns"))
    position = pl.when(pl.col("parent").is_not_null()).then(
        pl.col("row").search_sorted(pl.col("parent"))
    )
    parent = rows.select(position).to_series()
    owner = nearest(parent, marks["is_owner"])
    own_ns = _sums_by(owner, marks["work_ns"])

    def by_side(on_device: str | int, on_host: pl.Series | pl.Expr) -> pl.Expr:
        return pl.when(_IS_ON_DEVICE).then(on_device).otherwise(on_host)

    # The tracer's overhead is part of the call that it held up, whose self time has it already.
    is_apart = _IS_ON_DEVICE | (category == "overhead")
    total_ns = pl.when("is_async").then(0).otherwise(_subtree_sums(parent, own_ns))
    return rows.with_columns(
        is_on_device=_IS_ON_DEVICE,
        owner=pl.when(is_work).then(rows["row"].gather(owner)),
        parent=pl.when(~is_apart).then("parent"),
        cpu_ns=by_side(0, pl.col("duration_ns")),
        self_ns=pl.when(is_apart).then(0).otherwise("self_ns"),
        device_ns=by_side("duration_ns", total_ns),
        self_device_ns=by_side("duration_ns", own_ns),
    )


def _sums_by(target: pl.Series, amounts: pl.Series) -> pl.Series:
    """For each row, the sum of the amounts of the rows whose target it is."""
    pairs = pl.DataFrame({"target": target, "amount": amounts})
    sums = pairs.filter(pl.col("amount") != 0).drop_nulls().group_by("target").sum()
    return pl.zeros(len(target), pl.Int64, eager=True).scatter(sums["target"], sums["amount"])


def _subtree_sums(parent: pl.Series, amounts: pl.Series) -> pl.Series:
    """Every round doubles the number of levels that a sum covers."""
    while parent.is_not_null().any():
        amounts = amounts + _sums_by(parent, amounts)
        parent = parent.gather(parent)
    return amounts

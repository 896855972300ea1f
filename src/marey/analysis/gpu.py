"""How busy the GPUs were, and with what."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from marey.trace.stream import DEVICE_WORK

# NCCL's and RCCL's kernels, and the hand-written ones of serving frameworks.
_COLLECTIVE = (
    r"(?i)nccl|rccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce"
)


def device_work(batch: pl.DataFrame) -> pl.DataFrame:
    """The few columns that `totals` needs, of a batch's kernels, copies and sets."""
    work = batch.select("name", "category", "start_ns", "duration_ns").filter(
        pl.col("category").is_in(DEVICE_WORK)
    )
    names = work["name"].unique()
    collectives = names.filter(names.str.contains(_COLLECTIVE))
    return work.select(
        "start_ns",
        end_ns=pl.col("start_ns") + pl.col("duration_ns"),
        is_kernel=pl.col("category") == "kernel",
        is_collective=pl.col("name").is_in(collectives.implode()),
    )


def _union_ns(in_order: pl.DataFrame) -> int:
    covered = pl.max_horizontal("start_ns", pl.col("end_ns").cum_max().shift())
    return int(in_order.select((pl.col("end_ns") - covered).clip(0).sum()).item())


def totals(parts: Sequence[pl.DataFrame]) -> dict[str, int] | None:
    """None if there is no work."""
    if not any(part.height for part in parts):
        return None
    work = pl.concat(parts).sort("start_ns")
    kernels = work.filter("is_kernel")
    span_ns = work.select(pl.col("end_ns").max() - pl.col("start_ns").min()).item()
    compute_ns = _union_ns(kernels.filter(~pl.col("is_collective")))
    communication_ns = _union_ns(kernels.filter("is_collective"))
    return {
        "events": work.height,
        "span_ns": span_ns,
        "idle_ns": span_ns - _union_ns(work),
        "compute_ns": compute_ns,
        "communication_ns": communication_ns,
        "overlap_ns": compute_ns + communication_ns - _union_ns(kernels),
    }

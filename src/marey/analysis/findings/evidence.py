"""Keeps, of the batches that stream past, only the rows that findings are made from."""

from __future__ import annotations

import polars as pl

from marey.analysis.engine import intervals
from marey.analysis.model import kinds
from marey.analysis.model.rank import Rank
from marey.trace.missing_work import LAUNCH_CALL
from marey.trace.stream import DEVICE_WORK, GPU_CALLS, STEP_LANE, Process

_NAMES = "|".join(
    (
        kinds.BLOCKING_CALL,
        kinds.COMPILATION,
        kinds.DATA_LOADING,
        kinds.GARBAGE_COLLECTION,
        kinds.HOST_COLLECTIVE,
        kinds.IMPORT,
        kinds.OPTIMIZER_STEP,
        kinds.RECOMPILED_REGION,
        r"^(cuda|cu|hip)Memcpy|^record_param_comms$",
    )
)
_WITH_ARGUMENTS = f"{kinds.COLLECTIVE_KERNEL}|{kinds.HOST_COLLECTIVE}|^record_param_comms$"
_COLUMNS = (
    *("id", "parent_id", "name", "category", "host", "pid", "tid", "lane", "step", "device"),
    *("start_ns", "duration_ns", "finished", "launch_ns", "external_id", "launcher"),
)
# Operators this close together count as one, so that millions of them take no room.
_BETWEEN_OPERATORS_NS = 100_000


class Evidence:
    """Of one rank."""

    def __init__(self) -> None:
        self._rows: list[pl.DataFrame] = []
        self._has_work = False
        self._computing: dict[int, list[pl.DataFrame]] = {}

    def note(self, process: Process, batch: pl.DataFrame, names: pl.DataFrame) -> None:
        """`names` has the batch's distinct names and categories."""

        def is_named(pattern: str) -> pl.Expr:
            found = names["name"].filter(names["name"].str.contains(pattern))
            return pl.col("name").is_in(found.implode()) if found.len() else pl.lit(False)

        is_kept = is_named(_NAMES) | (pl.col("lane") == STEP_LANE)
        categories = set(names["category"].unique())
        if categories & {"gc", *DEVICE_WORK}:
            is_kept |= pl.col("category").is_in(["gc", *DEVICE_WORK])
        if "launch_ns" in batch.columns:  # One launch is enough to tell that a thread launches.
            launching = pl.when(pl.col("launch_ns").is_not_null()).then("tid")
            is_kept |= launching.is_first_distinct() & launching.is_not_null()
        elif not categories.isdisjoint(GPU_CALLS):  # And one to tell that it is no CPU job.
            is_launch = is_named(LAUNCH_CALL) & pl.col("category").is_in(GPU_CALLS)
            is_kept |= is_launch & (is_launch.cum_sum() == 1)
        if categories & set(kinds.OWN_WORK):  # The first ends the start-up.
            own_start = pl.when(pl.col("category").is_in(kinds.OWN_WORK)).then("start_ns")
            is_kept |= own_start == own_start.min()
        columns = [name for name in _COLUMNS if name in batch.columns]
        arguments = pl.when(is_named(_WITH_ARGUMENTS)).then("args")
        rows = batch.lazy().filter(is_kept).select(*columns, arguments)
        self._rows.append(rows.collect(engine="in-memory"))
        self._has_work |= not categories.isdisjoint(DEVICE_WORK)
        if process.metadata.get("world_size") != 1 and not self._has_work:
            self._note_computing(process, batch, kinds.computing_operators(names)["name"])

    def _note_computing(self, process: Process, batch: pl.DataFrame, names: pl.Series) -> None:
        operators = (
            batch.lazy()
            .filter(pl.col("name").is_in(names.implode()))
            .select("start_ns", end_ns=pl.col("start_ns") + pl.col("duration_ns"))
            .collect(engine="in-memory")
        )
        cover = intervals.union(operators, bridging_ns=_BETWEEN_OPERATORS_NS)
        self._computing.setdefault(process.pid, []).append(cover)

    def rank(self, processes: list[Process]) -> Rank:
        return Rank(processes, self._rows)

    def computing(self, pid: int) -> pl.DataFrame:
        """A cover of the time in which the process ran operators, if it has peers and no GPU."""
        return intervals.union(*self._computing.get(pid, []))

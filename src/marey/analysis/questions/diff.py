"""What changed in a step from one trace to another."""

from __future__ import annotations

from typing import NamedTuple

import polars as pl

from marey.analysis.engine.scale import HERE, Running
from marey.analysis.model.rank import Rank
from marey.analysis.model.steps import busiest, steady
from marey.analysis.questions.modules import module_times, place_in_modules
from marey.analysis.questions.operators import IS_OPERATOR
from marey.analysis.questions.question import Question, ask
from marey.formats.opening import Job
from marey.trace.errors import NoDataError
from marey.trace.stream import DEVICE_WORK, STEP_LANE

STEP = "step"
_KEYS = ("kind", "name", "side")
_COLUMNS = {**dict.fromkeys(_KEYS, pl.String), "count": pl.Float64, "time_ns": pl.Float64}
_KINDS = {"cpu_op": "operator", "user_annotation": "span", "": "event"}
# These depend on how a trace was recorded, so their absence does not show that nothing ran.
_OPTIONAL_KINDS = ("operator", "module", "python_function", "python_sample")
_ELAPSED, _WHOLE = "elapsed", "elapsed, with no steps"
# Python's names hold addresses, which differ in each run, and line numbers, which any edit moves.
_LASTING_NAME = (
    pl.col("name").str.replace(r" at 0x[0-9a-f]+>$", ">").str.replace(r"\.py\(\d+\): ", ".py: ")
)


class Comparison(NamedTuple):
    table: pl.DataFrame
    notes: list[str]


def _compared_steps(rank: Rank) -> pl.DataFrame:
    """Those of the process that has most, after the start-up if there are any."""
    if rank.steps.is_empty():
        return rank.steps
    pid = busiest(rank.steps, "pid")
    steps = rank.steps.filter(pid=pid)
    return later if (later := steady(steps)).height else steps


def _rows(table: pl.DataFrame, **constants: str) -> pl.DataFrame:
    return table.with_columns(**{key: pl.lit(value) for key, value in constants.items()})


def _by_name(events: pl.DataFrame) -> list[pl.DataFrame]:
    kind = pl.col("category").replace(_KINDS)
    count = pl.len()
    work = events.filter(pl.col("category").is_in(DEVICE_WORK))
    host = (
        events.filter(pl.col("device").is_null() & (pl.col("lane") != STEP_LANE))
        .group_by("name", kind=kind)
        .agg(count=count, time_ns=pl.col("self_ns").sum())
        .filter(pl.col("time_ns") > 0)
        .group_by("kind", _LASTING_NAME)
        .sum()
    )
    own_work = {"count": count, "time_ns": pl.col("duration_ns").sum()}
    launched = work.drop_nulls("operator").group_by(name="operator").agg(**own_work)
    tables = [
        _rows(host, side="host"),
        _rows(work.group_by("name", kind=kind).agg(**own_work), side="device"),
        _rows(launched, kind="operator", side="device"),
    ]
    modules = module_times(events)
    for side, infix in (("host", ""), ("device", "_device")):
        time_ns = pl.col(f"forward{infix}_ns") + pl.col(f"backward{infix}_ns")
        times = modules.select("name", time_ns=time_ns).filter(pl.col("time_ns") > 0)
        tables.append(_rows(times, kind="module", side=side))
    return tables


def _totals(events: pl.DataFrame, steps: pl.DataFrame) -> list[pl.DataFrame]:
    """Medians, so that one slow step on a busy machine does not fail a gate."""
    work = events.filter(pl.col("category").is_in(DEVICE_WORK))
    if steps.is_empty():
        elapsed = events.select(time_ns=pl.col("end_ns").max() - pl.col("start_ns").min())
        tables = [_rows(elapsed, name=_WHOLE, side="host")]
        busy = work.select(time_ns=pl.col("duration_ns").sum())
    else:
        elapsed = steps.select(count=pl.len(), time_ns=pl.col("duration_ns").median())
        tables = [_rows(elapsed, name=_ELAPSED, side="host")]
        busy = work.group_by("step").agg(time_ns=pl.col("duration_ns").sum())
        busy = busy.select(count=pl.len(), time_ns=pl.col("time_ns").median())
    if work.height:
        tables.append(_rows(busy, name="device work", side="device"))
    return [_rows(table, kind=STEP) for table in tables]


def per_step(rank: Rank) -> pl.DataFrame:
    if rank.events.is_empty():
        raise NoDataError("the trace has no events.")
    tree, steps = rank.tree, _compared_steps(rank)
    operators = rank.events["name"].gather(tree.nearest(tree.mask(IS_OPERATOR)))
    events = place_in_modules(tree).with_columns(operator=operators)
    if steps.height:
        events = _within(events, steps)
    means = (
        table.with_columns(pl.col("^(count|time_ns)$") / max(steps.height, 1))
        for table in _by_name(events)
    )
    tables = [pl.DataFrame(schema=_COLUMNS), *_totals(events, steps), *means]
    return pl.concat(tables, how="diagonal_relaxed")


def _within(events: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """Other processes of the rank, such as data loaders, have no steps and so go by the time."""
    is_in_step = pl.col("step").is_in(steps["step"].implode())
    is_meanwhile = pl.col("start_ns").is_between(
        steps["start_ns"].min(), steps["end_ns"].max(), closed="left"
    )
    is_own = pl.col("pid") == steps["pid"][0]
    return events.filter(pl.when(is_own).then(is_in_step).otherwise(is_meanwhile))


def mean_of_ranks(table: pl.DataFrame) -> pl.DataFrame:
    """Launchers and helpers, which have no rank or no steps, count only if nothing else does."""
    table = table.with_columns(member=pl.struct("rank", "source").rank("dense"))
    for is_preferred in (
        pl.col("rank").is_not_null(),
        ((pl.col("kind") == STEP) & (pl.col("name") == _ELAPSED)).any().over("member"),
    ):
        preferred = table.filter(is_preferred)
        table = preferred if preferred.height else table
    members, count = table["member"].n_unique(), pl.col("count")
    return table.group_by(_KEYS).agg(
        count=pl.when(count.count() > 0).then(count.sum() / members).round(3),
        time_ns=(pl.col("time_ns").sum() / members).round().cast(pl.Int64),
    )


QUESTION = Question(per_step, mean_of_ranks)


def _without_one_sided(a: pl.DataFrame, b: pl.DataFrame) -> tuple[pl.Expr, list[str]]:
    optional = {f"{kind} rows": pl.col("kind") == kind for kind in _OPTIONAL_KINDS}
    is_kept, notes = pl.lit(True), []
    for what, is_such in {**optional, "device work": pl.col("side") == "device"}.items():
        in_a, in_b = (not table.filter(is_such).is_empty() for table in (a, b))
        if in_a != in_b:
            is_kept &= ~is_such
            notes.append(f"only {'A' if in_a else 'B'} has {what}, so the table has none.")
    return is_kept, notes


def compare(job_a: Job, job_b: Job, running: Running = HERE) -> Comparison:
    a, b = (ask(QUESTION, job, running) for job in (job_a, job_b))
    is_whole = (pl.col("kind") == STEP) & (pl.col("name") == _WHOLE)
    a_has_steps, b_has_steps = (table.filter(is_whole).is_empty() for table in (a, b))
    if a_has_steps != b_has_steps:
        raise NoDataError(
            f"only {'A' if a_has_steps else 'B'} has steps, so the two cannot be compared. "
            "Call marey.step() in both."
        )
    is_kept, notes = _without_one_sided(a, b)
    if not a_has_steps:
        notes.insert(0, "neither trace has steps, so each counts as one step.")
    a_ns, b_ns = pl.col("time_ns").fill_null(0), pl.col("time_ns_b").fill_null(0)
    has_count = pl.coalesce("count", "count_b").is_not_null()
    table = (
        a.join(b, _KEYS, "full", coalesce=True, suffix="_b")
        .filter(is_kept)
        .select(
            *_KEYS,
            a_count=pl.when(has_count).then(pl.col("count").fill_null(0)),
            b_count=pl.when(has_count).then(pl.col("count_b").fill_null(0)),
            a_ns=a_ns,
            b_ns=b_ns,
            change_ns=b_ns - a_ns,
            change=pl.when(a_ns > 0).then((b_ns - a_ns) / a_ns),
        )
    )
    is_step = pl.col("kind") == STEP
    weight = pl.when(is_step).then(pl.col("side") == "host").otherwise(pl.col("change_ns").abs())
    return Comparison(table.sort(~is_step, -weight, *_KEYS), notes)

"""What one side of a comparison lacks and the other has. Missing data looks like a speed-up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

import polars as pl

from marey.analysis.questions.diff.runs import Run, Side

# These depend on how a trace was recorded, so their absence does not show that nothing ran.
_OPTIONAL_ROWS = {
    "operators": pl.col("kind") == "operator",
    "modules": pl.col("kind") == "module",
    "Python calls": pl.col("kind") == "python_function",
    "Python samples": pl.col("kind") == "python_sample",
    "device work": pl.col("side") == "device",
}
# In so short a time, it is chance whether the sampler sees anything, or sees a module.
_FROM_SAMPLES, _TOO_FEW_SAMPLES_NS = ("modules", "Python samples"), 100_000_000
# The codes of health which mean that events or processes are missing.
_LOSSES = (
    *("max_size_reached", "disk_full", "disk_share_reached", "events_dropped", "events_unreadable"),
    *("file_missing", "file_truncated", "file_cut_off", "file_damaged", "durations_invalid"),
    *("ranks_missing", "no_data", "process_not_recorded", "nothing_recorded", "steps_not_reached"),
    *("request_not_met", "stopped_by_someone_else", "source_failed", "source_unavailable"),
    *("torch_unavailable", "gpu_unavailable", "gpu_yielded", "gpu_unflushed", "gpu_stuck"),
    *("gpu_work_missing", "gpu_dropped", "gpu_untimed", "gpu_unknown_records"),
)
_FAR_MORE_LOST = 10
_RANKS: dict[str, Callable[[Run], int]] = {
    "ranks": len,
    "ranks with device work": lambda run: sum(each.value.has_work for each in run),
    "ranks with no step after start-up": lambda run: sum(each.value.is_start_up for each in run),
    "ranks that were killed or still run": lambda run: sum(not it.value.has_stopped for it in run),
}


def one_sided_rows(a: Side, b: Side) -> Iterator[tuple[pl.Expr, str, bool]]:
    """Which rows they are, a clause on them, and whether that is more than chance."""
    for what, is_such in _OPTIONAL_ROWS.items():
        having = [it for it in (("A", a), ("B", b)) if it[1].names.filter(is_such).height]
        if len(having) == 1:
            [(letter, side)] = having
            sampled_ns = max(each.sampled_ns for each in side.ranks)
            is_chance = what in _FROM_SAMPLES and 0 < sampled_ns < _TOO_FEW_SAMPLES_NS
            yield is_such, f"only {letter} has {what}", not is_chance


def unequal_ranks(a: Side, b: Side) -> Iterator[str]:
    """The first difference, since the others mostly follow from it."""
    for what, count_in in _RANKS.items():
        in_a, in_b = (sorted({count_in(run) for run in side.runs}) for side in (a, b))
        if len({*in_a, *in_b}) > 1:
            told_a, told_b = (" or ".join(map(str, counts)) for counts in (in_a, in_b))
            yield f"the runs differ in their {what} ({told_a} in A, {told_b} in B)"
            return
    stated = {frozenset(each.value.stated_rank for each in run) for run in (*a.runs, *b.runs)}
    if len(a.runs[0]) > 1 and len({ranks for ranks in stated if None not in ranks}) > 1:
        yield "the runs have as many ranks, but not the same ones"


def unequal_losses(a: Side, b: Side) -> Iterator[str]:
    lost = {"A": _losses(a), "B": _losses(b)}
    for letter, other in ("AB", "BA"):
        worse = [code for code, n in lost[letter].items() if n > _FAR_MORE_LOST * lost[other][code]]
        if worse:
            yield f"{letter} has lost data that {other} has not ({', '.join(worse)})"


def _losses(side: Side) -> Counter[str]:
    counts: Counter[str] = Counter()
    for entry in side.job.health:
        if entry["code"] in _LOSSES:
            counts[entry["code"]] += max(entry["count"], 1)
    return counts

"""The tree of distinct call stacks, added up over all ranks.

Each node has a self and a total time by three measures, which run beside one another and so never
add up: `measured` events, `sampled` Python frames, and `device` work under what launched it.
"""

from __future__ import annotations

import polars as pl

from marey.analysis.engine.tree import Tree
from marey.analysis.model import kinds
from marey.analysis.model.rank import Rank
from marey.analysis.questions.operators import DEVICE_NS
from marey.analysis.questions.question import Question
from marey.trace.errors import NoDataError
from marey.trace.stream import DEVICE_WORK, IS_OWN_WORK, SAMPLE_LANE, STEP_LANE

MEASURES = ("measured", "sampled", "device")

_MOST_NODES = 30_000
_MULTIPLIER = 0x9E3779B97F4A7C15
_MOST_DOUBLINGS = 40


def _stack_keys(tree: Tree) -> pl.Series:
    """A polynomial hash of each event's stack. Each round doubles the frames that it covers."""
    keys = tree.events.select(pl.col("name").hash(1) ^ pl.col("category").hash(2)).to_series()
    ancestors, factor = tree.parents, _MULTIPLIER
    for _ in range(_MOST_DOUBLINGS):
        if not ancestors.count():
            break
        keys += keys.gather(ancestors).fill_null(0) * pl.Series([factor], dtype=pl.UInt64)
        ancestors, factor = ancestors.gather(ancestors), factor * factor % 2**64
    return keys.reinterpret(signed=True)


def _reduce(rank: Rank) -> pl.DataFrame:
    is_on_host = pl.col("device").is_null() & (pl.col("category") != "Trace") & ~IS_OWN_WORK
    events = rank.events.select(
        *("id", "parent_id", "external_id", "name", "category", "lane", "tid", "pid"),
        *("device", "duration_ns", "self_ns"),
    ).filter(pl.col("lane") != STEP_LANE, is_on_host | pl.col("category").is_in(DEVICE_WORK))
    tree = Tree(events)
    keys, is_sample = _stack_keys(tree), pl.col("lane") == SAMPLE_LANE
    is_background_wait = kinds.is_named(events, kinds.WAITING_FRAME) & (
        pl.col("tid") != pl.col("pid")
    )
    nodes = (
        events.select(
            "name",
            "category",
            id=keys,
            parent_id=keys.gather(tree.parents),
            measured_self_ns=pl.col("self_ns") * (is_on_host & ~is_sample),
            sampled_self_ns=pl.col("self_ns") * (is_sample & ~is_background_wait),
            device_self_ns=DEVICE_NS,
        )
        .group_by("id")
        .agg(pl.col("parent_id", "name", "category").first(), pl.col("^.*_ns$").sum())
    )
    stacks = Tree(nodes.with_columns(external_id="id"))
    nodes = nodes.with_columns(
        stacks.totals(nodes[f"{measure}_self_ns"]).alias(f"{measure}_ns") for measure in MEASURES
    )
    if (nodes := _largest(nodes)).is_empty():
        raise NoDataError(
            "the trace has no event that takes time. Record with `marey run --python sample`, "
            "or with `--python calls` for every call."
        )
    return nodes


def _is_among_largest(measure: str, count: int) -> pl.Expr:
    """Ties go out together, so that no node outlasts its parent."""
    total = pl.col(f"{measure}_ns")
    return (total > 0) & (total.rank("max", descending=True) <= count)


def _largest(nodes: pl.DataFrame) -> pl.DataFrame:
    return nodes.filter(pl.any_horizontal(_is_among_largest(it, _MOST_NODES) for it in MEASURES))


def _merge(nodes: pl.DataFrame) -> pl.DataFrame:
    firsts = pl.col("parent_id", "name", "category").first()
    return _largest(nodes.group_by("id").agg(firsts, pl.col("^.*_ns$").sum()))


def graph(nodes: pl.DataFrame, measure: str, count: int) -> pl.DataFrame:
    """The largest nodes of one measure, largest first. `parent` is a row's number, or null."""
    kept = nodes.filter(_is_among_largest(measure, count)).sort(
        f"{measure}_ns", "name", descending=[True, False]
    )
    return kept.select(
        "name",
        "category",
        parent=Tree(kept.with_columns(external_id="id")).parents,
        total_ns=f"{measure}_ns",
        self_ns=f"{measure}_self_ns",
    )


QUESTION = Question(_reduce, merge=_merge)

"""Finds a module on the timeline. Mostly no event bears its name, so the analysis places them."""

from __future__ import annotations

import polars as pl

from marey.analysis.model.rank import Rank
from marey.analysis.questions.modules import place_in_modules
from marey.report.web.timeline import Match, Timeline


def entrances(timeline: Timeline, rank: Rank) -> pl.DataFrame:
    """The outermost events of modules: `index`, `start`, `duration_ns`, and the `modules` entered."""
    placed = place_in_modules(rank.tree)
    module, outer = pl.col("module"), pl.col("outer")
    entering = (
        placed.select("name", "start_ns", "module", "device")
        .with_columns(outer=placed["module"].gather(rank.tree.parents))
        .filter(module.is_not_null(), module.ne_missing(outer), pl.col("device").is_null())
        .select("name", "start_ns", modules=module.str.strip_prefix(outer.fill_null("") + "/"))
    )
    # A second reading gives its events other ids.
    drawn = timeline.details.starting_at(entering["start_ns"])
    return drawn.join(entering.unique(), ["name", "start_ns"]).select(
        "index",
        "duration_ns",
        start=pl.col("start_ns") - timeline.origin_ns,
        modules=pl.col("modules").str.split("/"),
    )


def find(found: pl.DataFrame, module: str, start_ns: int, event: int, *, is_back: bool) -> Match:
    """As `Timeline.find`, among `entrances`."""
    own = found.filter(pl.col("modules").list.contains(module)).unique("index")
    if own.is_empty():
        return Match(0, 0, -1, -1)
    start, index = pl.col("start"), pl.col("index")
    is_passed = (start < start_ns) | ((start == start_ns) & (index < event + (not is_back)))
    before = (own.filter(is_passed).height - is_back) % own.height
    longest = own.sort(-pl.col("duration_ns"), index, nulls_last=True)["index"][0]
    return Match(own.height, before, own.sort(start, index)["index"][before], longest)

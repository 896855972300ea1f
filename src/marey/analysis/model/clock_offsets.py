"""How far the ranks' clocks are apart, told from the collectives that they end together.

`offset_ns` is how far a rank's clock is ahead of the lowest rank's, and `error_ns` is the typical
scatter of the collectives behind it. Ranks of one host share a clock, unless a collective would
then end on one before another had joined it. A rank that shares no collective has no offset.
"""

from __future__ import annotations

import polars as pl

from marey.analysis.engine.scale import Reduced, stack
from marey.analysis.model.collective_calls import calls_of, relevant
from marey.analysis.model.collective_matching import number_matches
from marey.analysis.model.rank import Rank
from marey.formats.opening import by_rank
from marey.trace.cuts import Aligned
from marey.trace.errors import NoDataError
from marey.trace.stream import EventStream, Process

# In the others, some ranks can be done before all have arrived.
ENDS_TOGETHER = pl.col("collective").is_in(
    ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier", "send_recv", "other"]
)
_NOISE_NS = 10_000
_NEAR_NS = 200_000
_OFFSETS_TOLD = 16
_COLUMNS = ("member", "offset_ns", "error_ns", "collectives")


def estimate(matched: pl.DataFrame) -> pl.DataFrame:
    """`member`, `offset_ns`, `error_ns` and `collectives`, for members that can be placed."""
    calls = matched.filter(pl.col("match").is_not_null(), ENDS_TOGETHER).select(
        "member", "match", "start_ns", "end_ns"
    )
    hosts = matched.select("member", "host").unique("member")
    first = calls.group_by("member").agg(collectives=pl.len().cast(pl.Int64)).sort("member").head(1)
    zero = pl.lit(0, pl.Int64)
    known = newest = first.with_columns(offset_ns=zero, error_ns=zero).select(_COLUMNS)
    # A rank that shares no group with the first is reached through those that do.
    while not newest.is_empty():
        anchors = (
            calls.join(newest, on="member")
            .sort("member")
            .unique("match", keep="first")
            .select(
                "match",
                their_start_ns=pl.col("start_ns") - pl.col("offset_ns"),
                their_end_ns=pl.col("end_ns") - pl.col("offset_ns"),
            )
        )
        calls = calls.join(known, on="member", how="anti")
        found = _against(calls.join(anchors, on="match")).join(hosts, on="member")
        newest = _shared_by_hosts(found, known.join(hosts, on="member"))
        known = pl.concat([known, newest])
    return known


def _against(pairs: pl.DataFrame) -> pl.DataFrame:
    apart = pl.col("apart")
    pairs = pairs.with_columns(apart=pl.col("end_ns") - pl.col("their_end_ns")).sort("apart")
    # Wrong matches and interrupted calls scatter, so start from the densest third.
    third = ((pl.len().over("member").cast(pl.Int64) - 1) // 3).clip(1)
    pairs = pairs.with_columns(place=pl.int_range(pl.len()).over("member"), third=third)
    ahead = pairs.select("member", far="apart", place=pl.col("place") - pl.col("third"))
    densest = (
        pairs.join(ahead, on=["member", "place"], how="left")
        .with_columns(width=pl.col("far") - apart)
        .sort("width", "apart", nulls_last=True)
        .unique("member", keep="first")
        .select("member", low="apart", width=pl.col("width").fill_null(0))
    )
    # From `low`, since a double cannot hold the nanoseconds between two unrelated clocks.
    rest = apart - pl.col("low")
    near = pairs.join(densest, on="member").filter(rest.abs() <= 10 * pl.col("width") + _NEAR_NS)
    return near.group_by("member").agg(
        offset_ns=pl.col("low").first() + rest.median().cast(pl.Int64),
        error_ns=(rest - rest.median()).abs().median().cast(pl.Int64),
        collectives=pl.len().cast(pl.Int64),
        least_ns=(pl.col("start_ns") - pl.col("their_end_ns")).max(),
        most_ns=(pl.col("end_ns") - pl.col("their_start_ns")).min(),
    )


def _shared_by_hosts(found: pl.DataFrame, known: pl.DataFrame) -> pl.DataFrame:
    own, least, most = pl.col("offset_ns"), pl.col("least_ns"), pl.col("most_ns")
    found = found.with_columns(
        pl.when(least <= most).then(own.clip(least, most)).otherwise(own).alias("offset_ns")
    )
    settled = known.sort("member").unique("host", keep="first").select("host", settled="offset_ns")
    typical = own.sort().get(pl.len() // 2).over("host")
    shared = pl.when(pl.col("host") != "").then(pl.coalesce("settled", typical))
    is_possible = shared.is_between(least - _NOISE_NS, most + _NOISE_NS) | (
        (shared - own).abs() <= pl.col("error_ns")
    )
    offset = pl.when(is_possible).then(shared).otherwise(own)
    noise = (pl.col("error_ns") / pl.col("collectives").sqrt()).clip(_NOISE_NS)
    return found.join(settled, on="host", how="left").select(
        "member",
        offset_ns=pl.when(offset.abs() > noise).then(offset).otherwise(0),
        error_ns="error_ns",
        collectives="collectives",
    )


def combine(calls: pl.DataFrame) -> pl.DataFrame:
    matched = number_matches(calls)
    offsets = estimate(matched)
    if offsets.is_empty():
        raise NoDataError("no collective is in the traces of two ranks. Give several ranks.")
    members = matched.select("member", "rank", "source", "host").unique("member")
    return members.join(offsets, on="member", how="left").sort("member").drop("member")


def _offsets_of(stream: EventStream, processes: list[Process]) -> pl.DataFrame:
    """For a trace that is open already. Keeps only its collectives in memory."""
    tables = []
    for group in by_rank(processes):
        batches = (relevant(batch) for process in group for batch in stream.batches(process))
        try:
            tables.append(Reduced(group[0].rank, group[0].source, calls_of(Rank(group, batches))))
        except NoDataError:
            continue
    if not tables:
        raise NoDataError("the trace has no collectives.")
    return combine(stack(tables))


def align(stream: EventStream, processes: list[Process]) -> tuple[EventStream, list[str]]:
    """The processes on the lowest rank's clock, and what to tell the user about that."""
    ranked = [process for process in processes if process.rank is not None]
    hosts = {process.host for process in ranked}
    is_one_clock = len(hosts) == 1 and len({process.source for process in ranked}) == 1
    if is_one_clock or len(by_rank(ranked)) < 2:
        return Aligned(stream, processes, {}), []
    try:
        table = _offsets_of(stream, ranked)
    except NoDataError:
        note = "the ranks share no collective, so their clocks are left as they are."
        return Aligned(stream, processes, {}), [note] if len(hosts) > 1 or "" in hosts else []
    placed = table.drop_nulls("offset_ns")
    of_rank: dict[tuple[int | None, str], int] = {
        (rank, source): ns for rank, source, ns in placed["rank", "source", "offset_ns"].rows()
    }
    of_host: dict[str, int] = dict(
        placed.filter(pl.col("host") != "").reverse()["host", "offset_ns"].rows()
    )
    offsets = {
        each: of_rank.get((each.rank, each.source), of_host.get(each.host, 0)) for each in processes
    }
    return Aligned(stream, processes, offsets), _report(table)


def _report(table: pl.DataFrame) -> list[str]:
    reference = table.drop_nulls("offset_ns")["rank"][0]
    moved = (
        table.filter(pl.col("offset_ns") != 0)
        .group_by("host", "offset_ns", maintain_order=True)
        .agg("rank", pl.col("error_ns", "collectives").max())
    )
    notes = [
        f"clock offset of rank {_some(ranks)}{f' on {host}' if host else ''}: {ns / 1000:+,.1f} us "
        f"from rank {reference} (± {error / 1000:,.1f} us, {count:,} collectives), corrected."
        for host, ns, ranks, error, count in moved.head(_OFFSETS_TOLD).rows()
    ]
    if moved.height > _OFFSETS_TOLD:
        notes.append(f"{moved.height - _OFFSETS_TOLD:,} more clock offsets were corrected.")
    if unplaced := table.filter(pl.col("offset_ns").is_null())["rank"].to_list():
        notes.append(
            f"the clock offset of rank {_some(unplaced)} is unknown: no shared collective."
        )
    return notes or [f"no clock offset: by their collectives, all agree with rank {reference}."]


def _some(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:8])) + ", ..." * (len(ranks) > 8)

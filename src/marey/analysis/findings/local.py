"""The problems that show within one rank."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

import polars as pl

from marey.analysis.engine import intervals
from marey.analysis.model import kinds
from marey.analysis.model.host import Host
from marey.analysis.questions.idle import gaps_between
from marey.base.units import format_duration

LEAST_SHARE = {
    "garbage_collection": 0.1,
    "recompilation": 0.1,
    "input_bound": 0.2,
    "pageable_copies": 0.05,
    "syncs": 0.1,
    "launch_bound": 0.2,
    "exposed_communication": 0.2,
    "host_bound": 0.2,
}

_LEAST_NS = 1_000_000
_FEWEST_COLLECTIONS = 3
_COLLECTING_AT_START_UP_NS = 50_000_000
_SHORTEST_SLOW_BATCH_NS = 1_000_000
_SHORTEST_SLOW_COPY_NS = 20_000
_LONGEST_LAUNCH_GAP_NS = 1_000_000
_FEWEST_LAUNCH_GAPS = 20
_FEWEST_LONG_GAPS = 3
# torch.compile compiles again once it has seen a second shape, and that is no problem.
_LAST_STEP_OF_COMPILING = 2


class Problem(NamedTuple):
    code: str
    time_ns: int
    period_ns: int  # The time that was looked at.
    start_ns: int
    evidence: str


class _Search:
    """Each moment in which the device did not compute is blamed on one problem at most."""

    def __init__(self, host: Host, period: pl.DataFrame) -> None:
        self.host, self.period = host, period
        self.period_ns = intervals.length_ns(period)
        self.has_steps = period["step"].count() > 0
        self.busy = intervals.union(host.work)
        self._blamed: list[pl.DataFrame] = []

    def within(self, events: pl.DataFrame) -> pl.DataFrame:
        return events.filter(intervals.overlap_ns(events, self.period) > 0)

    def after_the_first(self, events: pl.DataFrame) -> pl.DataFrame:
        """Without steps, the first of a kind is taken for the start-up."""
        if events.is_empty():
            return events
        events = intervals.outermost(events)
        return self.within(events if self.has_steps else events.slice(1))

    def excuse(self, events: pl.DataFrame) -> None:
        self._blamed.append(events)

    def blame(
        self, code: str, events: pl.DataFrame, hidden: pl.DataFrame, *, must_recur: bool = True
    ) -> Problem | None:
        """For the time of `events` that is not `hidden` behind useful work, if that is enough."""
        self.excuse(events)
        least_ns = max(LEAST_SHARE[code] * self.period_ns, _LEAST_NS)
        if intervals.length_ns(events) < least_ns:
            return None
        taken = intervals.union(hidden, *self._blamed[:-1])
        exposed = intervals.outside(intervals.union(events), taken)
        lost = intervals.overlap_ns(self.period, exposed)
        if (time_ns := int(lost.sum())) < least_ns:
            return None
        # One hiccup is no pattern.
        is_testable = must_recur and self.period["step"].count() > 2
        if is_testable and time_ns - lost.sort()[-1] < least_ns / 2:
            return None
        longest = intervals.inside(exposed, self.period).sort(-intervals.LENGTH, "start_ns")
        return Problem(code, time_ns, self.period_ns, longest["start_ns"][0], "")


def _mean(events: pl.DataFrame) -> str:
    return format_duration(intervals.length_ns(events) / events.height)


def _median_ns(events: pl.DataFrame) -> int:
    return int((events["end_ns"] - events["start_ns"]).sort()[events.height // 2])


def _costliest(events: pl.DataFrame, column: str = "name") -> str:
    totals = events.group_by(column).agg(total=intervals.LENGTH.sum()).sort("total", column)
    return shortened(totals[column][-1])


def shortened(name: str) -> str:
    """A kernel's parameters say nothing here."""
    name = re.sub(r"(?<=[\w>])\([^()]*(\*|, |>)[^()]*\)$", "", name[:1000])
    return name if len(name) <= 80 else f"{name[:50]}...{name[-27:]}"


def _garbage_collection(search: _Search) -> Problem | None:
    pauses = search.within(search.host.collections)
    problem = search.blame("garbage_collection", pauses, search.busy)
    if problem is None or pauses.height < _FEWEST_COLLECTIONS:
        return None
    if not search.has_steps and problem.time_ns < _COLLECTING_AT_START_UP_NS:
        return None
    longest = format_duration((pauses["end_ns"] - pauses["start_ns"]).sort()[-1])
    return problem._replace(evidence=f"{pauses.height:,} collections ran, of up to {longest}")


def _recompilation(search: _Search) -> Problem | None:
    host, problem = search.host, None
    compilations = search.after_the_first(host.compilations)
    if search.has_steps:
        later = search.period.filter(pl.col("step") > _LAST_STEP_OF_COMPILING)
        compilations = compilations.filter(intervals.overlap_ns(compilations, later) > 0)
    if search.has_steps or host.named(kinds.RECOMPILED_REGION).height:
        problem = search.blame("recompilation", compilations, search.busy, must_recur=False)
    search.excuse(host.compilations)
    if problem is None:
        return None
    times = "once" if compilations.height == 1 else f"{compilations.height:,} times"
    evidence = f"The compiler ran {times} after the start-up, for {_mean(compilations)} on average"
    return problem._replace(evidence=evidence)


def _input_bound(search: _Search) -> Problem | None:
    fetches = search.after_the_first(search.host.loading)
    problem = search.blame("input_bound", fetches, search.busy)
    search.excuse(search.host.loading)
    if problem is None or problem.time_ns < _SHORTEST_SLOW_BATCH_NS * fetches.height:
        return None
    evidence = f"{_costliest(fetches)} took {_mean(fetches)} a batch, over {fetches.height:,}"
    return problem._replace(evidence=evidence)


def _pageable_copies(search: _Search) -> Problem | None:
    work = search.host.work
    is_slow = pl.col("name").str.contains("Pageable") & (intervals.LENGTH >= _SHORTEST_SLOW_COPY_NS)
    copies = search.within(work.filter(is_slow))
    # Without steps, a burst of copies is most likely the weights being loaded.
    if copies.is_empty() or not search.has_steps:
        search.excuse(copies)
        return None
    from_launch = copies.with_columns(start_ns=pl.min_horizontal("launch_ns", "start_ns"))
    problem = search.blame("pageable_copies", from_launch, work.filter(~is_slow))
    evidence = f"{_costliest(copies)} ran {copies.height:,} times, for {_mean(copies)} on average"
    return problem and problem._replace(evidence=evidence)


def _syncs(search: _Search, gaps: pl.DataFrame) -> Problem | None:
    # Had it not waited, the host would have been ahead by just the time that it waited.
    gaps = search.within(gaps.filter(cause="sync")).with_columns(
        end_ns=pl.min_horizontal("end_ns", pl.col("start_ns") + pl.col("blocked_ns"))
    )
    problem = search.blame("syncs", gaps, search.busy)
    if problem is None or gaps.height < 2:
        return None
    calls = search.within(search.host.blocking_calls)
    evidence = f"The device ran dry {gaps.height:,} times after the host had waited for it"
    if calls.height:
        evidence += f", mostly in {_costliest(calls)}"
    if (launched := gaps.filter(pl.col("last_launcher") != "")).height:
        evidence += f", after work of {_costliest(launched, 'last_launcher')}"
    return problem._replace(evidence=evidence)


def _launch_bound(search: _Search, gaps: pl.DataFrame) -> Problem | None:
    is_launch = pl.col("cause").is_in(["late_launch", "launch_overhead"])
    gaps = search.within(gaps.filter(is_launch, intervals.LENGTH <= _LONGEST_LAUNCH_GAP_NS))
    if gaps.height < _FEWEST_LAUNCH_GAPS:
        return None
    if (problem := search.blame("launch_bound", gaps, search.busy)) is None:
        return None
    typical = format_duration(_median_ns(search.host.work))
    evidence = (
        f"The device waited for {gaps.height:,} launches, {_mean(gaps)} each on average, "
        f"and its median kernel takes {typical}"
    )
    return problem._replace(evidence=evidence)


def _exposed_communication(search: _Search, operators: pl.DataFrame) -> Problem | None:
    host, columns = search.host, ("name", *intervals.TIMES)
    kernels = host.work.filter(kind="communication")
    calls = search.after_the_first(
        pl.concat([kernels.select(columns), host.collectives.select(columns)])
    )
    if calls.height < 2:
        return None
    computing = host.work.filter(kind="compute") if host.work.height else operators
    if (problem := search.blame("exposed_communication", calls, computing)) is None:
        return None
    total = format_duration(intervals.length_ns(intervals.inside(calls, search.period)))
    evidence = f"Collectives ran for {total} in all, most of it in {_costliest(calls)}"
    return problem._replace(evidence=evidence)


def _host_bound(search: _Search, gaps: pl.DataFrame) -> Problem | None:
    """Without steps, a long gap is most likely a start-up, or a server with no requests."""
    is_long = intervals.LENGTH > _LONGEST_LAUNCH_GAP_NS
    gaps = search.within(gaps.filter(is_long, cause="late_launch"))
    if not search.has_steps or gaps.height < _FEWEST_LONG_GAPS:
        return None
    evidence = f"The device had nothing to do {gaps.height:,} times, for {_mean(gaps)} on average"
    if (launched := gaps.filter(pl.col("launcher") != "")).height:
        evidence += f", mostly before {_costliest(launched, 'launcher')}"
    problem = search.blame("host_bound", gaps, search.busy)
    return problem and problem._replace(evidence=evidence)


def problems_of(host: Host, period: pl.DataFrame, operators: pl.DataFrame) -> list[Problem]:
    """`operators` is a cover of the time in which the host computed."""
    search = _Search(host, period)

    def each() -> Iterator[Problem | None]:
        yield from (_garbage_collection(search), _recompilation(search), _input_bound(search))
        if host.work.is_empty():
            yield _exposed_communication(search, operators)
            return
        gaps = gaps_between(host.work, host)
        yield from (_pageable_copies(search), _syncs(search, gaps), _launch_bound(search, gaps))
        yield from (_exposed_communication(search, operators), _host_bound(search, gaps))

    return [problem for problem in each() if problem is not None]


def checkable(host: Host, period: pl.DataFrame) -> set[str]:
    """The codes for which the trace has the data."""
    has_steps, has_launches = period["step"].count() > 0, host.work["launch_ns"].count() > 0
    has_data = {
        "garbage_collection": host.collections.height or _records_collections(host),
        "recompilation": has_steps or host.compilations.height,
        "input_bound": host.loading.height,
        "pageable_copies": has_steps and host.work.height,
        "syncs": has_launches,
        "launch_bound": has_launches,
        "host_bound": has_steps and has_launches,
        "exposed_communication": host.collectives.height
        or host.work.filter(kind="communication").height,
    }
    return {code for code, is_there in has_data.items() if is_there}


def _records_collections(host: Host) -> bool:
    options = host.process.metadata.get("options")
    if not isinstance(options, dict):
        return False
    sources = options.get("sources")
    return sources is None or (isinstance(sources, list) and "gc" in sources)

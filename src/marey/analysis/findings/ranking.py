"""Turns all ranks' problems into a few findings, each with its evidence and a remedy."""

from __future__ import annotations

from typing import Any, NamedTuple

import polars as pl

from marey.analysis.engine.scale import Reduced
from marey.analysis.findings.evidence import Evidence
from marey.analysis.findings.late_rank import arrivals_of, find_late_rank
from marey.analysis.findings.local import (
    LEAST_SHARE,
    Problem,
    checkable,
    problems_of,
)
from marey.analysis.model.host import main_host
from marey.analysis.model.rank import Rank
from marey.analysis.model.steady_time import steady_time
from marey.base.units import format_duration
from marey.trace.errors import NoDataError

_MOST_FINDINGS = 5
# On a GPU, the others cost only the time that the device's work does not hide.
_JUDGED_WITHOUT_WORK = frozenset({"garbage_collection", "recompilation", "straggler"})
_WORK_OF_LAUNCHES = "the GPU work that was launched"


class _Wording(NamedTuple):
    subject: str
    remedy: str
    needs: str


_WORDING = {
    "input_bound": _Wording(
        "Waiting for data",
        "Give the DataLoader more workers (num_workers, persistent_workers, prefetch_factor), or "
        "make each sample cheaper to read and decode.",
        'a DataLoader, or a span named "data"',
    ),
    "launch_bound": _Wording(
        "Waiting for the host to launch work",
        "Launch fewer and larger kernels: use a larger batch, torch.compile, CUDA graphs or a "
        "fused optimizer.",
        "GPU work and its launches",
    ),
    "syncs": _Wording(
        "Synchronising with the device",
        "Keep values on the device: call .item(), .cpu() and synchronize() once in many steps, "
        "and do not branch on a tensor.",
        "GPU work and its launches",
    ),
    "pageable_copies": _Wording(
        "Copying pageable memory",
        "Pin it (pin_memory=True), and copy with non_blocking=True.",
        "GPU work and steps",
    ),
    "host_bound": _Wording(
        "Waiting for other work on the host",
        "`marey analyze idle` says what the host was doing. Do that less often, in another "
        "process, or after launching the device's work.",
        "GPU work and steps",
    ),
    "exposed_communication": _Wording(
        "Communication that no computation hides",
        "Overlap it (smaller buckets, prefetching, async_op=True), or send less (no_sync() while "
        "accumulating, lower precision). If it is mostly waiting, see `marey analyze collectives`.",
        "collectives",
    ),
    "straggler": _Wording(
        "Waiting for rank {rank}",
        "Even out the ranks' work, or check that rank's host and device. "
        "`marey analyze stragglers` compares them all.",
        "the collectives of two ranks",
    ),
    "garbage_collection": _Wording(
        "Garbage collection",
        "Call gc.freeze() after the set-up, raise gc.set_threshold(), or collect only once in "
        "many steps, on all ranks together.",
        "the gc source",
    ),
    "recompilation": _Wording(
        "Compiling again",
        "TORCH_LOGS=recompiles or JAX_LOG_COMPILES=1 says why. Pad inputs to a few shapes, or "
        "mark those that vary (dynamic=True, torch._dynamo.mark_dynamic).",
        "steps",
    ),
}


class Clues(NamedTuple):
    """All that findings need of one rank."""

    problems: list[Problem]
    checked: set[str]
    arrivals: pl.DataFrame | None
    is_work_unknown: bool = False


def clues_of(rank: Rank, evidence: Evidence) -> Clues:
    if (host := main_host(rank)) is None:
        return Clues([], set(), None)
    period, pid = steady_time(host), host.process.pid
    checked, arrivals = checkable(host, period), None
    if "exposed_communication" in checked:
        arrivals = arrivals_of(rank, evidence.self_times(pid, period))
    problems = problems_of(host, period, evidence.computing(pid))
    if host.is_work_unknown:
        problems = [problem for problem in problems if problem.code in _JUDGED_WITHOUT_WORK]
        checked &= _JUDGED_WITHOUT_WORK
    return Clues(problems, checked, arrivals, host.is_work_unknown)


def _finding(rank: int | None, problem: Problem, where: str = "") -> dict[str, Any]:
    wording = _WORDING[problem.code]
    message = (
        f"{wording.subject.format(rank=rank)} costs {format_duration(problem.time_ns)} of "
        f"{format_duration(problem.period_ns)} ({problem.time_ns / problem.period_ns:.0%}){where}. "
        f"{problem.evidence}. {wording.remedy}"
    )
    return {
        "code": problem.code,
        "message": message,
        "time_ns": problem.time_ns,
        "rank": rank,
        "start_ns": problem.start_ns,
    }


def _given_straggler(
    found: list[tuple[int | None, Problem]], late_rank: int, lateness: Problem
) -> list[tuple[int | None, Problem]]:
    """The others' waiting is not the network's fault, and its own problems are why it is late."""
    shared = {problem.code for rank, problem in found if rank != late_rank}
    kept: list[tuple[int | None, Problem]] = [(late_rank, lateness)]
    for rank, problem in found:
        time_ns = problem.time_ns
        if rank != late_rank and problem.code == "exposed_communication":
            time_ns -= lateness.time_ns
        elif rank == late_rank and problem.code not in shared:
            time_ns = min(time_ns, lateness.time_ns)
        if time_ns >= LEAST_SHARE[problem.code] * problem.period_ns:
            kept.append((rank, problem._replace(time_ns=time_ns)))
    return kept


def findings_of(ranks: list[Reduced[Clues]]) -> dict[str, list[dict[str, Any]]]:
    """The `findings`, and the kinds that went `unchecked` for lack of data."""
    found = [(each.rank, problem) for each in ranks for problem in each.value.problems]
    checked = set().union(*(each.value.checked for each in ranks))
    arrivals = [
        Reduced(it.rank, it.source, table)
        for it in ranks
        if (table := it.value.arrivals) is not None
    ]
    try:
        if late := find_late_rank(arrivals):
            found = _given_straggler(found, *late)
        checked.add("straggler")
    except NoDataError:
        pass
    by_code: dict[str, list[tuple[int | None, Problem]]] = {}
    for rank, problem in sorted(found, key=lambda each: -each[1].time_ns):
        by_code.setdefault(problem.code, []).append((rank, problem))
    findings = []
    for code, ((rank, worst), *others) in by_code.items():
        where = f" on rank {rank}" if len(ranks) > 1 and code != "straggler" else ""
        if others:
            where += f", the worst of {len(others) + 1:,} ranks that have it"
        findings.append(_finding(rank, worst, where))
    needs = {code: wording.needs for code, wording in _WORDING.items()}
    if any(each.value.is_work_unknown for each in ranks):
        needs |= dict.fromkeys(needs.keys() - _JUDGED_WITHOUT_WORK, _WORK_OF_LAUNCHES)
    return {
        "findings": findings[:_MOST_FINDINGS],
        "unchecked": [
            {"code": code, "needs": needs[code]} for code in needs if code not in checked
        ],
    }

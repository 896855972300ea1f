"""Runs contenders in turn, so that a slow phase of the machine hits all of them alike."""

from __future__ import annotations

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import marey


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    result: str
    target: str
    is_met: bool | None


def interleave(contenders: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The median of each contender, after one round that is thrown away."""
    readings: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, measure in contenders.items():
            readings[name].append(measure())
    return {name: statistics.median(values[1:]) for name, values in readings.items()}


def timed(
    work: Callable[[], object],
    inside: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
) -> Callable[[], float]:
    """Wall nanoseconds of `work`, without the profiler's start and stop."""

    def measure() -> float:
        with inside():
            start = time.perf_counter_ns()
            work()
            return time.perf_counter_ns() - start

    return measure


def added_by(
    inside: Callable[[], AbstractContextManager[Any]], work: Callable[[], object], count: int
) -> Callable[[], float]:
    """What a profiler adds to each of the `count` events of `work`, over a run just before it."""

    def measure() -> float:
        work()  # The last contender may have left the caches cold.
        plain = timed(work)()
        return (timed(work, inside)() - plain) / count

    return measure


@contextlib.contextmanager
def recording(**options: Any) -> Iterator[marey.Capture]:
    """A capture with the defaults, into a fresh file on the disk that holds temporary files."""
    with (
        tempfile.TemporaryDirectory() as folder,
        marey.profile(Path(folder, "bench.marey"), **options) as capture,
    ):
        yield capture


def in_fresh_process(module: str, function: str, *arguments: object, python: str = "") -> Any:
    code = f"import json, {module} as m; print(json.dumps(m.{function}(*{arguments!r})))"
    result = subprocess.run([python or sys.executable, "-c", code], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"{module}.{function} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def peak_memory_mb() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def duration(nanoseconds: float) -> str:
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if nanoseconds >= size:
            return f"{nanoseconds / size:.3g} {unit}"
    return f"{nanoseconds:,.0f} ns"


def ratio_row(work: str, ours_ns: float, peer: str, peer_ns: float, target: float) -> Row:
    ratio = peer_ns / ours_ns
    shown = f"{ratio:,.{2 if ratio < 10 else 0}f}x"
    peers = f"{peer}: {duration(peer_ns)}"
    return Row(work, duration(ours_ns), peers, shown, f"{target:g}x", ratio >= target)

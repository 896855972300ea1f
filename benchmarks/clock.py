"""How far converted times stray from the system clock over a minute."""

import tempfile
import time
from pathlib import Path

import marey
from benchmarks.harness import Row, duration


def _mark_between_readings() -> tuple[int, int]:
    before = time.time_ns()
    marey.mark("now")
    return before, time.time_ns()


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        with marey.profile(Path(folder, "bench.marey")) as capture:
            readings = []
            for _ in range(600):
                readings += [_mark_between_readings() for _ in range(5)]
                time.sleep(0.1)
        trace = capture.trace()
    times = trace.events.filter(name="now")["start_ns"]
    # A mark is somewhere between its two readings, so the further of them bounds its error. The
    # tightest of five in a row leaves out those that were interrupted.
    bounds = [
        max(abs(mark - before), abs(mark - after))
        for mark, (before, after) in zip(times, readings, strict=True)
    ]
    worst = max(min(bounds[first : first + 5]) for first in range(0, len(bounds), 5))
    work = f"Worst clock error over a minute ({trace.metadata['clock_source']})"
    return [Row(work, duration(worst), "", duration(worst), "under 10 us", worst < 10_000)]

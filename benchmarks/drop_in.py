"""`key_averages().table()` on a million operators, each tool in a fresh process.

marey's time includes loading the recording, starting its helper process and importing Polars there.
Memory is the peak of the whole process, torch itself included, plus the peak of that helper.
"""

import importlib
import statistics
import time

import torch

from benchmarks.harness import Row, in_fresh_process, peak_memory_mb, ratio_row
from benchmarks.helper_memory import helper_peaks_mb

_COUNT = 1_000_000
_MEMORY_TARGET = 5


def measure(module: str) -> dict[str, float]:
    torch.set_num_threads(1)
    one = torch.ones(1)
    with importlib.import_module(module).profile() as profiler:
        for _ in range(_COUNT):
            torch.add(one, one)
    start = time.perf_counter_ns()
    table = profiler.key_averages().table()
    elapsed = time.perf_counter_ns() - start
    assert str(_COUNT) in table.split()
    helpers_mb = helper_peaks_mb()
    assert len(helpers_mb) == (module == "marey.torch_profiler")
    return {"ns": elapsed, "mb": peak_memory_mb() + sum(helpers_mb)}


def rows() -> list[Row]:
    runs = [in_fresh_process(__name__, "measure", "marey.torch_profiler") for _ in range(3)]
    ours = {key: statistics.median(run[key] for run in runs) for key in ("ns", "mb")}
    theirs = in_fresh_process(__name__, "measure", "torch.profiler")  # It takes a minute.
    saving = theirs["mb"] / ours["mb"]
    work = "`key_averages().table()` of 1M operators"
    return [
        ratio_row(work, ours["ns"], "torch.profiler", theirs["ns"], 50),
        Row(
            "Peak memory of that process and its helper",
            f"{ours['mb']:,.0f} MB",
            f"torch.profiler: {theirs['mb']:,.0f} MB",
            f"{saving:.1f}x",
            f"{_MEMORY_TARGET}x",
            saving >= _MEMORY_TARGET,
        ),
    ]

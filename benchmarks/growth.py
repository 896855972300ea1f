"""Whether any command's time grows faster than its input."""

import contextlib
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

import marey
from benchmarks.harness import Row, duration, in_fresh_process
from marey.analysis.questions import QUESTIONS
from marey.cli import _app

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.ranks import Job

_EVENTS = 100_000
_REPEATS = 3


def record_training(path: str, events: int) -> None:
    import torch

    torch.set_num_threads(1)
    model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.ones(2, 4, 16)
    with marey.profile(path, shapes=True, memory=True):
        for _ in range(events // 1300):
            model(batch).sum().backward()
            optimizer.step()
            marey.step()


def _record_ranks(path: str, events: int) -> None:
    job = Job(8)
    for _ in job.steps(events // 8 // 100):
        for _ in range(33):
            job.meet()
    job.write()
    Path("job").rename(path)


def _commands(path: str) -> dict[str, list[str]]:
    query = "SELECT name, SUM(duration_ns) FROM events GROUP BY name"
    return {
        "summary": ["summary", path],
        "diff": ["diff", path, path],
        "query": ["query", path, query],
        "report": ["report", path, "--force"],
        **{f"analyze {name}": ["analyze", name, path] for name in QUESTIONS},
        **{
            f"export to .{suffix}": ["export", path, "-o", f"out.{suffix}", "--force"]
            for suffix in ("json", "pftrace", "parquet", "folded")
        },
    }


def _time_ns(arguments: list[str]) -> int | None:
    """None if the input has nothing to answer with."""
    start = time.perf_counter_ns()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if _app(arguments, standalone_mode=False):
            return None
    return time.perf_counter_ns() - start


def _worst_row(what: str, small: str, large: str) -> Row:
    before, after = _commands(small), _commands(large)
    pairs = {}
    for name, arguments in before.items():
        if _time_ns(arguments):  # This run also pays for imports.
            turns = [(_time_ns(arguments), _time_ns(after[name])) for _ in range(_REPEATS)]
            pairs[name] = [statistics.median(each) for each in zip(*turns, strict=True)]
    name, (small_ns, large_ns) = max(pairs.items(), key=lambda each: each[1][1] / each[1][0])
    growth = large_ns / small_ns
    return Row(
        f"Ten times {what}, worst of {len(pairs)} commands",
        f"{name}: {duration(large_ns)}",
        f"once: {duration(small_ns)}",
        f"{growth:.1f}x",
        "about 10x",
        growth < 12,
    )


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 10):
            path = f"{folder}/training{times}.marey"
            in_fresh_process(__name__, "record_training", path, times * _EVENTS)
        with contextlib.chdir(folder):
            for times in (1, 10):
                _record_ranks(f"ranks{times}", times * _EVENTS)
            return [
                _worst_row("a torch recording", "training1.marey", "training10.marey"),
                _worst_row("a GPU trace of 8 ranks", "ranks1", "ranks10"),
            ]

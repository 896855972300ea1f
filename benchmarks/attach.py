"""What listening and an on-demand capture cost a job whose main thread never rests."""

import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import marey
from benchmarks.harness import Row, duration
from marey.base.options import Options
from marey.control.request import Request
from marey.operate import client
from marey.storage import folder

_JOBS = 5
_CAPTURES = 5
_IDLE_SECONDS = 65  # Long enough to hold the listener's check of its socket, once a minute.

_JOB = """
import json, select, time, torch, marey

torch.set_num_threads(1)
one, ends = torch.ones(1), [time.perf_counter_ns()]
torch.optim.SGD([one])  # As in a real job, which has imported far more by now.
print(flush=True)
while not select.select([0], [], [], 0)[0]:
    for _ in range(300):
        torch.add(one, one)
    sum(range(400_000))
    marey.step()
    ends.append(time.perf_counter_ns())
print(json.dumps(ends))
"""


@contextlib.contextmanager
def _listening(source: str) -> Iterator[tuple[subprocess.Popen[bytes], client.Target]]:
    with subprocess.Popen(
        [sys.executable, "-c", source],
        env={**os.environ, "MAREY_LISTEN": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        job.stdout.readline()
        [target] = [each for each in client.find_listeners() if each.pid == job.pid]
        yield job, target


def _capture(target: client.Target, **fields: int) -> tuple[int, int, dict[str, int]]:
    """When it was asked for, when the job said that it was recording, and the outcome."""
    news = {}

    def hear(_: client.Target, message: dict[str, object]) -> None:
        news.update(message)
        if message.get("state") == "collecting":
            news.setdefault("collecting_ns", time.time_ns())

    with tempfile.TemporaryDirectory() as path:
        folder.claim(path, None, force=False, remedy="")
        request = Request(path, Options("process", "sample", None, 2 * 10**9, False), **fields)
        asked_ns = time.time_ns()
        target.connect()
        target.send(command="capture", request=request.encode())
        client.exchange([target], hear, lambda: "outcome" in news, 600)
        target.hang_up()
        assert "aten::add" in marey.load(path).events["name"]
    time.sleep(0.2)
    return asked_ns, news.get("collecting_ns", 0), news["outcome"]


def _measure_job() -> tuple[list[int], list[float]]:
    """Each request's latency, and how much longer the longest step around each end was."""
    with _listening(_JOB) as (job, target):
        by_time = [_capture(target, duration_ns=10**8) for _ in range(_CAPTURES)]
        outcomes = [_capture(target, steps=20)[2] for _ in range(_CAPTURES)]
        ends = json.loads(job.communicate()[0])
    lengths = [end - start for start, end in itertools.pairwise(ends)]
    extras = []
    for outcome in outcomes:
        after = outcome["first_step"] + outcome["steps"]
        # The stop itself falls in the last recorded step, and the closing in the next ones.
        longest, *neighbours = (max(lengths[after + at - 1 :][:4]) for at in (0, -12, -8, -4, 4))
        extras.append(longest - statistics.median(neighbours))
    return [began_ns - asked_ns for asked_ns, began_ns, _ in by_time], extras


def _idle_share() -> float:
    def busy_ns(pid: int) -> int:
        threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
        return sum(int(path.read_text().split()[0]) for path in threads)

    with _listening("import sys; print(flush=True); sys.stdin.read()") as (job, _):
        time.sleep(1)
        before = busy_ns(job.pid)
        time.sleep(_IDLE_SECONDS)
        return (busy_ns(job.pid) - before) / 1e9 / _IDLE_SECONDS


def _row(work: str, readings_ns: list[float], target_ms: int) -> Row:
    shown = duration(median_ns := max(statistics.median(readings_ns), 0))
    return Row(work, shown, "", shown, f"{target_ms} ms", median_ns < target_ms * 1e6)


def rows() -> list[Row]:
    with tempfile.TemporaryDirectory() as runtime:
        os.environ["MAREY_RUNTIME_DIR"] = runtime
        jobs = [_measure_job() for _ in range(_JOBS + 1)][1:]  # The first may compile the bridge.
        idle = _idle_share()
    return [
        _row("From a busy job's first request to recording", [each[0] for each, _ in jobs], 50),
        _row("The same, for later ones", [ns for each, _ in jobs for ns in each[1:]], 50),
        _row(
            "Added to the step in which a capture ends", [ns for _, each in jobs for ns in each], 5
        ),
        Row(
            "Listening while idle, of a core", f"{idle:.4%}", "", f"{idle:.4%}", "0.1%", idle < 1e-3
        ),
    ]

"""Runs each workload once, in a process and a folder of its own, against a shared deadline."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import marey

from . import workloads
from .facts import read_facts
from .timeline import Timeline, read_timeline

_REPOSITORY = Path(__file__).parents[2]
_LOG = "log.txt"
_UNDER_MAREY_RUN = (workloads.whole_program, workloads.nvtx)
_VARIABLES = {
    workloads.only_listening: {"MAREY_LISTEN": "1"},
    workloads.around_torch_with_teardown: {"TEARDOWN_CUPTI": "1"},
}

Workload = Callable[..., None]


class RunError(Exception):
    pass


class Run:
    """What a workload left."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.facts: dict[str, Any] = read_facts(folder)

    def timeline(self, name: str = workloads.RECORDING) -> Timeline:
        """A recording is read through its export, by the same code as torch's traces."""
        path = self.folder / name
        if path.suffix == ".marey":
            recording, path = path, path.with_suffix(".json.gz")
            if not path.exists():
                marey.load(recording).export(path)
        return read_timeline(path)


class Runner:
    def __init__(self, output: Path, gpu_class: str, total_seconds: float) -> None:
        self.source = ""  # "cuda" or "rocm", once that is known.
        self._output = output
        self._gpu_class = gpu_class
        self._deadline = time.monotonic() + total_seconds
        self._failures: dict[Workload, str | None] = {}

    def run(self, workload: Workload, timeout: float = 60) -> Run:
        folder = self._output / f"{workload.__name__}.run"
        if workload not in self._failures:
            self._failures[workload] = self._execute(workload, folder, timeout)
        if failure := self._failures[workload]:
            raise RunError(f"{workload.__name__} {failure}")
        return Run(folder)

    def _execute(self, workload: Workload, folder: Path, timeout: float) -> str | None:
        shutil.rmtree(folder, ignore_errors=True)
        timeout = min(timeout, self._deadline - time.monotonic())
        if timeout <= 0:
            return "was not run, because the time was up. Try it alone, with --only"
        folder.mkdir(parents=True)
        command = ["-m", workloads.__name__, workload.__name__, self._gpu_class, self.source]
        if workload in _UNDER_MAREY_RUN:
            command = ["-m", "marey", "run", "-o", workloads.RECORDING, *command]
        variables = _VARIABLES.get(workload, {})
        status = run_with_timeout([sys.executable, *command], folder, timeout, **variables)
        if status is None:
            return f"did not end within {timeout:.0f} s. See {folder / _LOG}"
        if status != (-signal.SIGKILL if workload is workloads.killed else 0):
            last_line = (folder / _LOG).read_text(errors="replace").strip().rpartition("\n")[2]
            return f"ended with status {status}: {last_line[:200]}. See {folder / _LOG}"
        return None


def run_with_timeout(
    command: list[str], folder: Path, timeout: float, **variables: str
) -> int | None:
    """Returns the status, or None if the time ran out. The command's children end with it."""
    path = os.pathsep.join(filter(None, [str(_REPOSITORY), os.environ.get("PYTHONPATH")]))
    with (folder / _LOG).open("w") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **variables, "PYTHONPATH": path},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        _signal_group(process, signal.SIGUSR1)  # Writes its stacks to the log.
        return None
    finally:
        _signal_group(process, signal.SIGKILL)


def _signal_group(process: subprocess.Popen[bytes], number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, number)
    with contextlib.suppress(subprocess.TimeoutExpired):  # A process may be stuck in the driver.
        process.wait(1)

"""Runs trials, and compares each with the same program when nothing records it."""

import collections
import contextlib
import json
import os
import random
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from scripts.soak import recordings, setting
from scripts.soak.ledger import Ledger
from scripts.soak.plans import SIGNAL_OF_ENDING, STATUS_OF_ENDING, Plan, choose_options

PATIENCE_SECONDS = 120

_PROGRAM = ["-m", "scripts.soak.program"]


class Outcome(NamedTuple):
    status: int | None  # None if it hung.
    stdout: str
    stderr: str  # Without marey's warnings.


class Trials:
    """`small_disk` is a filesystem that the program may fill."""

    def __init__(
        self, folder: Path, small_disk: Path, environment: Mapping[str, str], python: str
    ) -> None:
        self._program = [python, *_PROGRAM]
        self._folder, self._small_disk, self._environment = folder, small_disk, environment
        self._unrecorded: dict[Plan, Outcome] = {}
        self.events_checked = 0
        self._forker = subprocess.Popen(
            self._program,
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )

    def close(self) -> None:
        self._forker.communicate()

    def problems_of(self, plan: Plan) -> list[str]:
        """The trial's folder is kept if there are any."""
        control = Plan(0, plan.ending, plan.hardships, 0.01, False, is_recorded=False)
        if control not in self._unrecorded:
            with self._place(control) as (folder, output):
                self._unrecorded[control] = self._run(control, folder, output)
        expected = self._unrecorded[control]
        if expected.status != STATUS_OF_ENDING[plan.ending] or "working" not in expected.stdout:
            return [f"it does not reach its ending even without marey: {expected}"]

        with self._place(plan) as (folder, output):
            outcome = self._run(plan, folder, output)
            problems = [
                f"its {field} without marey is {wanted!r}, and with it: {found}"
                for field, found, wanted in zip(Outcome._fields, outcome, expected, strict=True)
                if found != wanted
            ]
            if outcome.status is None:
                problems = [f"it hung:\n{outcome.stderr}"]
            found, events = recordings.check(plan, Ledger(folder / "ledger"), output)
            self.events_checked += events
            if problems := problems + found:
                kept = shutil.copytree(folder, self._folder / f"failed-{plan.seed}")
                if output.is_dir() and not output.is_relative_to(folder):
                    shutil.copytree(output, kept / "output")
        return problems

    @contextlib.contextmanager
    def _place(self, plan: Plan) -> Iterator[tuple[Path, Path]]:
        folder = self._folder / f"trial-{plan.seed}"
        disk = self._small_disk / folder.name if "full-disk" in plan.hardships else folder
        for each in {folder, disk}:
            shutil.rmtree(each, ignore_errors=True)
            each.mkdir()
        yield folder, disk / "output"
        for each in {folder, disk}:
            shutil.rmtree(each, ignore_errors=True)

    def _run(self, plan: Plan, folder: Path, output: Path) -> Outcome:
        ledger = Ledger(folder / "ledger")
        launch = self._under_marey_run if plan.is_under_marey_run else self._forked
        with launch(plan, folder, output) as (leader, wait):
            status, deadline = None, time.monotonic() + PATIENCE_SECONDS
            while status is None and not ledger.ready_pid and time.monotonic() < deadline:
                status = wait(0.002)
            needs_signal = status is None and ledger.ready_pid and plan.ending in SIGNAL_OF_ENDING
            if needs_signal and (status := wait(plan.seconds)) is None:
                number = signal.Signals[SIGNAL_OF_ENDING[plan.ending]]
                # The out-of-memory killer picks the program, and a scheduler what it launched.
                os.kill(ledger.ready_pid if number == signal.SIGKILL else leader, number)
            if status is None and (status := wait(PATIENCE_SECONDS)) is None:
                os.killpg(leader, signal.SIGUSR1)
                if wait(1) is None:
                    os.killpg(leader, signal.SIGKILL)
                    wait(PATIENCE_SECONDS)
        stdout, stderr = (_read(folder / name) for name in ("stdout", "stderr"))
        own = [line for line in stderr.splitlines(keepends=True) if not line.startswith("marey:")]
        if "Traceback" in (said := _read(folder / "launcher-stderr")):
            own.append(said)
        return Outcome(status, stdout, "".join(own))

    @contextlib.contextmanager
    def _forked(
        self, plan: Plan, folder: Path, output: Path
    ) -> Iterator[tuple[int, Callable[[float], int | None]]]:
        def hear(seconds: float | None) -> int | None:
            has_answered = select.select([self._forker.stdout], [], [], seconds)[0]
            return int(self._forker.stdout.readline()) if has_answered else None

        self._forker.stdin.write(f"{_request(plan, folder, output)}\n".encode())
        yield hear(None), hear

    @contextlib.contextmanager
    def _under_marey_run(
        self, plan: Plan, folder: Path, output: Path
    ) -> Iterator[tuple[int, Callable[[float], int | None]]]:
        options = choose_options(random.Random(plan.seed))
        command = [
            *(sys.executable, "-m", "marey", "run", "-o", output / "0-process.marey"),
            *("--python", options["python"], "--max-size", options["max_size"]),
            *("--", *self._program, _request(plan, folder, output)),
        ]
        with (folder / "launcher-stderr").open("w") as stderr:
            supervisor = subprocess.Popen(
                command, env=self._environment, stderr=stderr, start_new_session=True
            )

        def wait(seconds: float) -> int | None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return supervisor.wait(seconds)

        yield supervisor.pid, wait


def run_trials(
    plans: list[Plan], folder: Path, environment: Mapping[str, str], python: str
) -> bool:
    small_disk = setting.mount_small_disk(folder / "small-disk")
    failures = 0
    with contextlib.closing(Trials(folder, small_disk, environment, python)) as trials:
        for plan in plans:
            if problems := trials.problems_of(plan):
                failures += 1
                print(f"FAILED: {plan}", *problems, sep="\n  ", flush=True)
    subprocess.run(["umount", "--lazy", small_disk], check=True)
    endings = collections.Counter(plan.ending for plan in plans)
    print(f"{len(plans):,} trials, {failures} failed, {trials.events_checked:,} events read")
    print("  " + ", ".join(f"{ending} {count:,}" for ending, count in endings.items()), flush=True)
    return not failures


def _request(plan: Plan, folder: Path, output: Path) -> str:
    return json.dumps([plan, str(folder), str(output)])


def _read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""

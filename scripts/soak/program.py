"""The program of a trial. Given a plan, it runs that. Given none, it forks for each line of input,
so that torch is imported only once.
"""

import contextlib
import faulthandler
import gc
import json
import os
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import marey
from scripts.soak import hardships
from scripts.soak.job import Job, start_gpus
from scripts.soak.ledger import Ledger
from scripts.soak.plans import SIGNAL_OF_ENDING, Plan, choose_options

_ENDING_ERRORS = (KeyboardInterrupt, SystemExit)

_swallowed: list[BaseException] = []


def _on_unraisable(report: Any) -> None:
    """Python drops an error that a signal raises in a finalizer, with or without marey."""
    frames = traceback.extract_tb(report.exc_traceback, limit=1)
    is_mareys = bool(frames) and frames[0].filename.startswith(marey.__path__[0])
    if isinstance(report.exc_value, _ENDING_ERRORS) and not is_mareys:
        _swallowed.append(report.exc_value)
    else:
        sys.__unraisablehook__(report)


def _on_uncaught(kind: type[BaseException], *rest: Any) -> None:
    if kind is KeyboardInterrupt:  # Its traceback depends on the moment.
        print("interrupted", file=sys.stderr)
    else:
        sys.__excepthook__(kind, *rest)


def _prepare_process(plan: Plan, ledger: Ledger) -> None:
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        with open(name, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    faulthandler.register(signal.SIGUSR1)  # Shows where a program hangs.
    warnings.filterwarnings("ignore", ".*multi-threaded.*")
    sys.excepthook, sys.unraisablehook = _on_uncaught, _on_unraisable
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if "signal-handlers" in plan.hardships:
        assert marey.dump  # Imports it. A handler cannot use a module whose import it interrupts.
    if plan.ending == "handler-raises":
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(3))
    elif plan.ending == "handler-exits":
        signal.signal(signal.SIGTERM, lambda number, frame: (ledger.note_ending(), os._exit(4)))


def run(plan: Plan, output: Path) -> None:
    ledger = Ledger(Path("ledger"))
    _prepare_process(plan, ledger)
    job = Job(ledger, output, plan.seed, is_recorded=plan.is_recorded)
    sys.setswitchinterval(job.choices.choice([2e-5, 1e-4, 1e-3]))
    gpus = {} if plan.is_under_marey_run else start_gpus()
    if plan.is_recorded:
        marey.observe(lambda event: event.name, lambda event, context: None, sample=0.3)
        if not plan.is_under_marey_run:
            marey.profile(output / "0-process.marey", **choose_options(job.choices)).start()
    ledger.open_window(0)
    job.start_threads(gpus)
    job.keep_doing(job.record_briefly, is_daemon=True)
    for name in plan.hardships:
        getattr(hardships, name.replace("-", "_"))(job)
    print("working", flush=True)
    try:
        with marey.span("main"):
            _work(job, plan)
    finally:
        job.finish(leaves_daemons=plan.ending == "daemons")
        signal.setitimer(signal.ITIMER_REAL, 0)
        print("finished")
        ledger.note_ending()


def _work(job: Job, plan: Plan) -> None:
    deadline = time.monotonic() + plan.seconds
    # An error in the middle of a fork leaves the standard library's own locks held.
    is_raised_into = plan.ending in ("ctrl-c", "handler-raises")
    actions = [job.record_briefly, *(() if is_raised_into else job.main_thread_forks)]
    job.ledger.declare_ready(os.getpid())
    while plan.ending in SIGNAL_OF_ENDING or time.monotonic() < deadline:
        job.choices.choice(actions)()
        if _swallowed:
            raise _swallowed.pop()
    if plan.ending == "exec":
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        job.ledger.note_ending()
        os.execv("/bin/sh", ["sh", "-c", "echo replaced; exit 5"])
    if plan.ending == "_exit":
        job.ledger.note_ending()
        os._exit(6)


def _fork_for_each_request() -> str:
    """Returns only in a child."""
    if os.environ["SOAK_TORCH"]:
        __import__("torch")
        for has_shapes in (False, True):  # Loads both bridges.
            marey.profile(f"warm-{has_shapes}.marey", shapes=has_shapes).start().stop()
    gc.freeze()
    for request in sys.stdin:
        if (child := os.fork()) == 0:
            os.setsid()
            return request
        print(child, flush=True)
        # Reaped only once its group is killed, so that the id is still its own.
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
        print(ended.si_status * (1 if ended.si_code == os.CLD_EXITED else -1), flush=True)
    os._exit(0)


if __name__ == "__main__":
    fields, folder, output = json.loads(sys.argv[1] if sys.argv[1:] else _fork_for_each_request())
    os.chdir(folder)
    run(Plan(*fields), Path(output))

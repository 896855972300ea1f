"""Ready-made values for `profile`'s `schedule` and `on_trace_ready`."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from marey.capture.schedule import ProfilerAction
from marey.capture.schedule import schedule as make_schedule

if TYPE_CHECKING:
    from marey.torch_profiler._profile import profile


def schedule(
    *,
    wait: int,
    warmup: int,
    active: int,
    repeat: int = 0,
    skip_first: int = 0,
    skip_first_wait: int = 0,
) -> Callable[[int], ProfilerAction]:
    """After `skip_first` steps, `repeat` cycles (0 is no end) of idle, warm-up and recorded steps.

    `skip_first_wait` leaves out the first cycle's idle steps.
    """
    actions = make_schedule(
        wait=wait,
        warmup=warmup,
        active=active,
        repeat=repeat,
        skip_first=skip_first,
        skip_first_wait=skip_first_wait,
    )
    if warmup == 0:
        warnings.warn(
            "With warmup=0, one-time costs may land in a recorded step. Give warmup=1 or more.",
            stacklevel=2,
        )
    return actions


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str],
    worker_name: str | None = None,
    use_gzip: bool = False,
    use_python_export: bool = False,
) -> Callable[[profile], None]:
    """An `on_trace_ready` that writes each cycle to `dir_name/WORKER.TIME.pt.trace.json`."""

    def write(finished: profile) -> None:
        worker = worker_name or f"{os.uname().nodename}_{os.getpid()}"
        name = f"{worker}.{time.time_ns()}.pt.trace.json{'.gz' if use_gzip else ''}"
        os.makedirs(dir_name, exist_ok=True)
        finished.export_chrome_trace(os.path.join(dir_name, name))

    return write

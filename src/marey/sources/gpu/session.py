"""One vendor's tracer, shared by all captures: on while one of them needs it and it may be."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from marey import _native
from marey.capture import lifecycle
from marey.capture.hooks import SharedHook
from marey.capture.notices import describe, warn
from marey.capture.options import parse_duration_ns
from marey.capture.process_file import ProcessFile
from marey.sources.gpu import torch_hooks
from marey.sources.gpu.bounded import Errand

if TYPE_CHECKING:
    from marey.sources.gpu.tracer import Tracer

WAIT_VARIABLE = "MAREY_GPU_WAIT"

_DEFAULT_WAIT = "5s"
_ATTACH_PATIENCE_SECONDS = 30  # CUPTI takes seconds to start on a machine with many GPUs.
_VENDOR_PATIENCE_SECONDS = 2


def _wait_seconds() -> float:
    try:
        return (
            parse_duration_ns(WAIT_VARIABLE, os.environ.get(WAIT_VARIABLE) or _DEFAULT_WAIT) / 1e9
        )
    except ValueError as error:
        warn(f"{error} {_DEFAULT_WAIT} is used.")
        return parse_duration_ns(WAIT_VARIABLE, _DEFAULT_WAIT) / 1e9


def open_tracer(kind: int) -> Tracer:
    """The driver must have been initialised. Raises OSError, saying what to do."""
    if kind == _native.CUDA:
        from marey.sources.gpu.cupti import Cupti

        return Cupti()
    from marey.sources.gpu.rocm import open_rocm_tracer

    return open_rocm_tracer()


def _describe(tracer: Tracer, file: ProcessFile) -> None:
    for key, value in tracer.describe().items():
        file.add_metadata(key, value)


class Session:
    """Every call to the vendor is an errand, so no method waits without limit."""

    def __init__(self, title: str, kind: int) -> None:
        self.kind = kind
        self.maybe_late: set[ProcessFile] = set()
        self._title = title
        self._native = _native.GpuTracer(kind)
        self._holders: dict[ProcessFile, int] = {}  # With each one's bit among the captures.
        self._leaving: dict[ProcessFile, int] = {}
        self._served: set[ProcessFile] = set()
        self._given_up: set[ProcessFile] = set()
        self._told: set[tuple[ProcessFile, str]] = set()
        self._errands_lock = threading.Lock()  # Orders turning on and off. No callback needs it.
        self._tracer: Tracer | None = None
        self._is_ready = False
        self._is_on = False
        self._is_inherited = False
        self._is_stuck = False

    @property
    def is_waiting_for_driver(self) -> bool:
        return bool(self._holders) and not self._is_ready and not self._is_inherited

    def hold(self, file: ProcessFile) -> None:
        if file in self._holders or self._is_inherited:
            return
        self._holders[file] = file.recorder.bit()
        _hold_torch_hooks(file, self)
        self._is_ready = self._is_ready or _native.is_driver_ready(self.kind)
        self.settle()
        _renew_watch()

    def notice_driver(self, *, is_late: bool) -> None:
        if not self.is_waiting_for_driver or not _native.is_driver_ready(self.kind):
            return
        files, self._is_ready = list(self._holders), True
        # torch starts the driver well before it launches anything, and then tells us.
        is_torchs = is_late and torch_hooks.has_gpu_build()
        self.maybe_late = set(files if is_torchs else ())
        self.settle()
        if is_late and not is_torchs and self._is_on:
            self._report_late_start(files)

    def _report_late_start(self, files: Iterable[ProcessFile]) -> None:
        message = (
            f"GPU tracing began just after the program started {self._title}, so anything "
            "launched at once is missing. To avoid that, start the capture after the GPU."
        )
        for file in files:
            file.report("gpu_late_start", message, is_warning=False)

    def settle(self) -> None:
        """Turn the tracer on or off, whichever is now right."""
        if self._is_ready and not self._is_inherited:
            self._run(self._settle, list(self._holders), _ATTACH_PATIENCE_SECONDS)

    def _run(self, work: Callable[[], None], files: list[ProcessFile], seconds: float) -> None:
        # Once the vendor has hung, each further wait would only cost the job more.
        self._is_stuck = not Errand(work).wait(min(seconds, 0.5) if self._is_stuck else seconds)
        for file in files if self._is_stuck else ():
            message = f"A call to {self._title} did not return, so GPU events may be missing."
            self._tell_once(file, "gpu_stuck", message)

    def _tell_once(self, file: ProcessFile, code: str, message: str) -> None:
        if (file, code) not in self._told:
            self._told.add((file, code))
            file.report(code, message, is_warning=code != "gpu_yielded")

    def _must_yield(self) -> bool:
        return _is_yielding and (self._tracer is None or self._tracer.is_exclusive)

    def _settle(self) -> None:
        with self._errands_lock:
            holders = self._holders.copy()
            self._native.set_holders(sum({*holders.values(), *self._leaving.copy().values()}))
            if holders and not self._must_yield():
                self._serve(list(holders))
                return
            if self._is_on and self._tracer and (self._must_yield() or not self._leaving):
                self._is_on = False
                self._tracer.turn_off()
            for file in holders:
                message = "GPU events are missing for the time in which torch.profiler had the GPU."
                self._tell_once(file, "gpu_yielded", message)

    def _serve(self, files: list[ProcessFile]) -> None:
        try:
            self._tracer = self._tracer or open_tracer(self.kind)
            if not self._is_on:
                self._tracer.follows_torch_profiler = _has_yielded
                self._tracer.turn_on(files[0].knobs)
                self._is_on = True
        except Exception as error:
            reason = str(error) if isinstance(error, OSError) else describe(error)
            for file in files:
                self._tell_once(file, "gpu_unavailable", f"{self._title} is not traced: {reason}")
            return
        for file in (file for file in files if file not in self._served):
            self._served.add(file)
            file.note_gpu_tracing()
            _describe(self._tracer, file)
        for file in files:
            for code, message in self._tracer.cautions:
                self._tell_once(file, code, message)

    def drain(self, file: ProcessFile) -> None:
        """Wait for the work that this capture has seen launched."""
        if file in self._holders and self._is_on:
            self._drain({file: self._holders[file]}, then=lambda: None)

    def _drain(self, bits: dict[ProcessFile, int], then: Callable[[], None]) -> None:
        mark, seconds = self._native.mark(), _wait_seconds()
        deadline, captures = time.monotonic() + seconds, sum(bits.values())

        def work() -> None:
            try:
                with self._errands_lock:  # It may just be starting, and have seen launches already.
                    tracer = self._tracer
                if tracer is not None and self._is_on:
                    tracer.drain(captures, mark, deadline)
                    for file in bits:  # Frameworks load NCCL only when they first need it.
                        _describe(tracer, file)
            finally:
                then()

        self._run(work, list(bits), seconds + _VENDOR_PATIENCE_SECONDS)
        tracer = self._tracer
        for file, bit in bits.items():
            if tracer is not None and (count := tracer.count_missing(bit, mark)):
                file.report("gpu_unflushed", tracer.describe_missing(WAIT_VARIABLE), count)
        self._native.stop_awaiting(captures, mark)

    def follow_torch_profiler(self) -> None:
        if self._is_on and self._must_yield():
            self._drain(self._holders.copy(), then=self._settle)
        elif self._holders:
            self.settle()

    def release(self, file: ProcessFile) -> None:
        """May be repeated, if Ctrl-C cuts it short."""
        if file in self._holders:
            is_unnoticed = self.is_waiting_for_driver and _native.is_driver_ready(self.kind)
            if is_unnoticed or (file in self.maybe_late and self._is_on):
                self._report_late_start([file])
            self.maybe_late.discard(file)
            self._leaving[file] = self._holders.pop(file)
            _renew_watch()
        if file in self._leaving:
            if file in self._given_up:
                self._native.stop_awaiting(self._leaving.get(file, 0), self._native.mark())
                self._run(lambda: self._leave(file), [], _VENDOR_PATIENCE_SECONDS)
            elif self._is_ready and not self._is_inherited:
                self._drain({file: self._leaving[file]}, then=lambda: self._leave(file))
            self._leaving.pop(file, None)
            self._native.set_holders(sum({*self._holders.values(), *self._leaving.values()}))
        self._served.discard(file)
        self._given_up.discard(file)
        self._told.difference_update([each for each in list(self._told) if each[0] is file])
        _torch_hooks.release((file, self))

    def give_up_on(self, file: ProcessFile) -> None:
        """Its file is about to close, so a repeated `release` has nothing to wait for."""
        if file in self._served and not self._is_inherited:
            self._given_up.add(file)
            message = "The stop was interrupted, so the GPU work of the last moments is missing."
            file.report("gpu_unflushed", message, is_warning=False)

    def _leave(self, file: ProcessFile) -> None:
        with self._errands_lock:
            self._leaving.pop(file, None)
            # What the last flush brings, or fails to, still belongs to the capture that leaves.
            if self._is_on and self._tracer and not self._holders and not self._leaving:
                self._is_on = False
                self._tracer.turn_off()

    def continue_in_child(self) -> None:
        """A GPU that was started before a fork cannot be used after it."""
        # HSA still says that it is up, where CUDA would say that it is not.
        is_started = self.kind == _native.ROCM and _native.is_driver_ready(self.kind)
        self._is_inherited |= self._is_ready or is_started
        self._is_on = False
        self._holders.clear()
        self._leaving.clear()


SESSIONS = {"cuda": Session("CUDA", _native.CUDA), "rocm": Session("ROCm", _native.ROCM)}

_is_yielding = _has_yielded = False


def _renew_watch() -> None:
    def wanted() -> int:
        return sum(each.kind for each in SESSIONS.values() if each.is_waiting_for_driver)

    kinds = None
    while kinds != (kinds := wanted()):  # Another thread may have changed it meanwhile.
        _native.watch_drivers(kinds, _on_driver_ready)


def _on_driver_ready(kind: int) -> None:
    next(each for each in SESSIONS.values() if each.kind == kind).notice_driver(is_late=True)


def _on_torch_gpu_started() -> None:
    for session in SESSIONS.values():
        with contextlib.suppress(Exception):  # It is not the program's to hear of.
            session.notice_driver(is_late=False)
            session.maybe_late.clear()
            session.settle()  # Waits, if the watcher was first.


def _set_yielding(is_yielding: bool) -> None:
    global _is_yielding, _has_yielded
    if is_yielding == _is_yielding:
        return
    if not _has_yielded and _native.rocprofiler_registration()[2] is not None:
        warn(
            "torch.profiler may see no GPU work, because marey started rocprofiler-sdk before it "
            "could register. Set MAREY_DISABLE=rocm to leave the GPU to torch.profiler."
        )
    _is_yielding, _has_yielded = is_yielding, True
    # The hooks must see torch.profiler end, even if every capture ends first.
    _torch_hooks.hold(_set_yielding) if is_yielding else _torch_hooks.release(_set_yielding)
    for session in SESSIONS.values():
        with contextlib.suppress(Exception):
            session.follow_torch_profiler()


def _hold_torch_hooks(file: ProcessFile, session: Session) -> None:
    _torch_hooks.hold((file, session))
    if torch_hooks.is_profiler_running():
        _set_yielding(True)


def _continue_in_child() -> None:
    for session in SESSIONS.values():
        session.continue_in_child()


_torch_hooks = SharedHook(lambda: torch_hooks.install(_on_torch_gpu_started, _set_yielding))
lifecycle.before_continuing_in_child.append(_continue_in_child)

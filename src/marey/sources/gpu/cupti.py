"""NVIDIA's tracer, for CUDA 12 and 13. It is never finalised, which would break later sessions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_uint32, c_void_p

from marey import _native
from marey.capture import clock
from marey.sources.gpu import cuda_calls, locate
from marey.sources.gpu.calls import UNRECORDED, Role
from marey.sources.gpu.cuda_driver import Driver
from marey.sources.gpu.library import Library, describe_nccl, version_of_loaded
from marey.sources.gpu.tracer import EVERY_CAPTURE, Awaited, Knobs, Tracer

KNOWN_VERSIONS = range(18, 140000)
# From 12.6 until 13.1, a timestamp callback leaves some kernels with no times.
CALLBACK_LOSES_KERNELS = range(24, 130100)
DRIVER_DOMAIN, RUNTIME_DOMAIN = 1, 2
# Kernels that run side by side, copies, copies between GPUs, and sets.
WORK_KINDS = (10, 1, 22, 2)
OPTIONAL_KINDS = (38, 17)  # Waits and overhead.
SYSTEM_THREAD_IDS = 1
ANOTHER_SUBSCRIBER = 39
STATUS_NAMES = {
    15: "CUPTI_ERROR_NOT_INITIALIZED",
    35: "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES",
    ANOTHER_SUBSCRIBER: "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED",
    999: "CUPTI_ERROR_UNKNOWN",
}

_MOST_CALL_IDS = 1500


class _CuptiLibrary(Library):
    def describe_status(self, status: int) -> str:
        name = c_char_p()
        if status not in STATUS_NAMES:
            self.status_of("cuptiGetResultString", status, byref(name))
        known = name.value.decode(errors="replace") if name.value else STATUS_NAMES.get(status)
        return f"{known or 'status'} ({status})"


def _open_library(driver_version: int) -> _CuptiLibrary:
    newest = min(driver_version // 1000, 13)
    runtime = version_of_loaded("libcudart", "cudaRuntimeGetVersion")
    majors = [runtime // 1000] if runtime else []
    majors += range(newest, 11, -1)
    if (path := locate.find_cupti(majors)) is None:
        wheel = "nvidia-cuda-cupti" + ("" if majors[:1] == [13] else "-cu12")
        raise OSError(
            f"no CUPTI for CUDA 12 or 13 was found. Run `pip install {wheel}`, or set "
            f"{locate.CUPTI_VARIABLE} to its path."
        )
    try:
        return _CuptiLibrary(path)
    except OSError as error:
        raise OSError(
            f"{error}. Set {locate.CUPTI_VARIABLE} to a libcupti.so that loads."
        ) from None


def _count_silent(awaited: list[Awaited]) -> int:
    """A graph may be empty, or report under a wrong id, so its buffers speak for it instead."""
    return sum(group.silent for group in awaited if group.role != Role.GRAPH)


class Cupti(Tracer):
    def __init__(self) -> None:
        super().__init__(_native.CUDA)
        self._driver = Driver()
        self._devices = self._driver.device_properties()
        self._library = _open_library(self._driver.version)
        self.version = self._library.read("cuptiGetVersion", kind=c_uint32)
        if self.version not in KNOWN_VERSIONS:
            raise OSError(
                f"{self._library.path} has version {self.version}, and marey knows those of CUDA "
                f"12 and 13. Upgrade marey, or set {locate.CUPTI_VARIABLE} to another."
            )
        self._has_our_clock = False
        self._has_open_buffers = False
        self._sees_calls = True
        self._loans_before_session = 0
        self._muted = {
            domain: self._list_calls(domain) for domain in (DRIVER_DOMAIN, RUNTIME_DOMAIN)
        }

    def _list_calls(self, domain: int) -> list[int]:
        """Returns the ids of those that are not recorded."""
        name_of = self._library.function("cuptiGetCallbackName")
        entries, muted = [UNRECORDED], []
        for number in range(1, _MOST_CALL_IDS):
            name = c_char_p()
            symbol = (name.value or b"") if name_of(domain, number, byref(name)) == 0 else b""
            entries.append(cuda_calls.entry_for(symbol.decode(errors="replace")))
            if symbol and entries[-1] is UNRECORDED:
                muted.append(number)
        self.native.set_calls(domain == DRIVER_DOMAIN, entries)
        return muted

    def describe(self) -> dict[str, object]:
        runtime = version_of_loaded("libcudart", "cudaRuntimeGetVersion")
        return {
            "deviceProperties": self._devices,
            "cupti_version": self.version,
            "cupti_path": self._library.path,
            "cupti_clock": "on" if self._has_our_clock else "off",
            "cuda_driver_version": self._driver.version,
            **({"cuda_runtime_version": runtime} if runtime else {}),
            **describe_nccl(),
        }

    def _enable(self, knobs: Knobs) -> None:
        self.cautions = []
        cupti, subscriber = self._library, self._subscribe()
        self._sees_calls = subscriber is not None
        cupti.status_of("cuptiSetThreadIdType", SYSTEM_THREAD_IDS)
        self._choose_clock(knobs)
        _native.connect_cupti(cupti.address, self.version)
        self._loans_before_session = _native.last_cupti_loan()
        # Each time, since torch.profiler replaces them with its own.
        cupti.call(
            "cuptiActivityRegisterCallbacks",
            c_void_p(_native.CUPTI_ON_BUFFER_REQUESTED),
            c_void_p(_native.CUPTI_ON_BUFFER_COMPLETED),
        )
        # Other threads may launch until the last kind is off, and no buffer may stay behind.
        self._undos.append(lambda: self.native.flush(EVERY_CAPTURE))
        for kind in (*WORK_KINDS, *OPTIONAL_KINDS):
            self._undos.append(functools.partial(cupti.status_of, "cuptiActivityDisable", kind))
            (cupti.call if kind in WORK_KINDS else cupti.status_of)("cuptiActivityEnable", kind)
        for domain, muted in self._muted.items() if subscriber else ():
            turn_off = functools.partial(
                cupti.status_of, "cuptiEnableDomain", 0, subscriber, domain
            )
            self._undos.append(turn_off)
            cupti.call("cuptiEnableDomain", 1, subscriber, domain)
            for number in muted:
                cupti.status_of("cuptiEnableCallback", 0, subscriber, domain, number)

    def _subscribe(self) -> c_void_p | None:
        cupti, subscriber = self._library, c_void_p()
        callback = c_void_p(_native.CUPTI_ON_CALL)
        status = cupti.status_of("cuptiSubscribe", byref(subscriber), callback, None)
        if status == ANOTHER_SUBSCRIBER and self.follows_torch_profiler:
            message = (
                "GPU work is recorded without its calls or links, because torch.profiler has kept "
                "CUPTI's callbacks. Newer torch gives them back, and so does TEARDOWN_CUPTI=1."
            )
            self.cautions.append(("gpu_unlinked", message))
            return None
        if status == ANOTHER_SUBSCRIBER:
            raise OSError(
                "another profiler or debugger holds CUPTI, which serves one at a time. It may be "
                "Nsight, JAX's, or a torch.profiler that ran earlier. Run without it."
            )
        if status != 0:
            raise OSError(
                f"{cupti.path} does not work with this driver: {cupti.describe_status(status)}. "
                f"Set {locate.CUPTI_VARIABLE} to one for the driver's CUDA version."
            )
        self._undos.append(lambda: cupti.status_of("cuptiUnsubscribe", subscriber))
        return subscriber

    def _choose_clock(self, knobs: Knobs) -> None:
        choice, is_risky = knobs["cupti_clock"]["value"], self.version in CALLBACK_LOSES_KERNELS
        is_safe = not is_risky and clock.uses_counter(knobs["clock"]["value"])
        self._has_our_clock = False
        if choice == "on" or (choice == "auto" and is_safe):
            self._undos.append(lambda: self._set_clock(gives_ticks=False))
            self._has_our_clock = self._set_clock(gives_ticks=True)
        message = (
            f"With cupti_clock=on, CUPTI {self.version} can leave kernels untimed. "
            "Use auto, or CUDA 13.1 or later."
        )
        if self._has_our_clock and is_risky:
            self.cautions.append(("cupti_clock_risky", message))

    def _set_clock(self, *, gives_ticks: bool) -> bool:
        """Registers the callback anew each time, since its unit changes."""
        _native.give_cupti_ticks(gives_ticks)
        callback = c_void_p(_native.CUPTI_ON_TIMESTAMP)
        return self._library.status_of("cuptiActivityRegisterTimestampCallback", callback) == 0

    def _completion_check(self, captures: int, mark: int) -> Callable[[list[Awaited]], bool]:
        # Nobody says how many records a graph makes. But each takes its place in a buffer at the
        # launch, and CUPTI keeps a buffer until all of its records are complete.
        loans = (self._loans_before_session, _native.last_cupti_loan())

        def is_complete(awaited: list[Awaited]) -> bool:
            has_graphs = any(group.role == Role.GRAPH for group in awaited) or not self._sees_calls
            is_silent = _count_silent(awaited) > 0
            self._has_open_buffers = has_graphs and _native.has_cupti_loans(*loans)
            return not is_silent and not self._has_open_buffers

        return is_complete

    def drain(self, captures: int, mark: int, deadline: float) -> None:
        self.native.accept_all_work(0 if self._sees_calls else captures)
        try:
            super().drain(captures, mark, deadline)
        finally:
            self.native.accept_all_work(0)
        # The forced flush has counted what graphs lacked as untimed.
        self._has_open_buffers &= not self._sees_calls

    def count_missing(self, capture: int, mark: int) -> int:
        return _count_silent(self.awaited(capture, mark)) + self._has_open_buffers

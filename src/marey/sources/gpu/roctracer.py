"""AMD's tracer for ROCm 6: roctracer."""

from __future__ import annotations

import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_void_p

from marey import _native
from marey.sources.gpu import hip_calls
from marey.sources.gpu.bounded import Errand
from marey.sources.gpu.calls import Role
from marey.sources.gpu.hip import HIP_VISIBILITY, Hip, hsa_gpu_nodes, visible
from marey.sources.gpu.library import Library
from marey.sources.gpu.tracer import Awaited, Knobs, Tracer

KNOWN_MAJOR_VERSION = 4
OPERATION_DOMAIN, CALL_DOMAIN = 2, 3
RELAXED_CAPTURE_MODE = 2

_MOST_CALL_IDS = 1000
_PER_THREAD_STREAM = 2  # In the low bits. No other thread can wait for it.
_DESTROYED_STREAM = 3  # Destroying it has synchronised it.
_OUT_OF_REACH = (_PER_THREAD_STREAM, _DESTROYED_STREAM)
# A flush may return while an earlier buffer is still on its way, and nothing says when that lands.
_QUIET_SECONDS = 0.15


class Roctracer(Tracer):
    def __init__(self, path: str, hip: Hip) -> None:
        super().__init__(_native.ROCM)
        self._hip = hip
        self._library = library = Library(path)
        major, minor = (
            library.status_of(f"roctracer_version_{each}") for each in ("major", "minor")
        )
        self._version = float(f"{major}.{minor}")
        if major != KNOWN_MAJOR_VERSION:
            raise OSError(
                f"{path} is roctracer {major}.{minor}, and marey knows 4. Use ROCm 6 or 7."
            )
        name_of = library.function("roctracer_op_string", c_char_p)
        symbols = (name_of(CALL_DOMAIN, number, 0) or b"" for number in range(_MOST_CALL_IDS))
        known = hip_calls.ROCTRACER_CALLS
        entries = [hip_calls.entry_for(each.decode(errors="replace"), known) for each in symbols]
        self.native.set_calls(False, entries)
        for ordinal, node in enumerate(visible(hsa_gpu_nodes(), HIP_VISIBILITY)):
            self.native.set_ordinal(node, ordinal)
        self._has_synchronised = False

    def describe(self) -> dict[str, object]:
        return {
            "roctracer_version": self._version,
            "roctracer_path": self._library.path,
            **self._hip.describe(),
        }

    def _enable(self, knobs: Knobs) -> None:
        library = self._library
        if self.follows_torch_profiler:
            raise OSError(
                "torch.profiler has used roctracer, and would record nothing more if marey took "
                "it back. Use one of the two for the GPU."
            )
        library.function("roctracer_start", None)()  # Another tool may have stopped it.
        pool = c_void_p(_native.connect_roctracer(library.address))
        library.call("roctracer_enable_domain_activity_expl", OPERATION_DOMAIN, pool)
        self._undos.append(
            lambda: library.status_of("roctracer_disable_domain_activity", OPERATION_DOMAIN)
        )
        callback = c_void_p(_native.ROCTRACER_ON_CALL)
        library.call("roctracer_enable_domain_callback", CALL_DOMAIN, callback, None)
        self._undos.append(
            lambda: library.status_of("roctracer_disable_domain_callback", CALL_DOMAIN)
        )

    def _completion_check(self, captures: int, mark: int) -> Callable[[list[Awaited]], bool]:
        """HIP holds records back until a synchronise, which is also all that ends a graph."""
        self._has_synchronised = False
        sync: Errand | None = None
        seen, quiet_since = self.native.deliveries(), time.monotonic()

        def is_complete(awaited: list[Awaited]) -> bool:
            nonlocal sync, seen, quiet_since
            if not awaited:
                return True
            if not self._has_synchronised:
                if sync is None or sync.wait(0):
                    sync = Errand(lambda: self._synchronise(captures, mark))
                quiet_since = 0
                return False
            begun, ended = now = self.native.deliveries()
            if now != seen or begun != ended or not quiet_since:
                seen, quiet_since = now, time.monotonic()
            return time.monotonic() - quiet_since > _QUIET_SECONDS

        return is_complete

    def _synchronise(self, captures: int, mark: int) -> None:
        """Does nothing while a graph is being captured, which a synchronise would destroy."""
        destroyed = self.native.destroyed_streams()
        wanted = {(group.device, group.stream) for group in self.awaited(captures, mark)}
        places = sorted(each for each in wanted if each[1] & 7 not in _OUT_OF_REACH)
        relaxed = byref(c_int(RELAXED_CAPTURE_MODE))
        self._hip.status_of("hipThreadExchangeStreamCaptureMode", relaxed)
        # A capture may have begun before tracing did, so all are asked before any is waited for.
        for action in (self._is_outside_capture, self._wait_for):
            for device, stream in places:
                if not self.native.begin_sync(stream, destroyed):
                    return
                try:
                    self._hip.status_of("hipSetDevice", device)
                    if not action(stream):
                        return
                finally:
                    self.native.end_sync()
        self._has_synchronised = all(stream & 7 != _PER_THREAD_STREAM for _, stream in wanted)

    def _is_outside_capture(self, stream: int) -> bool:
        state = c_int()
        status = self._hip.status_of("hipStreamIsCapturing", c_void_p(stream), byref(state))
        if status == 0 and state.value != 0:
            self.native.note_graph_capture(stream)
        return status == 0 and state.value == 0

    def _wait_for(self, stream: int) -> bool:
        return self._hip.status_of("hipStreamSynchronize", c_void_p(stream)) == 0

    def count_missing(self, capture: int, mark: int) -> int:
        awaited = self.awaited(capture, mark)
        if self._has_synchronised:  # What is still silent did no GPU work, as a small copy may not.
            return sum(group.silent for group in awaited if group.role == Role.KERNEL)
        return sum(max(group.silent, 1) for group in awaited)

    def describe_missing(self, variable: str) -> str:
        if self._has_synchronised:
            return (
                "Launches left no record. They failed, which roctracer does not tell, or were lost."
            )
        return (
            f"{super().describe_missing(variable)} While a graph is being captured, marey cannot "
            "make HIP give up its last records."
        )

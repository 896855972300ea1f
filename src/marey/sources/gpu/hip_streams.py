"""Asks HIP about the program's streams, which the program may destroy or capture at any moment."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import byref, c_int, c_void_p

from marey import _native
from marey.sources.gpu.hip import Hip
from marey.sources.gpu.tracer import Awaited

RELAXED_CAPTURE_MODE = 2

_PER_THREAD_STREAM = 2  # In the low bits. No other thread can wait for it.
_DESTROYED_STREAM = 3  # Destroying it has synchronised it.
_OUT_OF_REACH = (_PER_THREAD_STREAM, _DESTROYED_STREAM)


class Streams:
    """Those of the launches that `find` gives. Use it on a thread of marey's own."""

    def __init__(
        self, hip: Hip, native: _native.GpuTracer, find: Callable[[], list[Awaited]]
    ) -> None:
        self._hip = hip
        self._native = native
        self._destroyed = native.destroyed_streams()  # First, so that no handle can be stale.
        self._places = sorted({(group.device, group.stream) for group in find()})
        hip.status_of("hipThreadExchangeStreamCaptureMode", byref(c_int(RELAXED_CAPTURE_MODE)))

    def are_outside_capture(self) -> bool:
        """A graph capture may have begun before tracing did. Its launches are no longer awaited."""
        return self._visit(self._is_outside_capture)

    def synchronise(self) -> bool:
        """Returns whether all were. None is during a graph capture, which that would destroy."""
        has_waited = self.are_outside_capture() and self._visit(self._wait_for)
        return has_waited and all(stream & 7 != _PER_THREAD_STREAM for _, stream in self._places)

    def _visit(self, action: Callable[[int], bool]) -> bool:
        for device, stream in self._places:
            if stream & 7 in _OUT_OF_REACH:
                continue
            if not self._native.begin_sync(stream, self._destroyed):
                return False
            try:
                self._hip.status_of("hipSetDevice", device)
                if not action(stream):
                    return False
            finally:
                self._native.end_sync()
        return True

    def _is_outside_capture(self, stream: int) -> bool:
        state = c_int()
        status = self._hip.status_of("hipStreamIsCapturing", c_void_p(stream), byref(state))
        if status == 0 and state.value != 0:
            self._native.note_graph_capture(stream)
        return status == 0 and state.value == 0

    def _wait_for(self, stream: int) -> bool:
        return self._hip.status_of("hipStreamSynchronize", c_void_p(stream)) == 0

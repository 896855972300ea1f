"""Polls dynolog's daemon for requests, in the datagrams that Kineto uses."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
import time
import uuid
from collections.abc import Callable

from marey import _native
from marey.base.messages import warn
from marey.capture import control_thread, process_steps
from marey.patching.private_names import sockets
from marey.sources.gpu import present_sources
from marey.storage import runtime_folder

FOLDER_VARIABLE = "KINETO_IPC_SOCKET_DIR"

_HEADER = struct.Struct("=Q32s")
_REQUEST = b"req"
_WANTS_ACTIVITIES, _WANTS_EVENTS = 2, 1
_MOST_ANCESTORS = 10
_LARGEST_DATAGRAM = 1 << 16
_MOST_READ_IN_A_TURN = 16
_MOST_LATE_ANSWERS = 3
_REST_NS = 10**8


def _address(name: str) -> bytes:
    folder = os.environ.get(FOLDER_VARIABLE)
    # The daemon's abstract names end in a zero byte, which is part of them.
    return os.fsencode(os.path.join(folder, name) if folder else f"\0{name}\0")


def _lineage() -> list[int]:
    ancestors = [pid for pid in runtime_folder.ancestors_of(os.getpid()) if pid != 1]
    return [os.getpid(), *ancestors[:_MOST_ANCESTORS]]


def _job_id() -> int:
    text = os.environ.get("SLURM_JOB_ID", "")
    return int(text) if text.isdecimal() and len(text) < 19 else 0


def _is_loader_worker() -> bool:
    worker = sys.modules.get("torch.utils.data._utils.worker")
    return getattr(worker, "_worker_info", None) is not None


class DynologClient(control_thread.ControlTask):
    def __init__(
        self,
        on_config: Callable[[bytes], None],
        is_busy: Callable[[], bool],
        poll_seconds: int,
        is_forked: bool,
    ) -> None:
        self._on_config = on_config
        self._is_busy = is_busy
        self._period_ns = poll_seconds * 10**9
        self._poll_ns = time.monotonic_ns() + self._period_ns * is_forked
        self._rest_until_ns = 0
        self._unanswered = 0  # The daemon speaks only when it is asked.
        self._daemon = _address("dynolog")
        self._own_address = _address(f"dynoconfigclient{uuid.uuid4()}")
        self._has_file = not self._own_address.startswith(b"\0")
        self._pids = _lineage()
        self._own: control_thread.OwnSocket | None = None
        self._has_warned = False
        # HSA goes on saying that it is up in a forked child, which cannot use it.
        has_inherited_rocm = is_forked and _native.is_driver_ready(_native.ROCM)
        self._drivers = (_native.CUDA,) if has_inherited_rocm else (_native.CUDA, _native.ROCM)
        self._first_step = process_steps.current() if is_forked else 0
        self._is_worth_tracing = not is_forked and not present_sources()

    def descriptors(self) -> list[int]:
        return [] if self._own is None or self._rest_until_ns else [self._own.descriptor]

    def due_ns(self) -> int:
        return min(self._poll_ns, self._rest_until_ns or control_thread.NEVER)

    def take_turn(self) -> None:
        now_ns = time.monotonic_ns()
        if self._own is not None and not self._own.is_intact():
            self._own = None
        if self._own is not None and now_ns >= self._rest_until_ns:
            self._receive(self._own.socket)
        if now_ns >= self._poll_ns:
            self._poll_ns = (
                control_thread.NEVER if _is_loader_worker() else now_ns + self._period_ns
            )
            if self._poll_ns != control_thread.NEVER and self._is_worth_registering():
                self._poll()

    def _is_worth_registering(self) -> bool:
        """dyno triggers only three processes, which launchers and helpers must not use up."""
        self._is_worth_tracing = (
            self._is_worth_tracing
            or process_steps.current() not in (0, self._first_step)
            or any(map(_native.is_driver_ready, self._drivers))
        )
        return self._is_worth_tracing

    def _bind(self) -> control_thread.OwnSocket | None:
        own = control_thread.OwnSocket(sockets.socket(sockets.AF_UNIX, sockets.SOCK_DGRAM))
        try:
            self._unlink()
            own.socket.bind(self._own_address)
            if self._has_file:
                os.chmod(self._own_address, 0o666)  # The daemon may be another user.
        except OSError as error:
            own.close()
            if not self._has_warned:
                self._has_warned = True
                warn(f"dynolog is not polled: {error}. Check {FOLDER_VARIABLE}.")
            return None
        return own

    def _poll(self) -> None:
        if self._own is not None and self._has_file and not os.path.exists(self._own_address):
            self._own.close()  # A cleaner of old files took it.
            self._own = None
        self._own = self._own or self._bind()
        wanted = _WANTS_EVENTS | (0 if self._is_busy() else _WANTS_ACTIVITIES)
        pids = self._pids
        payload = struct.pack(f"=iiq{len(pids)}i", wanted, len(pids), _job_id(), *pids)
        with contextlib.suppress(OSError):  # The daemon may come later.
            if self._own is not None:
                self._own.socket.sendto(
                    _HEADER.pack(len(payload), _REQUEST) + payload, self._daemon
                )
                self._unanswered = min(self._unanswered + 1, _MOST_LATE_ANSWERS)

    def _receive(self, socket: sockets.socket) -> None:
        self._rest_until_ns = 0
        for _ in range(_MOST_READ_IN_A_TURN):
            try:
                data, sender = socket.recvfrom(_LARGEST_DATAGRAM)
            except OSError:
                return
            if self._unanswered and self._is_answer(data, os.fsencode(sender or b"")):
                self._unanswered -= 1
                if config := data[_HEADER.size :]:
                    self._on_config(config)
        self._rest_until_ns = time.monotonic_ns() + _REST_NS  # A flood must not keep the GIL busy.

    def _is_answer(self, data: bytes, sender: bytes) -> bool:
        # The daemon may know a shared folder by another path.
        is_by_name = self._has_file and os.path.basename(sender) == b"dynolog"
        if not (is_by_name or sender == self._daemon) or len(data) < _HEADER.size:
            return False
        size, kind = _HEADER.unpack_from(data)
        return bool(size == len(data) - _HEADER.size and kind.startswith(_REQUEST))

    def _unlink(self) -> None:
        if self._has_file:
            with contextlib.suppress(OSError):
                os.unlink(self._own_address)

    def close(self) -> None:
        self._unlink()
        self.abandon()

    def abandon(self) -> None:
        if self._own is not None:
            self._own.close()

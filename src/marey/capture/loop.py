"""Gives each part of the control machinery its turn, on a native thread that otherwise sleeps."""

from __future__ import annotations

import _socket
import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator

from marey import _native
from marey.base.messages import describe, warn
from marey.capture import lifecycle

NEVER = 2**62

_BRISK_SWITCH_SECONDS = 0.000_101  # Odd, to tell it from what the program may set meanwhile.
_RETRY_NS = 10**9


class OwnSocket:
    """A non-blocking socket that survives the program closing descriptors that it does not own."""

    def __init__(self, socket: _socket.socket) -> None:
        self.descriptor = _native.move_out_of_the_way(socket.detach())
        self.socket = _socket.socket(socket.family, socket.type, 0, self.descriptor)
        self.socket.setblocking(False)
        self.inode = os.fstat(self.descriptor).st_ino

    def is_intact(self) -> bool:
        with contextlib.suppress(OSError):
            if os.fstat(self.socket.fileno()).st_ino == self.inode:
                return True
        self.socket.detach()  # Its number may be the program's by now.
        return False

    def close(self) -> None:
        if self.is_intact():
            self.socket.close()


class Part:
    def take_turn(self) -> None:
        """Do what is due, without waiting for any peer."""

    def descriptors(self) -> list[int]:
        """Those whose input calls for a turn."""
        return []

    def due_ns(self) -> int:
        """When it next needs a turn regardless, on the monotonic clock."""
        return NEVER

    def close(self) -> None:
        """At the program's exit."""

    def abandon(self) -> None:
        """In a forked child, which must leave the parent's files and peers alone."""


_parts: list[Part] = []
_wake_pair: list[OwnSocket] = []  # The thread polls the first, and `wake` writes to the second.
_failures: set[str] = set()
_usual_switch_seconds: list[float] = []

wake = _native.wake_control


def add(part: Part) -> None:
    """Raises OSError."""
    _renew_wake_pair()
    _parts.append(part)
    if not _native.start_control(_take_turn):
        _parts.remove(part)
        raise OSError("no thread could be started. Raise ulimit -u")
    wake()


def remove(part: Part) -> None:
    with contextlib.suppress(ValueError):
        _parts.remove(part)
    if not _parts:
        _native.stop_control()


def _close_wake_pair() -> None:
    while _wake_pair:
        _wake_pair.pop().close()


def _renew_wake_pair() -> None:
    if not _wake_pair or not all(end.is_intact() for end in _wake_pair):
        _close_wake_pair()
        _wake_pair[:] = map(OwnSocket, _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_STREAM))
        _native.set_wake_socket(_wake_pair[1].descriptor, _wake_pair[1].inode)


@contextlib.contextmanager
def _brisk() -> Iterator[None]:
    """Otherwise a busy job makes each of our system calls wait 5 ms for the GIL."""
    if (usual := sys.getswitchinterval()) > _BRISK_SWITCH_SECONDS:
        _usual_switch_seconds.append(usual)
        _set_switch_interval(_BRISK_SWITCH_SECONDS)
    try:
        yield
    finally:
        _restore_switch_interval()


def _set_switch_interval(seconds: float) -> None:
    sys.setswitchinterval(seconds + 1e-9)  # Python cuts it to whole microseconds.


def _restore_switch_interval() -> None:
    is_still_ours = abs(sys.getswitchinterval() - _BRISK_SWITCH_SECONDS) < 1e-9
    if _usual_switch_seconds and is_still_ours:
        _set_switch_interval(_usual_switch_seconds[0])
    _usual_switch_seconds.clear()


def _take_turn() -> tuple[list[int], int]:
    with _brisk():
        try:
            _renew_wake_pair()
        except OSError:  # The program has closed ours, and has none to spare.
            return [], time.monotonic_ns() + _RETRY_NS
        with contextlib.suppress(BlockingIOError):
            _wake_pair[0].socket.recv(4096)
        for part in list(_parts):
            try:
                part.take_turn()
            except Exception as error:
                if (failure := describe(error)) not in _failures:
                    _failures.add(failure)
                    warn(f"A request to profile failed: {failure}")
        # Looking up the current thread leaves a stand-in that the program could try to join.
        vars(threading)["_active"].pop(threading.get_ident(), None)
        descriptors = [each for part in list(_parts) for each in part.descriptors()]
        due_ns = min((part.due_ns() for part in list(_parts)), default=NEVER)
    return [_wake_pair[0].descriptor, *descriptors], due_ns


def close() -> None:
    _native.stop_control()
    while _parts:
        with contextlib.suppress(Exception):
            _parts.pop().close()
    _close_wake_pair()


def _abandon() -> None:
    _restore_switch_interval()  # The fork may have come in the middle of a turn.
    while _parts:
        _parts.pop().abandon()
    _close_wake_pair()


lifecycle.call_at_exit(close)
lifecycle.before_continuing_in_child.append(_abandon)

"""Gives each control task its turn, on a native thread that otherwise sleeps."""

from __future__ import annotations

import contextlib
import os
import time

from marey import _native
from marey.base.messages import describe, warn
from marey.capture import lifecycle
from marey.patching import threads
from marey.patching.private_names import sockets

NEVER = 2**62

_RETRY_NS = 10**9


class OwnSocket:
    """A non-blocking socket that survives the program closing descriptors that it does not own."""

    def __init__(self, socket: sockets.socket) -> None:
        self.descriptor = _native.move_out_of_the_way(socket.detach())
        self.socket = sockets.socket(socket.family, socket.type, 0, self.descriptor)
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


class ControlTask:
    """Something that the control thread serves, such as a socket or a request."""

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


_tasks: list[ControlTask] = []
_wake_pair: list[OwnSocket] = []  # The thread polls the first, and `wake` writes to the second.
_failures: set[str] = set()

wake = _native.wake_control


def add(task: ControlTask) -> None:
    """Raises OSError."""
    _renew_wake_pair()
    _tasks.append(task)
    if not _native.start_control(_take_turn):
        _tasks.remove(task)
        raise OSError("no thread could be started. Raise ulimit -u")
    wake()


def remove(task: ControlTask) -> None:
    with contextlib.suppress(ValueError):
        _tasks.remove(task)
    if not _tasks:
        _native.stop_control()


def _close_wake_pair() -> None:
    while _wake_pair:
        _wake_pair.pop().close()


def _renew_wake_pair() -> None:
    if not _wake_pair or not all(end.is_intact() for end in _wake_pair):
        _close_wake_pair()
        _wake_pair[:] = map(OwnSocket, sockets.socketpair(sockets.AF_UNIX, sockets.SOCK_STREAM))
        _native.set_wake_socket(_wake_pair[1].descriptor, _wake_pair[1].inode)


def _take_turn() -> tuple[list[int], int]:
    with threads.short_switch_interval():
        try:
            _renew_wake_pair()
        except OSError:  # The program has closed ours, and has none to spare.
            return [], time.monotonic_ns() + _RETRY_NS
        with contextlib.suppress(BlockingIOError):
            _wake_pair[0].socket.recv(4096)
        for task in list(_tasks):
            try:
                task.take_turn()
            except Exception as error:
                if (failure := describe(error)) not in _failures:
                    _failures.add(failure)
                    warn(f"A request to profile failed: {failure}")
        threads.hide_this_thread()
        descriptors = [each for task in list(_tasks) for each in task.descriptors()]
        due_ns = min((task.due_ns() for task in list(_tasks)), default=NEVER)
    return [_wake_pair[0].descriptor, *descriptors], due_ns


def close() -> None:
    _native.stop_control()
    while _tasks:
        with contextlib.suppress(Exception):
            _tasks.pop().close()
    _close_wake_pair()


def _abandon() -> None:
    threads.restore_switch_interval()  # The fork may have come in the middle of a turn.
    while _tasks:
        _tasks.pop().abandon()
    _close_wake_pair()


lifecycle.call_at_exit(close)
lifecycle.before_continuing_in_child.append(_abandon)

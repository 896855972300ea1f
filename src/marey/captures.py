"""One lookup for the live captures of the process and of the calling thread."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from marey._profile import Capture
from marey.base.messages import describe, warn
from marey.base.options import SCOPES, choose
from marey.capture import lifecycle
from marey.capture.state_machine import CaptureMachine

__all__ = ["get", "pop", "push"]

_Scope = Literal["process", "thread"] | None


def push(capture: Capture) -> Capture:
    """Start a capture, and return it."""
    if not isinstance(capture, Capture):
        raise TypeError(f"push() needs a capture from marey.profile(), not {capture!r}")
    return capture.start()


def get(scope: _Scope = None) -> Capture | None:
    """The newest live capture of this scope. With none, the process's first, then this thread's."""
    return next((capture for _, capture in _candidates(scope)), None)


def pop(scope: _Scope = None) -> Capture | None:
    """Stop and return the capture that `get` would find, in one step. Never raises."""
    try:
        while found := next(_candidates(scope), None):
            machine, capture = found
            if machine.preempt():
                return capture
    except ValueError as error:
        warn(describe(error))
    return None


def _candidates(scope: _Scope) -> Iterator[tuple[CaptureMachine, Capture]]:
    newest_first = lifecycle.live_captures()[::-1]
    for name in SCOPES if scope is None else [choose("scope", scope, SCOPES)]:
        for machine in newest_first:
            is_in_scope = machine.options.scope == name and machine.covers_this_thread()
            if is_in_scope and isinstance(capture := machine.handle, Capture):
                yield machine, capture

"""One lookup for the live captures of the process and of the calling thread."""

from __future__ import annotations

from typing import Literal

from marey._profile import Capture
from marey.base.messages import describe, warn
from marey.base.options import SCOPES, choose
from marey.capture import lifecycle

__all__ = ["get", "pop", "push"]

_Scope = Literal["process", "thread"] | None


def push(capture: Capture) -> Capture:
    """Start a capture, and return it."""
    if not isinstance(capture, Capture):
        raise TypeError(f"push() needs a capture from marey.profile(), not {capture!r}")
    return capture.start()


def get(scope: _Scope = None) -> Capture | None:
    """The newest live capture of this scope. With none, the process's first, then this thread's."""
    return next(iter(_candidates(scope)), None)


def pop(scope: _Scope = None) -> Capture | None:
    """Stop and return the capture that `get` would find, in one step. Never raises."""
    try:
        while candidates := _candidates(scope):
            if candidates[0]._preempt():
                return candidates[0]
    except ValueError as error:
        warn(describe(error))
    return None


def _candidates(scope: _Scope) -> list[Capture]:
    scopes = SCOPES if scope is None else [choose("scope", scope, SCOPES)]
    newest_first = [
        each for each in reversed(lifecycle.live_captures()) if isinstance(each, Capture)
    ]
    return [each for name in scopes for each in newest_first if each._is_findable_in(name)]

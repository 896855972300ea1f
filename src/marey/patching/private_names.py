"""What marey takes from the standard library's private parts, other than hooks."""

from __future__ import annotations

import _socket as sockets  # The public module would add milliseconds to every start.
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

__all__ = ["accept", "calling_frames", "is_future_done", "sockets"]


def accept(listener: sockets.socket) -> sockets.socket:
    return sockets.socket(fileno=listener._accept()[0])  # type: ignore[attr-defined]


def calling_frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame = sys._getframe().f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_future_done(future: Any) -> bool:
    # concurrent.futures takes a lock in `done()`, and a stop must not wait for the program's locks.
    state = getattr(future, "_state", None)
    if isinstance(state, str) and state.isupper():
        return state not in ("PENDING", "RUNNING")
    return bool(future.done())

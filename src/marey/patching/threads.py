"""The names of the program's threads, and threads of marey's that the program cannot see."""

from __future__ import annotations

import _thread
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from marey import _native
from marey.patching.hooks import Undo, wrap

_SHORT_SWITCH_SECONDS = 0.000_101  # Odd, to tell it from what the program may set meanwhile.

_usual_switch_seconds: list[float] = []


def start_hidden_thread(function: Callable[[], object]) -> None:
    """It is no threading.Thread, which the program could list or wait for. Raises RuntimeError."""
    _thread.start_new_thread(function, ())


def hide_this_thread() -> None:
    """Looking up a native thread leaves a stand-in that the program could try to join."""
    vars(threading)["_active"].pop(threading.get_ident(), None)


def name_running_threads() -> None:
    for thread in threading.enumerate():
        # A forked child's only thread may still carry its parent's id.
        is_this = thread.ident == threading.get_ident()
        if tid := threading.get_native_id() if is_this else getattr(thread, "native_id", None):
            _native.name_thread(tid, thread.name)


def name_all_threads() -> Undo:
    """Tell the recorder the names of those that run, and of each that starts."""

    def name_new(original: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        _native.name_thread(threading.get_native_id(), thread.name)
        original(thread)

    undo = wrap(threading.Thread, "_set_native_id", name_new)
    name_running_threads()
    return undo


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """Otherwise a busy job makes each of our system calls wait 5 ms for the GIL."""
    if (usual := sys.getswitchinterval()) > _SHORT_SWITCH_SECONDS:
        _usual_switch_seconds.append(usual)
        _set_switch_interval(_SHORT_SWITCH_SECONDS)
    try:
        yield
    finally:
        restore_switch_interval()


def restore_switch_interval() -> None:
    is_still_ours = abs(sys.getswitchinterval() - _SHORT_SWITCH_SECONDS) < 1e-9
    if _usual_switch_seconds and is_still_ours:
        _set_switch_interval(_usual_switch_seconds[0])
    _usual_switch_seconds.clear()


def _set_switch_interval(seconds: float) -> None:
    sys.setswitchinterval(seconds + 1e-9)  # Python cuts it to whole microseconds.

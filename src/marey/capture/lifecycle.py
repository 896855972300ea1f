"""Keeps the list of live captures, and takes them through fork, exec and exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from marey import _native
from marey.capture import child_watch, children, process_steps
from marey.patching import hooks, imports
from marey.patching.hooks import SharedHook, Undo, undo_all, wrap

if TYPE_CHECKING:
    from marey.capture.capture import Capture
    from marey.capture.process_file import ProcessFile

_STACK_ROOM = 60

# Oldest first. Each change is one operation under the GIL, so no lock is needed, and none can be
# held across a fork or a signal handler.
_live: dict[Capture, None] = {}
_holding_slots: set[Capture] = set()  # Also those that are starting or stopping.

# Those that do a part of another thread's start or stop.
helping_threads: set[int] = set()
stopped_during_fork: list[Capture] = []
# Undo what only a thread itself can, if its capture was stopped from elsewhere.
thread_tidiers: list[Callable[[], None]] = []
# In a forked child, before and after its captures have moved to files of its own.
before_continuing_in_child: list[Callable[[], None]] = [
    imports.abandon_own_imports,
    process_steps.start_again_in_child,
]
after_continuing_in_child: list[Callable[[], None]] = []
_at_exit: list[Callable[[], None]] = []


def call_at_exit(action: Callable[[], None]) -> None:
    """Also in a child that was forked off another thread than the main one.

    Such a child runs no exit hooks. It ends with its last thread, so ours must not outlive that.
    """
    _at_exit.insert(0, action)
    atexit.register(action)


def live_captures() -> list[Capture]:
    return list(_live)


def _open_captures() -> list[Capture]:
    """Also those that are starting or stopping. The live ones come last, and in order."""
    live = live_captures()
    return [*_holding_slots.difference(live), *live]


def is_reentered() -> bool:
    """Whether a signal handler or a finalizer has interrupted this thread's change to a capture.

    It must not wait for another thread then, which may be waiting for that change.
    """
    return (
        hooks.is_held()
        or threading.get_ident() in helping_threads
        or any(capture._is_being_changed_here() for capture in _open_captures())
    )


def check_stack_room(frames: int = _STACK_ROOM) -> None:
    """Raises RecursionError now, and not when a start or a stop is half done."""
    if frames:
        check_stack_room(frames - 1)


def reserve_slot(capture: Capture) -> None:
    """For a capture that is starting. `release` gives it back."""
    with hooks.lock():
        if len({*_holding_slots, *_live}) >= _native.MAX_CAPTURES:
            raise RuntimeError(
                f"{_native.MAX_CAPTURES} captures are live, which is the limit. Stop one first."
            )
        _holding_slots.add(capture)


def add(capture: Capture, *, needs_hooks: bool) -> None:
    _live[capture] = None
    if needs_hooks:
        _process_hooks.hold(capture)
    renew_invitations()


def take(capture: Capture) -> bool:
    """Remove a capture from the list. Of many callers, exactly one gets True."""
    return _live.pop(capture, False) is None


def release(capture: Capture) -> None:
    _holding_slots.discard(capture)
    _process_hooks.release(capture)
    renew_invitations()


def renew_invitations() -> None:
    def current() -> list[children.Invitation]:
        return [each for capture in live_captures() if (each := capture._invitation_for_children())]

    invitations = None
    with hooks.lock():
        while invitations != (invitations := current()):  # The list may have changed meanwhile.
            children.invite(invitations)


def live_files() -> list[ProcessFile]:
    return [file for capture in live_captures() if (file := capture._file) is not None]


def _open_files() -> list[ProcessFile]:
    return [file for capture in _open_captures() if (file := capture._file) is not None]


def report_to_all(code: str, message: str) -> None:
    for file in live_files():
        file.report(code, message, is_warning=False)


def _call_each(actions: list[Callable[[], None]]) -> None:
    """One capture's `on_trace_ready` may raise, which must not keep the others from their turn."""
    if actions:
        try:
            actions[0]()
        finally:
            _call_each(actions[1:])


def _stop_all() -> None:
    _call_each([capture.stop for capture in reversed(_open_captures())])


def _exit() -> None:
    _call_each(_at_exit)


def _take_step() -> None:
    process_steps.tell_watchers()
    _call_each([capture._take_step for capture in live_captures()])


def _stop_those_that_are_over() -> None:
    for capture in live_captures():
        file = capture._file
        if file is not None and file.recorder.is_over() and not capture._is_on_demand:
            capture.stop()


def _exit_after_stopping(original: Callable[..., Any], *args: Any, **keywords: Any) -> None:
    # Forked multiprocessing workers all leave this way, which skips atexit.
    try:
        if is_reentered():
            for file in _open_files():
                file.prepare_to_vanish(may_wait=False)
        else:
            _stop_all()
    finally:
        original(*args, **keywords)


def _exec_as_stopped(original: Callable[..., Any], *args: Any, **keywords: Any) -> None:
    files, may_wait = _open_files(), not is_reentered()
    try:
        child_watch.before_exec(*args, **keywords)
        for file in files:
            file.prepare_to_vanish(may_wait=may_wait)
        original(*args, **keywords)
    finally:  # It failed, and the program goes on.
        for file in files:
            file.recorder.set_executing(False)


def _name_new_thread(
    original: Callable[[threading.Thread], None], thread: threading.Thread
) -> None:
    _native.name_thread(threading.get_native_id(), thread.name)
    original(thread)


def _name_running_threads() -> None:
    for thread in threading.enumerate():
        # A forked child's only thread may still carry its parent's id.
        is_this = thread.ident == threading.get_ident()
        if tid := threading.get_native_id() if is_this else getattr(thread, "native_id", None):
            _native.name_thread(tid, thread.name)


def _source_roots() -> list[str]:
    roots = [*sys.path, os.path.dirname(os.__file__)]
    with contextlib.suppress(OSError):
        if len(sys.argv) > 0 and os.path.isfile(sys.argv[0]):
            roots.append(os.path.dirname(os.path.abspath(sys.argv[0])))
        roots.append(os.getcwd())
    return [os.path.join(root, "") for root in roots if isinstance(root, str) and len(root) > 1]


def _install_process_hooks() -> Undo:
    standard_library = os.path.join(os.path.dirname(os.__file__), "")
    _native.set_source_folders(_source_roots(), hooks.PACKAGE_FOLDER, standard_library)
    undo = undo_all(
        wrap(os, "_exit", _exit_after_stopping),
        wrap(os, "execv", _exec_as_stopped),
        wrap(os, "execve", _exec_as_stopped),
        wrap(threading.Thread, "_set_native_id", _name_new_thread),
    )
    _name_running_threads()
    return undo


def _after_fork_in_child() -> None:
    half_open = _holding_slots.difference(_live)  # The threads that were changing them are gone.
    _holding_slots.intersection_update(_live)
    helping_threads.clear()
    _native.call_after_last_thread(_exit)
    for forget_parent in before_continuing_in_child:
        forget_parent()
    caller = sys._getframe().f_back
    if caller is not None and caller.f_globals.get("__name__") == "subprocess":
        return  # It runs a preexec_fn, and then becomes another program.
    if _live:
        _name_running_threads()
        for capture in live_captures():
            capture._continue_in_child()
        renew_invitations()
    for capture in half_open:
        capture._abandon_in_child()
    for _ in range(len(stopped_during_fork)):
        stopped_during_fork.pop(0).stop()
    for renew in list(after_continuing_in_child):
        renew()


_process_hooks = SharedHook(_install_process_hooks)
os.register_at_fork(after_in_child=_after_fork_in_child)
if sys.version_info >= (3, 12):
    os.register_at_fork(before=_native.before_fork, after_in_parent=_native.after_fork)
_native.set_end_callback(_stop_those_that_are_over)
_native.set_step_callback(_take_step)
_native.call_after_last_thread(_exit)
call_at_exit(_stop_all)

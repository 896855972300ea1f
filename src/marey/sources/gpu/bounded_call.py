"""Calls into a vendor's library on another thread, since with a hung GPU it may never return."""

from __future__ import annotations

import threading
from collections.abc import Callable

from marey import _native
from marey.base.messages import pass_on_interruption
from marey.capture import lifecycle
from marey.patching.threads import start_hidden_thread


class BoundedCall:
    """Starts at once. Its caller waits for only as long as it chooses."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self._is_done = False
        try:
            start_hidden_thread(lambda: self._run(True))
        except RuntimeError as error:  # No thread is to be had, as at exit on early Python 3.12.
            pass_on_interruption(error)
            self._run(False)

    def _run(self, has_own_thread: bool) -> None:
        try:
            if has_own_thread:
                lifecycle.helping_threads.add(threading.get_ident())
                _native.mute_gpu_calls()
            self._work()
        except BaseException as error:
            self._error = error
        finally:
            self._is_done = True
            self._running.release()
            lifecycle.helping_threads.discard(threading.get_ident())

    def wait(self, seconds: float) -> bool:
        """Returns whether it is done, or raises what it raised."""
        if not self._is_done and not self._running.acquire(timeout=seconds):
            return False
        if self._error is not None:
            raise self._error
        return True

"""Garbage collections."""

from __future__ import annotations

import contextlib
import gc

from marey import _native
from marey.capture.process_file import ProcessFile
from marey.capture.source import Source
from marey.patching.hooks import SharedHook, Undo


def _install() -> Undo:
    if _native.on_collection not in gc.callbacks:  # Ctrl-C or a fork can leave it behind.
        gc.callbacks.append(_native.on_collection)

    def undo() -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(_native.on_collection)

    return undo


_hook = SharedHook(_install)


class GcSource(Source):
    event_kinds = _native.COLLECTIONS

    def set_warm(self, file: ProcessFile, is_warm: bool) -> None:
        _hook.hold(self) if is_warm else _hook.release(self)

    def stop(self, file: ProcessFile) -> None:
        if _hook.is_held_by(self) and _native.on_collection not in gc.callbacks:
            message = "Collections are missing: the program emptied gc.callbacks."
            file.report("source_failed", message)
        _hook.release(self)

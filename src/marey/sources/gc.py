"""Garbage collections."""

from __future__ import annotations

import contextlib
import gc

from marey import _native
from marey.capture.hooks import SharedHook, Undo
from marey.capture.process_file import ProcessFile
from marey.capture.source import Source


def _install() -> Undo:
    gc.callbacks.append(_native.on_collection)

    def undo() -> None:
        with contextlib.suppress(ValueError):
            gc.callbacks.remove(_native.on_collection)

    return undo


_hook = SharedHook(_install)


class GcSource(Source):
    event_kinds = _native.COLLECTIONS
    _is_warm = False

    def set_warm(self, file: ProcessFile, is_warm: bool) -> None:
        _hook.hold(self) if is_warm else _hook.release(self)
        self._is_warm = is_warm

    def stop(self, file: ProcessFile) -> None:
        if self._is_warm and _native.on_collection not in gc.callbacks:
            file.report(
                "source_failed", "Collections are missing: the program emptied gc.callbacks."
            )
        self.set_warm(file, False)

"""PyTorch operators and `record_function` ranges, through a RecordFunction callback."""

from __future__ import annotations

import contextlib
import sys

from marey import _native
from marey.capture.hooks import SharedHook, Undo
from marey.capture.imports import when_imported
from marey.capture.process_file import ProcessFile
from marey.capture.source import Source


def _install() -> Undo:
    from marey.sources.torch_bridge import load_bridge

    bridge = load_bridge()
    bridge.attach()
    return bridge.detach


_hook = SharedHook(_install)


class TorchSource(Source):
    event_kinds = _native.OPERATORS
    _stop_waiting: Undo | None = None
    _is_stopped = False

    def why_unavailable(self) -> str | None:
        # By default it just waits, since a program may put torch on its path later.
        if self.options.sources is None or "torch" in sys.modules:
            return None
        import importlib.util

        is_installed = importlib.util.find_spec("torch") is not None
        return None if is_installed else "torch is not installed in this Python."

    def prepare(self) -> None:
        if sys.modules.get("torch") is not None:
            from marey.sources.torch_bridge import BridgeError, load_bridge

            with contextlib.suppress(BridgeError):  # `start` reports it.
                load_bridge()

    def start(self, file: ProcessFile) -> None:
        self._stop_waiting = when_imported("torch", lambda torch: self._attach(file))

    def _attach(self, file: ProcessFile) -> None:
        from marey.sources.torch_bridge import BridgeError, load_bridge

        try:
            load_bridge()  # May compile, so it must come before the hooks' lock.
        except BridgeError as error:
            file.report("torch_unavailable", f"PyTorch operators are not recorded: {error}")
            return
        _hook.hold(self)
        if self._is_stopped:  # Another thread stopped the capture meanwhile.
            _hook.release(self)

    def stop(self, file: ProcessFile) -> None:
        self._is_stopped = True
        if self._stop_waiting is not None:
            self._stop_waiting()
        _hook.release(self)

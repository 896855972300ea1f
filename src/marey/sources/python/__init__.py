"""Python code: sampled stacks, or every call."""

from __future__ import annotations

import sys

from marey import _native
from marey.capture.process_file import ProcessFile
from marey.capture.source import Source
from marey.patching.hooks import SharedHook, Undo

if sys.version_info >= (3, 12):
    from marey.sources.python.monitoring import install as _install

    def _check_hooks(file: ProcessFile) -> None:
        """sys.monitoring lets tools work side by side."""

else:

    def _install() -> Undo:
        original = sys.setprofile
        sys.setprofile = sharing = _native.sharing_setprofile(original)
        _native.set_profile_hook(True)

        def undo() -> None:
            _native.set_profile_hook(False)
            if sys.setprofile is sharing:
                sys.setprofile = original

        return undo

    def _check_hooks(file: ProcessFile) -> None:
        if count := _native.count_unhooked_threads():
            file.report(
                "calls_missed",
                "Python calls are missing on threads where another profiler took Python 3.11's one "
                'profile hook. Use python="sample", or Python 3.12 or later.',
                count,
            )


_call_hook = SharedHook(_install)


class PythonSource(Source):
    event_kinds = _native.SAMPLES | _native.CALLS
    _is_hooked = False

    def kinds(self) -> int:
        return {"sample": _native.SAMPLES, "calls": _native.CALLS}.get(self.options.python, 0)

    def start(self, file: ProcessFile) -> None:
        if self.options.python == "sample":
            file.recorder.add_sampler()

    def set_warm(self, file: ProcessFile, is_warm: bool) -> None:
        if is_warm and not self._is_hooked and self.options.python == "calls":
            _call_hook.hold(self)
            self._is_hooked = True
        # Without the hook, calls that are still open would never be seen to return.
        elif not is_warm and self._is_hooked and not file.recorder.holds_open_calls():
            self.stop(file)

    def stop(self, file: ProcessFile) -> None:
        if _call_hook.is_held_by(self):
            _check_hooks(file)
        _call_hook.release(self)
        self._is_hooked = False

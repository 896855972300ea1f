"""Python code: sampled stacks, or every call."""

from __future__ import annotations

import sys

from marey import _native
from marey.capture.hooks import SharedHook, Undo
from marey.capture.process_file import ProcessFile
from marey.capture.source import Source

if sys.version_info >= (3, 12):
    # The unassigned ids first. 2 is meant for profilers, but cProfile fails if it is taken.
    _TOOL_IDS = (4, 3, 2)

    def _install() -> Undo:
        monitoring, events = sys.monitoring, sys.monitoring.events
        # Ctrl-C or a fork can leave one of ours behind.
        usable = [tool for tool in _TOOL_IDS if monitoring.get_tool(tool) == "marey"]
        usable += [tool for tool in _TOOL_IDS if monitoring.get_tool(tool) is None]
        if not usable:
            users = ", ".join(str(monitoring.get_tool(tool)) for tool in _TOOL_IDS)
            raise RuntimeError(f"sys.monitoring has no free id. Turn off one of: {users}")
        tool = usable[0]
        on_call, on_return = _native.monitoring_callbacks()
        callbacks = {
            **dict.fromkeys((events.PY_START, events.PY_RESUME, events.PY_THROW), on_call),
            **dict.fromkeys((events.PY_RETURN, events.PY_YIELD, events.PY_UNWIND), on_return),
        }
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, "marey")
        for event, callback in callbacks.items():
            monitoring.register_callback(tool, event, callback)
        monitoring.set_events(tool, sum(callbacks))

        def undo() -> None:
            monitoring.set_events(tool, events.NO_EVENTS)
            for event in callbacks:
                monitoring.register_callback(tool, event, None)
            monitoring.free_tool_id(tool)

        return undo

    def _check_hooks(file: ProcessFile) -> None:
        """sys.monitoring lets tools work side by side."""

else:

    def _install() -> Undo:
        _native.set_profile_hook(True)
        return lambda: _native.set_profile_hook(False)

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

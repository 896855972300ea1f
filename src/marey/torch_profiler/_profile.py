"""`profile`: takes cycles through a schedule, and answers for the ones that have ended."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from marey._native import span
from marey.capture.metadata import as_json_value
from marey.capture.schedule import RECORDING_ACTIONS, ProfilerAction, Schedule, action_of
from marey.sources.gpu import present_sources
from marey.torch_profiler._activities import (
    ProfilerActivity,
    activity_of,
    categories_with_device,
    parse_activities,
)
from marey.torch_profiler._cycle import Cycle
from marey.torch_profiler._errors import UsageError
from marey.torch_profiler._event_list import (
    EventList,
    is_device_metric,
    merge_averages,
    write_stacks,
)
from marey.torch_profiler._events import FunctionEvent, FunctionEventAvg
from marey.torch_profiler._left_out import experimental_options, ignored_options
from marey.torch_profiler._settings import Settings

_FLAGS = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")


class profile:
    """Records inside a `with` block, or from `start()` to `stop()`, as torch.profiler's does."""

    def __init__(
        self,
        *,
        activities: Iterable[object] | None = None,
        schedule: Schedule | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_stack: bool = False,
        with_flops: bool = False,
        with_modules: bool = False,
        experimental_config: Any = None,
        execution_trace_observer: object = None,
        acc_events: bool = False,
        use_cuda: bool | None = None,
        custom_trace_id_callback: Callable[[], str] | None = None,
        post_processing_timeout_s: float | None = None,
    ) -> None:
        for name, function in (("schedule", schedule), ("on_trace_ready", on_trace_ready)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} cannot be {function!r}. Give a function, or None.")
        selection = parse_activities(activities)
        if use_cuda is not None:
            warnings.warn("use_cuda is deprecated. Use activities.", FutureWarning, stacklevel=2)
            selection.pop(ProfilerActivity.CUDA, None)
            selection |= {ProfilerActivity.CUDA: None} if use_cuda else {}
        if not selection:
            raise UsageError("activities cannot be empty. Give [ProfilerActivity.CPU], or None.")
        self._gpu_sources = present_sources() if ProfilerActivity.CUDA in selection else ()
        if ProfilerActivity.CUDA in selection and not self._gpu_sources:
            warnings.warn(
                "ProfilerActivity.CUDA records nothing, because this machine has no NVIDIA or AMD "
                "driver. `marey doctor` says what was looked for.",
                stacklevel=2,
            )
        for activity in selection.keys() - {ProfilerActivity.CPU, ProfilerActivity.CUDA}:
            warnings.warn(
                f"marey cannot record {activity}, so device times are 0. "
                "Use torch.profiler for them.",
                stacklevel=2,
            )
        for option in ignored_options(
            experimental_config, execution_trace_observer, post_processing_timeout_s
        ):
            warnings.warn(f"marey ignores {option}. Use torch.profiler for it.", stacklevel=2)

        self.activities = set(selection)
        self.schedule: Schedule = schedule or _record_always
        self.on_trace_ready = on_trace_ready
        self.record_shapes = record_shapes
        self.profile_memory = profile_memory
        self.with_stack = with_stack
        self.with_flops = with_flops
        self.with_modules = with_modules
        self.acc_events = acc_events
        self.record_steps = schedule is not None
        self.step_num = 0
        self.current_action = action_of(self.schedule, 0)

        self._categories = selection.get(ProfilerActivity.CPU, frozenset())
        if self._gpu_sources:
            has_syncs = (experimental_options(experimental_config) or {}).get(
                "enable_cuda_sync_events"
            )
            self._categories = categories_with_device(selection, bool(has_syncs))
        self._has_cpu = selection.get(ProfilerActivity.CPU, frozenset()) != frozenset()
        self._is_trace_only = getattr(experimental_config, "trace_only", False) and not with_stack
        self._make_trace_id = custom_trace_id_callback
        self._preset_metadata: dict[str, object] = {}
        self._cycles: list[Cycle] = []
        self._events: EventList[FunctionEvent] | None = None
        self._step_span: span | None = None
        # With torch, a schedule that begins idle runs on step() alone, and programs rely on it.
        self._follows_schedule = self.current_action is ProfilerAction.NONE

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Begin following the schedule, or with none, begin recording."""
        if self._is_recording():
            raise UsageError("this profile has already been started. Call stop() first.")
        self._follows_schedule = True
        self._enter_step()

    def stop(self) -> None:
        """End recording, and call `on_trace_ready` if a cycle was being recorded."""
        was_recording = self._is_recording()
        self._halt()
        if was_recording and self.on_trace_ready is not None:
            self.on_trace_ready(self)

    def step(self) -> None:
        """End one step and begin the next."""
        self._end_step_span()
        before = self.current_action
        try:
            after = action_of(self.schedule, self.step_num + 1)
        except BaseException:
            self._halt()
            raise
        self.step_num += 1
        self.current_action = after
        if self._follows_schedule:
            self._leave_step(before, after)
        if self._follows_schedule:  # Unless on_trace_ready has stopped the profile.
            self._enter_step()

    def _leave_step(self, before: ProfilerAction, after: ProfilerAction) -> None:
        if before is ProfilerAction.RECORD_AND_SAVE:
            if self._is_recording():
                self.stop_trace()
                if self.on_trace_ready is not None:
                    self.on_trace_ready(self)
        elif after.value < before.value and self._open_cycle() is not None:
            self.stop_trace()
            warnings.warn(
                f"The schedule went from {before.name} to {after.name}, so the cycle ends without "
                "on_trace_ready. End each cycle with RECORD_AND_SAVE.",
                stacklevel=3,
            )

    def _enter_step(self) -> None:
        if self.current_action is not ProfilerAction.NONE:
            self.prepare_trace()
        if self.current_action in RECORDING_ACTIONS:
            self.start_trace()
        if self.record_steps:
            # As a block, since a span from start() would lose its children when our caller returns.
            self._step_span = span(f"ProfilerStep#{self.step_num}").__enter__()

    def _end_step_span(self) -> None:
        step_span, self._step_span = self._step_span, None
        if step_span is not None:
            step_span.__exit__()

    def _halt(self) -> None:
        self._follows_schedule = False
        if self._open_cycle() is not None:
            self.stop_trace()
        self._end_step_span()

    def _open_cycle(self) -> Cycle | None:
        return self._cycles[-1] if self._cycles and not self._cycles[-1].has_ended else None

    def _is_recording(self) -> bool:
        return (cycle := self._open_cycle()) is not None and cycle.has_started

    def prepare_trace(self) -> None:
        """Open a cycle. Without `acc_events`, this discards the one before."""
        if self._open_cycle() is not None:
            return
        settings = Settings(
            self._categories,
            has_cpu=self._has_cpu,
            gpu_sources=self._gpu_sources,
            shapes=bool(self.record_shapes or self.with_flops),
            memory=bool(self.profile_memory),
            stack=bool(self.with_stack),
            flops=bool(self.with_flops),
            modules=bool(self.with_modules),
        )
        make_id = self._make_trace_id or (lambda: os.urandom(16).hex().upper())
        cycle = Cycle(settings, str(make_id()))
        cycle.metadata |= {flag: 1 for flag in _FLAGS if getattr(self, flag)}
        self._cycles = [*self._cycles, cycle] if self.acc_events else [cycle]
        self._events = None

    def start_trace(self) -> None:
        """Begin recording the open cycle, or a new one."""
        self.prepare_trace()
        if not (cycle := self._cycles[-1]).has_started:
            cycle.metadata |= self._preset_metadata
            cycle.start()

    def stop_trace(self) -> None:
        """End the open cycle, without calling `on_trace_ready`."""
        if not self._cycles:
            raise UsageError("this profile has no trace to stop. Call start_trace() first.")
        self._end_step_span()
        if (cycle := self._open_cycle()) is not None:
            self._events = None
            cycle.end()

    def toggle_collection_dynamic(self, enable: bool, activities: Iterable[object]) -> None:
        """Pause or resume these activities for the rest of the open cycle."""
        chosen = {activity_of(each) for each in activities}
        if (cycle := self._open_cycle()) is not None:
            cycle.set_paused(chosen & self.activities, not enable)

    def get_trace_id(self) -> str | None:
        """The id of the newest cycle, which is also `trace_id` in its exported file."""
        return self._cycles[-1].trace_id if self._cycles else None

    def set_custom_trace_id_callback(self, callback: Callable[[], str] | None) -> None:
        """Have `callback` make the id of each later cycle."""
        self._make_trace_id = callback

    def add_metadata(self, key: str, value: str) -> None:
        """Add a top-level key to the newest cycle's exported file."""
        self._add_metadata(key, as_json_value(value))

    def add_metadata_json(self, key: str, value: str) -> None:
        """The same as `add_metadata`, for a value that is JSON text."""
        self._add_metadata(key, _parse_json(key, value))

    def preset_metadata_json(self, key: str, value: str) -> None:
        """The same as `add_metadata_json`, for every cycle that has yet to start."""
        self._preset_metadata[str(key)] = _parse_json(key, value)

    def _add_metadata(self, key: str, value: object) -> None:
        if self._cycles:
            self._cycles[-1].metadata[str(key)] = value
        else:
            warnings.warn(
                f"The metadata {key!r} is not stored, because no cycle has begun. "
                "Use preset_metadata_json.",
                stacklevel=3,
            )

    def _ended_cycles(self) -> list[Cycle]:
        if ended := [cycle for cycle in self._cycles if cycle.has_ended]:
            return ended
        raise UsageError(
            "this profile is still running. Read it after stop(), or in on_trace_ready."
            if self._cycles
            else "this profile has recorded nothing. Start it, and if it has a schedule, call "
            "step() often enough to reach the active steps."
        )

    def events(self) -> EventList[FunctionEvent]:
        """An object for each event, in order of start. `key_averages` is far cheaper."""
        if self._is_trace_only:
            raise UsageError("events() is turned off by trace_only. Use export_chrome_trace().")
        if self._events is None:
            events = [event for cycle in self._ended_cycles() for event in cycle.results().events()]
            self._events = EventList(events, profile_memory=self.profile_memory)
        return self._events

    def key_averages(
        self,
        group_by_input_shape: bool = False,
        group_by_stack_n: int = 0,
        group_by_overload_name: bool = False,
    ) -> EventList[FunctionEventAvg]:
        """Totals by name, and if asked by input shapes and by the innermost Python frames."""
        parts = [
            part
            for cycle in self._ended_cycles()
            for part in cycle.results().totals(group_by_input_shape, group_by_stack_n > 0)
        ]
        merged = merge_averages(parts, group_by_input_shape, group_by_stack_n)
        return EventList(merged, profile_memory=self.profile_memory)

    def export_chrome_trace(
        self, path: str | os.PathLike[str], use_python_export: bool = False
    ) -> None:
        """Write the last cycle as Kineto's JSON, gzipped if the name ends in `.gz`."""
        cycle = self._ended_cycles()[-1]
        cycle.results().export(os.fspath(path), cycle.metadata)

    def export_stacks(
        self, path: str | os.PathLike[str], metric: str = "self_cpu_time_total"
    ) -> None:
        """Write folded stacks, for a flame graph."""
        if not self.with_stack:
            raise UsageError("this profile has no stacks to export. Make it with with_stack=True.")
        results = [cycle.results() for cycle in self._ended_cycles()]
        on_device = is_device_metric(metric)
        write_stacks(path, (pair for each in results for pair in each.stacks(on_device)))

    def export_memory_timeline(self, path: str, device: str | None = None) -> NoReturn:
        """Left out: raises NotImplementedError."""
        raise NotImplementedError(
            "marey leaves out export_memory_timeline, which torch has deprecated. With "
            "profile_memory=True, export_chrome_trace() writes every allocation."
        )

    @property
    def profiler(self) -> NoReturn:
        """Left out: raises AttributeError."""
        raise AttributeError(
            "marey leaves out profile.profiler, torch's inner object. Use events() or "
            "key_averages() of the profile itself."
        )


def _record_always(step: int) -> ProfilerAction:
    return ProfilerAction.RECORD


def _parse_json(key: str, text: str) -> object:
    try:
        return as_json_value(json.loads(text))
    except ValueError as error:
        warnings.warn(
            f"The metadata {key!r} is stored as text, because it is not JSON: {error}.",
            stacklevel=3,
        )
        return as_json_value(text)

"""Marks optimizer steps in flight recorders, so that every dump and rank numbers them alike."""

from __future__ import annotations

from marey import _native
from marey.capture import lifecycle, process_steps
from marey.capture.process_file import ProcessFile
from marey.patching.hooks import Undo

# A loop that calls marey.step() does so after its optimizer's first step, and before its second.
_FIRST_MARKED_STEP = 2

_unwatch: list[Undo] = []
_marked: set[str] = set()


def mark_optimizer_steps() -> None:
    """Those that `process_steps` counts, until the program marks a step itself."""
    if not _unwatch and not _native.steps_taken():
        _unwatch.append(process_steps.watch(_on_step))


def _rings() -> list[ProcessFile]:
    return [
        file
        for file in lifecycle.live_files()
        if file.options.is_ring and file.options.scope == "process" and not file.is_scheduled
    ]


def _on_step(step: int) -> None:
    if _native.steps_taken():
        _hand_over(step)
    elif step >= _FIRST_MARKED_STEP:
        for file in _rings():
            file.recorder.begin_step(step, True)
            _marked.add(file.name)


def _hand_over(step: int) -> None:
    while _unwatch:
        _unwatch.pop()()
    for file in _rings():
        if file.name in _marked:
            file.recorder.begin_step(step, True)
            message = "Optimizer steps were recorded as steps until the first marey.step()."
            file.report("steps_counted_again", message, is_warning=False)
    _marked.clear()

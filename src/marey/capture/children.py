"""Invites child processes into live captures, through the environment and multiprocessing."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from marey.base.messages import tell
from marey.base.options import Options
from marey.capture.knobs import Knob
from marey.patching.environment import get_variable, set_variable
from marey.patching.hooks import SharedHook, Undo, wrap
from marey.patching.imports import wrap_when_imported
from marey.storage import layout

VARIABLE = "MAREY_CAPTURES"

_BOOTSTRAP_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_bootstrap")
_CONFIG_KEY = "marey"
# Run by a multiprocessing child as it unpickles its Process. One with no marey must still start.
_JOIN_CODE = """
try:
    from marey._profile import join_inherited_captures
    join_inherited_captures(invitations)
except ImportError:
    pass
"""

_was_path_empty = False


class Invitation(NamedTuple):
    folder: str
    options: Options
    owner_path: str | None = None  # The file whose stop ends the capture. `marey run` has none.
    parent_path: str | None = None  # The file of the process whose pauses the child follows.
    ranks: list[tuple[int, int]] | None = None
    steps: tuple[int, int] | None = None
    window_ns: tuple[int, int] | None = None  # On the monotonic clock.
    knobs: dict[str, Knob] | None = None

    def is_over(self) -> bool:
        if self.window_ns is not None and time.monotonic_ns() >= self.window_ns[1]:
            return True
        return self.owner_path is not None and layout.has_stopped(self.owner_path)


def encode(invitations: Sequence[Invitation]) -> str:
    return json.dumps(
        [{**each._asdict(), "options": each.options._asdict()} for each in invitations]
    )


def read_invitations(text: str | None = None) -> list[Invitation]:
    try:
        entries = json.loads(text or os.environ.get(VARIABLE) or "[]")
        return [Invitation(**{**each, "options": Options(**each["options"])}) for each in entries]
    except (ValueError, TypeError, KeyError):
        tell(f"{VARIABLE} was not set by this version of marey, and is ignored.")
        return []


def environment_for(invitations: Sequence[Invitation], base: Mapping[str, str]) -> dict[str, str]:
    """The variables that make a new Python join. The path is for one with no marey installed."""
    search_path = [entry for entry in [base.get("PYTHONPATH")] if entry]
    if _BOOTSTRAP_FOLDER not in base.get("PYTHONPATH", "").split(os.pathsep):
        search_path.insert(0, _BOOTSTRAP_FOLDER)
    return {VARIABLE: encode(invitations), "PYTHONPATH": os.pathsep.join(search_path)}


def invite(invitations: Sequence[Invitation]) -> None:
    """Replace the invitations that new children get."""
    global _was_path_empty
    if invitations:
        _was_path_empty |= get_variable("PYTHONPATH") == ""
        for name, value in environment_for(invitations, os.environ).items():
            set_variable(name, value)
        _multiprocessing_hook.hold(invite)
        return
    _multiprocessing_hook.release(invite)
    if get_variable(VARIABLE) is not None:
        entries = os.environ.get("PYTHONPATH", _BOOTSTRAP_FOLDER).split(os.pathsep)
        others = [entry for entry in entries if entry != _BOOTSTRAP_FOLDER]
        set_variable("PYTHONPATH", os.pathsep.join(others) if others or _was_path_empty else None)
        set_variable(VARIABLE, None)
        _was_path_empty = False


class _JoinWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_JOIN_CODE, {"invitations": os.environ.get(VARIABLE, "[]")})


def _start_with_invitation(original: Callable[[Any], None], process: Any) -> None:
    # A fork server keeps the environment it started with, so its children need another way in.
    process._config[_CONFIG_KEY] = _JoinWhenUnpickled()
    try:
        original(process)
    finally:
        process._config.pop(_CONFIG_KEY, None)


def _install_multiprocessing_hook() -> Undo:
    return wrap_when_imported(
        "multiprocessing.process",
        lambda module: wrap(module.BaseProcess, "start", _start_with_invitation),
    )


_multiprocessing_hook = SharedHook(_install_multiprocessing_hook)

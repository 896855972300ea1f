"""`marey.profile`: a capture, together with the sources and the reader that it cannot import."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from marey.capture import capture, children
from marey.capture.options import Options
from marey.sources import SOURCES

if TYPE_CHECKING:
    from marey._trace import Trace


class Capture(capture.Capture):
    """One period of recording. `marey.profile` makes it."""

    def trace(self) -> Trace:
        """Load what has been recorded, as `marey.load(capture.path)` does."""
        from marey._trace import load

        if not self._was_started:
            raise RuntimeError("this capture has no trace yet. Use it in `with`, or call start().")
        return load(self.path)


def profile(
    path: str | os.PathLike[str] | None = None,
    *,
    scope: Literal["process", "thread"] = "process",
    python: Literal["sample", "calls", "off"] = "sample",
    sources: Iterable[str] | None = None,
    ring: int | str | None = None,
    max_size: int | str = "2GB",
) -> Capture:
    """Make a capture. It records inside a `with` block, or from `start()` to `stop()`.

    path: the folder to create. The default is PROGRAM-DATE-TIME.marey in the current folder.
    scope: all threads and the child processes started meanwhile, or only the starting thread.
    python: sample stacks at 100 Hz, record every call, or neither.
    sources: which sources to record besides spans. The default is all that are available.
    ring: keep only this much of the newest events of each process, as in "64MB".
    max_size: how large each process's file may grow before its oldest events are overwritten.
    """
    options = Options.parse(
        SOURCES, scope=scope, python=python, sources=sources, ring=ring, max_size=max_size
    )
    return Capture(path, options, SOURCES)


def join_inherited_captures(invitations: str | None = None) -> None:
    """Record this process into the captures that were live when it was started."""
    for invitation in children.read_invitations(invitations):
        Capture(invitation.folder, invitation.options, SOURCES)._join(invitation)

"""`marey.profile`: a capture, together with the sources and the reader that it cannot import."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal

from marey.base.options import Options
from marey.capture import capture, children
from marey.capture.process_file import ProcessFile
from marey.monitor.rules import check_rules, parse_rules
from marey.sources import find_sources

if TYPE_CHECKING:
    from marey._trace import Trace


class Capture(capture.Capture):
    """One period of recording. `marey.profile` makes it."""

    def trace(self) -> Trace:
        """Load the recording, as `marey.load(capture.path)` does.

        Inside `on_trace_ready` of a schedule, it has only the cycle that has just ended.
        """
        from marey._trace import load_window

        if not self._was_started:
            raise RuntimeError("this capture has no trace yet. Use it in `with`, or call start().")
        return load_window(self.path, self._ready_window_ns)

    def _on_open(self, file: ProcessFile) -> None:
        if file.options.is_ring:
            from marey.storage import places

            if not file.is_forked:
                places.remove_stale_ring_links()
            places.link_ring(file.local_path)
        if file.options.dump_on:
            from marey.monitor.triggers import Triggers

            try:
                file.hold(Triggers(file, parse_rules("dump_on", file.options.dump_on)).start())
            except (OSError, RuntimeError) as error:
                file.report("dump_failed", f"Nothing will be dumped: {error}.")


def profile(
    path: str | os.PathLike[str] | None = None,
    *,
    scope: Literal["process", "thread"] = "process",
    python: Literal["sample", "calls", "off"] = "sample",
    shapes: bool = False,
    memory: bool = False,
    sources: Iterable[str] | None = None,
    ring: int | str | None = None,
    max_size: int | str | None = None,
    schedule: Callable[[int], object] | None = None,
    on_trace_ready: Callable[[Capture], object] | None = None,
    dump_on: str | Iterable[str] | None = None,
) -> Capture:
    """Make a capture. It records inside a `with` block, or from `start()` to `stop()`.

    path: the folder to create. The default is PROGRAM-DATE-TIME.marey in the current folder.
    scope: all threads and the child processes started meanwhile, or only the starting thread.
    python: sample stacks at 100 Hz, record every call, or neither.
    shapes: record each torch operator's inputs, module and FLOPs, and collectives' sizes.
    memory: record torch's allocations on the starting thread.
    sources: which sources to record besides spans. The default is all that are available.
    ring: keep only this much of the newest events of each process, as in "64MB".
    max_size: how large each process's file may grow before its oldest events are overwritten.
        The default is 2GB, and a tenth of the free disk for all the processes of a host together.
    schedule: says from the number of `marey.step()` calls whether to record. See `marey.schedule`.
    on_trace_ready: gets the capture after each cycle of the schedule, or with none, at the stop.
    dump_on: when the ring is copied out by itself, as in ["step=3x", "stall=5m", "exception"].
    """
    if schedule is not None and not callable(schedule):
        raise TypeError(
            f"schedule cannot be {schedule!r}. Give marey.schedule(wait=1, warmup=1, active=3), "
            "or a function of the step."
        )
    if on_trace_ready is not None and not callable(on_trace_ready):
        raise TypeError(
            f"on_trace_ready cannot be {on_trace_ready!r}. Give a function of a capture."
        )
    known = find_sources()
    options = Options.parse(
        known,
        scope=scope,
        python=python,
        sources=sources,
        ring=ring,
        max_size=max_size,
        shapes=shapes,
        memory=memory,
    )
    rules = check_rules("dump_on", dump_on, ring_argument='ring="64MB"', is_ring=options.is_ring)
    options = options._replace(dump_on=rules)
    return Capture(path, options, known, schedule=schedule, on_trace_ready=on_trace_ready)


def join_inherited_captures(invitations: str | None = None) -> None:
    """Record this process into the captures that were live when it was started."""
    for invitation in children.read_invitations(invitations):
        Capture(invitation.folder, invitation.options, find_sources())._join(invitation)

"""One period of recording, from start to stop."""

from __future__ import annotations

import _thread
import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from marey.base import job
from marey.base.messages import describe, pass_on_interruption, warn
from marey.base.options import Options, includes_rank, parse_sources
from marey.base.shortage import is_shortage
from marey.capture import child_watch, lifecycle, spans
from marey.capture.children import Invitation
from marey.capture.process_file import SPANS, ProcessFile, SourceTypes
from marey.capture.schedule import Schedule, action_of, schedule
from marey.capture.stepper import Stepper
from marey.integrations.process_group import current_rank
from marey.storage import folder, roster, runs

if TYPE_CHECKING:
    from pathlib import Path

_STOP_PATIENCE_SECONDS = 30


class Capture:
    _is_on_demand = False  # Then the control thread starts, steps and stops it.

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        options: Options,
        source_types: SourceTypes,
        *,
        schedule: Schedule | None = None,
        on_trace_ready: Callable[[Any], object] | None = None,
        invites_children: bool = True,
    ) -> None:
        self._folder = None if path is None else os.path.abspath(path)
        self._has_default_path = path is None
        self._options = options
        self._source_types = source_types
        self._schedule = schedule
        self._on_trace_ready = on_trace_ready
        self._invites_children = invites_children and options.scope == "process"
        self._start_tickets = [True]  # Popped, so that only one of many threads can start it.
        self._was_started = False
        self._is_findable = False
        self._thread: threading.Thread | None = None
        self._invitation: Invitation | None = None
        self._file: ProcessFile | None = None
        self._stepper: Stepper | None = None
        self._ready_window_ns: tuple[int, int] | None = None
        self._early_metadata: dict[str, object] = {}
        self._stopping_threads: set[int] = set()
        self._starting_thread: int | None = None
        self._is_closing = False

    @property
    def path(self) -> Path:
        """The recording's folder."""
        from pathlib import Path

        return Path(self._folder_name())

    @property
    def active(self) -> bool:
        """Whether it has started and not yet stopped."""
        return self in lifecycle.live_captures()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        state = "active" if self.active else "stopped" if self._was_started else "not started"
        return f"<marey.Capture of {self._folder or 'a default path'}, {state}>"

    def start(self) -> Self:
        """Begin recording. Raises OSError if the output exists or cannot be written."""
        lifecycle.check_stack_room()
        try:
            self._start_tickets.pop()
        except IndexError:
            raise RuntimeError(
                "this capture has already been started. Call marey.profile() for a new one."
            ) from None
        try:
            self._starting_thread = threading.get_ident()
            lifecycle.reserve_slot(self)
            if self._schedule is not None:
                action_of(self._schedule, 0)  # A bad one must not leave a folder behind.
            self._claim_folder()
            self._open(Invitation(self._folder_name(), self._options), is_forked=False)
        except BaseException as error:
            lifecycle.release(self)
            if not isinstance(error, OSError) or not self._can_run_on_after(error):
                self._start_tickets += [] if self._invitation else [True]
                raise
            self._give_up(error)
        finally:
            self._starting_thread = None
        self._was_started = self._is_findable = True
        return self

    def stop(self) -> None:
        """End recording. Stopping again, or from another thread, is harmless."""
        lifecycle.check_stack_room()
        if (file := self._file) is not None and file.is_inherited:
            # A finalizer ran in the middle of a fork, and the locks here are still the parent's.
            lifecycle.stopped_during_fork.append(self)
            return
        if lifecycle.is_reentered():
            with contextlib.suppress(RuntimeError):  # There is no thread to be had.
                _thread.start_new_thread(self.stop, ())
                return
        has_ended = self._end()
        for tidy in lifecycle.thread_tidiers:
            tidy()
        if has_ended:
            self._hand_over_last_cycle()

    def pause(self, sources: str | Iterable[str] | None = None) -> None:
        """Record nothing new from these sources, or from any. "spans" counts as one."""
        self._set_paused(sources, True)

    def resume(self, sources: str | Iterable[str] | None = None) -> None:
        """Undo `pause` for these sources, or for all."""
        self._set_paused(sources, False)

    def add_metadata(self, key: str, value: object) -> None:
        """Store a value with the recording, replacing any earlier one of that key."""
        if not isinstance(key, str):
            raise TypeError(f"a metadata key must be a str, not {type(key).__name__}")
        if (file := self._file) is not None:
            file.add_metadata(key, value)
        elif not self._was_started:
            self._early_metadata[key] = value
        elif self._invitation is not None:
            warn(f"The metadata {key!r} is not stored, because its capture has stopped.")

    def _set_paused(self, sources: str | Iterable[str] | None, is_paused: bool) -> None:
        known = (SPANS, *self._source_types)
        names = known if sources is None else parse_sources("sources", sources, known)
        if (file := self._file) is not None:
            file.set_paused(names, is_paused)
        elif not self._was_started:
            raise RuntimeError("this capture has not started. Call start() first, or use `with`.")

    def _folder_name(self) -> str:
        if self._folder is None:
            program = sys.argv[0] if sys.argv else ""
            if program.endswith("__main__.py"):
                program = os.path.dirname(program)
            self._folder = folder.default_path(program, job.find_job())
        return self._folder

    def _claim_folder(self) -> None:
        while True:
            name = self._folder_name()
            # Other ranks may share the folder, but two captures of one process would be mixed up.
            run = None if folder.has_own_file(name) else runs.of_this_process(current_rank())
            try:
                folder.claim(name, run, force=False, remedy="Delete it, or choose another path.")
                return
            except FileExistsError:
                if not self._has_default_path:
                    raise
                self._folder = None

    def _open(self, invitation: Invitation, *, is_forked: bool) -> None:
        is_owner = self._invitation is None
        steps = self._schedule if is_owner else None
        if invitation.steps is not None:
            first, end = invitation.steps
            steps = schedule(skip_first=first, active=end - first, repeat=1)
        is_scheduled = steps is not None or self._is_on_demand
        is_leader = is_scheduled and invitation.parent_path is None

        file = ProcessFile(
            invitation, self._source_types, is_forked=is_forked, is_scheduled=is_scheduled
        )
        if self._is_on_demand:
            file.thread = threading.main_thread()
        file.on_rank = self._leave_unless_chosen
        self._invitation = invitation._replace(
            parent_path=file.local_path,
            owner_path=file.local_path if is_owner else invitation.owner_path,
            knobs=file.knobs,
        )
        self._thread = file.thread
        self._stepper = None if steps is None else Stepper(file, steps, self._hand_over)
        try:
            self._file = file
            lifecycle.add(self, needs_hooks=not file.is_disabled)
            while self._early_metadata:
                file.add_metadata(*self._early_metadata.popitem())
            if not file.is_disabled:
                self._watch_children(file, is_owner=is_owner)
            file.start(is_waiting=is_leader)
            if self._stepper is not None and invitation.steps is not None and not file.is_disabled:
                file.hold(self._stepper.count_optimizer_steps())
            if self._stepper is not None and is_leader:
                self._stepper.begin()
            if not file.is_disabled:
                self._on_open(file)
        except BaseException:  # Such as Ctrl-C.
            lifecycle.take(self)
            self._close_file(False)
            raise

    def _watch_children(self, file: ProcessFile, *, is_owner: bool) -> None:
        if self._invites_children or self._is_on_demand:
            file.hold(child_watch.watch_own_children(file.roster, self._folder_name()))
            if is_owner:
                file.hold(child_watch.watch_tree(os.getpid(), self._folder_name()))

    def _on_open(self, file: ProcessFile) -> None:
        """For what the layers above add to each process's file."""

    def _can_run_on_after(self, error: OSError) -> bool:
        was_removed = error.errno in (errno.ENOENT, errno.ESTALE) and self._folder is not None
        return was_removed or is_shortage(error)

    def _give_up(self, error: OSError, parents_file: ProcessFile | None = None) -> None:
        reason = f"cannot record into {self._folder}: {error.strerror or error}."
        warn(f"This process {reason} It runs on unrecorded.")
        inherited = None if parents_file is None else parents_file.roster
        roster.report_unrecorded(self._folder_name(), f"it {reason}", inherited)

    def _end(self, *, is_preempted: bool = False) -> bool:
        """Returns True to the one caller that ended it. The others wait until it is whole."""
        thread = threading.get_ident()
        if thread in self._stopping_threads:  # From a signal handler, or a source.
            return False
        is_ours = False
        try:
            self._stopping_threads.add(thread)
            deadline = time.monotonic() + _STOP_PATIENCE_SECONDS
            while not (is_ours := lifecycle.take(self)):
                if is_preempted or self._file is None or time.monotonic() > deadline:
                    return False
                if self._is_closing and self._stopping_threads == {thread}:
                    break  # An error cut the last stop short.
                time.sleep(0.001)  # Polled, since Ctrl-C can leave a threading.Event locked.
            self._close_file(is_preempted)
            return is_ours
        except BaseException:  # Ctrl-C must not leave it half stopped.
            if is_ours or (self._stopping_threads == {thread} and not self.active):
                self._close_file(False)
            raise
        finally:
            self._stopping_threads.discard(thread)

    def _is_being_changed_here(self) -> bool:
        is_here = threading.get_ident() in (self._starting_thread, *self._stopping_threads)
        return is_here or ((file := self._file) is not None and file.is_being_changed_here)

    def _close_file(self, is_preempted: bool) -> None:
        """May be repeated."""
        self._is_closing = True
        spans.end_spans_of_done_futures()
        if (file := self._file) is not None:
            if is_preempted:
                message = "The capture was stopped by someone else, with marey.captures.pop()."
                file.report("stopped_by_someone_else", message, is_warning=False)
            file.stop()
        lifecycle.release(self)
        self._file = None

    def _hand_over_last_cycle(self) -> None:
        if self._stepper is None and self._on_trace_ready is not None:
            self._on_trace_ready(self)
        elif self._stepper is not None and self._stepper.cycle_start_ns is not None:
            self._hand_over(self._stepper.cycle_start_ns)

    def _hand_over(self, cycle_start_ns: int) -> None:
        if self._on_trace_ready is not None:
            self._ready_window_ns = (cycle_start_ns, time.monotonic_ns())
            try:
                self._on_trace_ready(self)
            finally:
                self._ready_window_ns = None

    def _preempt(self) -> bool:
        has_ended = self._end(is_preempted=True)
        self._is_findable = False
        try:
            if has_ended:
                self._hand_over_last_cycle()
        except (Exception, SystemExit) as error:  # It is not the fault of whoever popped.
            pass_on_interruption(error)
            warn(f"on_trace_ready of a popped capture failed: {describe(error)}")
        return has_ended

    def _is_in_scope(self) -> bool:
        return self._options.scope == "process" or self._thread is threading.current_thread()

    def _is_findable_in(self, scope: str) -> bool:
        return self._is_findable and self._options.scope == scope and self._is_in_scope()

    def _take_step(self) -> None:
        try:
            if self._stepper is not None and self._is_in_scope():
                self._stepper.count_explicit_step()
        except BaseException:
            self._end()
            raise

    def _join(self, invitation: Invitation, parents_file: ProcessFile | None = None) -> None:
        """Record a child into its ancestor's capture. Only a forked one has `parents_file`."""
        is_forked = parents_file is not None
        if not is_forked and any(
            other._folder == invitation.folder for other in lifecycle.live_captures()
        ):
            return
        self._invitation = invitation
        self._was_started = True
        self._start_tickets.clear()
        if invitation.is_over() or not self._is_chosen(job.rank_to_choose_by(invitation.ranks)):
            if invitation.owner_path is None:  # Else its owner has stopped, and lists no more.
                roster.add(invitation.folder, "declined", os.getpid())
            return
        try:
            self._open(invitation, is_forked=is_forked)
        except OSError as error:
            self._give_up(error, parents_file)

    def _is_chosen(self, rank: int | None) -> bool:
        ranks = self._invitation and self._invitation.ranks
        return rank is None or not ranks or includes_rank(ranks, rank)

    def _leave_unless_chosen(self, rank: int) -> None:
        if not self._is_chosen(rank) and (file := self._file) is not None:
            self._end()
            file.withdraw()

    def _continue_in_child(self) -> None:
        parents_file, self._file = self._file, None
        self._forget_parent()
        if (invitation := self._invitation_for_children()) is not None:
            self._join(invitation, parents_file)
        if parents_file is not None:
            parents_file.stop()  # Last, so that shared hooks stay in place.
        if self._file is None:
            self._end()

    def _abandon_in_child(self) -> None:
        self._forget_parent()
        self._close_file(False)

    def _forget_parent(self) -> None:
        self._starting_thread, self._stopping_threads = None, set()
        self._stepper = self._on_trace_ready = None
        self._is_findable = False

    def _invitation_for_children(self) -> Invitation | None:
        is_disabled = (file := self._file) is not None and file.is_disabled
        return self._invitation if self._invites_children and not is_disabled else None

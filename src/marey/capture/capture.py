"""One period of recording, from start to stop."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import threading
from typing import TYPE_CHECKING, Self

from marey import _native
from marey.capture import folder, job, layout, lifecycle, spans
from marey.capture.children import Invitation
from marey.capture.notices import warn
from marey.capture.options import Options, includes_rank
from marey.capture.process_file import ProcessFile, SourceTypes

if TYPE_CHECKING:
    from pathlib import Path

_STOP_PATIENCE_SECONDS = 30


class Capture:
    def __init__(
        self, path: str | os.PathLike[str] | None, options: Options, source_types: SourceTypes
    ) -> None:
        self._folder = None if path is None else os.path.abspath(path)
        self._options = options
        self._source_types = source_types
        self._start_tickets = [True]  # Popped, so that only one of many threads can start it.
        self._was_started = False
        self._invitation: Invitation | None = None
        self._file: ProcessFile | None = None
        self._early_metadata: dict[str, object] = {}
        self._stopper: int | None = None
        self._stopped = threading.Event()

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
        try:
            self._start_tickets.pop()
        except IndexError:
            raise RuntimeError(
                "this capture has already been started. Call marey.profile() for a new one."
            ) from None
        try:
            self._claim_folder()
            self._open(Invitation(self._folder_name(), self._options), is_forked=False)
        except OSError as error:
            if not folder.is_disk_full(error):
                self._start_tickets.append(True)
                raise
            self._give_up(error)
        self._was_started = True
        return self

    def stop(self) -> None:
        """End recording. Stopping again, or from another thread, is harmless."""
        if not lifecycle.take(self):
            if self._stopper not in (None, threading.get_ident()):
                self._stopped.wait(_STOP_PATIENCE_SECONDS)  # So that the recording is whole.
            return
        self._stopper = threading.get_ident()
        try:
            spans.end_spans_of_done_futures(forget_others=not lifecycle.live_captures())
            if self._file is not None:
                self._file.stop()
        finally:
            self._file = None
            lifecycle.release(self)
            self._stopped.set()

    def add_metadata(self, key: str, value: object) -> None:
        """Store a value with the recording, replacing any earlier one of that key."""
        if not isinstance(key, str):
            raise TypeError(f"a metadata key must be a str, not {type(key).__name__}")
        if (file := self._file) is not None:
            file.add_metadata(key, value)
        elif not self._was_started:
            self._early_metadata[key] = value
        elif self._stopper is not None:
            warn(f"The metadata {key!r} is not stored, because its capture has stopped.")

    def _folder_name(self) -> str:
        if self._folder is None:
            program = sys.argv[0] if sys.argv else ""
            if program.endswith("__main__.py"):
                program = os.path.dirname(program)
            self._folder = folder.default_path(program, job.find_job())
        return self._folder

    def _claim_folder(self) -> None:
        name = self._folder_name()
        # Other ranks may share the folder, but two captures of one process would be mixed up.
        job_id = None if folder.has_own_file(name) else job.find_job()
        folder.claim(name, job_id, force=False, remedy="Delete it, or choose another path.")

    def _open(self, invitation: Invitation, *, is_forked: bool) -> None:
        if len(lifecycle.live_captures()) - is_forked >= _native.MAX_CAPTURES:
            raise OSError(errno.EBUSY, f"{_native.MAX_CAPTURES} captures are live. Stop one first")
        file = ProcessFile(
            invitation.folder,
            self._options,
            self._source_types,
            owner_path=invitation.owner_path,
            parent_file=invitation.parent_file,
            is_forked=is_forked,
        )
        file.on_rank = self._leave_unless_chosen
        is_owner = self._invitation is None
        self._invitation = invitation._replace(
            parent_file=file.name,
            owner_path=file.local_path if is_owner else invitation.owner_path,
        )
        self._file = file
        try:
            lifecycle.add(self)
            lifecycle.renew_invitations()
            while self._early_metadata:
                file.add_metadata(*self._early_metadata.popitem())
            file.start()
        except BaseException:  # Such as Ctrl-C.
            self.stop()
            raise

    def _give_up(self, error: OSError) -> None:
        reason = f"cannot record into {self._folder}: {error.strerror or error}."
        warn(f"This process {reason} It runs on unrecorded.")
        # On a full disk the file stays empty, which still tells the reader.
        name = layout.new_file_name().removesuffix(layout.FILE_SUFFIX) + layout.SKIPPED_SUFFIX
        with (
            contextlib.suppress(OSError),
            open(os.path.join(self._folder_name(), name), "wb") as file,
        ):
            file.write(f"it {reason}".encode(errors="replace"))

    def _join(self, invitation: Invitation, *, is_forked: bool = False) -> None:
        """Record a child process into its ancestor's capture. Never raises."""
        if not is_forked and any(
            other._folder == invitation.folder for other in lifecycle.live_captures()
        ):
            return
        self._invitation = invitation
        self._was_started = True
        self._start_tickets.clear()
        rank = job.rank_to_choose_by(invitation.ranks)
        is_over = invitation.owner_path is not None and layout.has_stopped(invitation.owner_path)
        if is_over or not self._is_chosen(rank):
            return
        try:
            self._open(invitation, is_forked=is_forked)
        except OSError as error:
            self._give_up(error)

    def _is_chosen(self, rank: int | None) -> bool:
        ranks = self._invitation and self._invitation.ranks
        return rank is None or not ranks or includes_rank(ranks, rank)

    def _leave_unless_chosen(self, rank: int) -> None:
        if not self._is_chosen(rank) and (file := self._file) is not None:
            self.stop()
            with contextlib.suppress(OSError):
                os.unlink(file.path)

    def _continue_in_child(self) -> None:
        parents_file, self._file = self._file, None
        self._stopped = threading.Event()
        if self._options.scope == "process" and self._invitation is not None:
            self._join(self._invitation, is_forked=True)
        if parents_file is not None:
            parents_file.stop()  # Last, so that shared hooks stay in place.
        if self._file is None:
            self.stop()

    def _invitation_for_children(self) -> Invitation | None:
        return self._invitation if self._options.scope == "process" else None

    def _has_owner_stopped(self) -> bool:
        return (file := self._file) is not None and file.recorder.owner_stopped()

    def _mark_stopped(self, is_stopped: bool) -> None:
        if (file := self._file) is not None:
            file.recorder.set_stopped(is_stopped)

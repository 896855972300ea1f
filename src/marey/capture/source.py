"""The interface between a capture and a producer of events."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from marey.capture.options import Options

if TYPE_CHECKING:
    from marey.capture.process_file import ProcessFile


class Source:
    """One capture's use of a source. Whatever a method raises becomes a health entry."""

    # The recorder's kinds of event that this source produces.
    event_kinds: ClassVar[int] = 0

    def __init__(self, options: Options) -> None:
        self.options = options

    def kinds(self) -> int:
        return self.event_kinds

    def why_unavailable(self) -> str | None:
        """Why it cannot record on this machine and what to do about it, or None."""
        return None

    def prepare(self) -> None:
        """Do slow work, before the capture's clock starts."""

    def start(self, file: ProcessFile) -> None:
        """Begin producing. `file` takes metadata and health entries, from any thread."""

    def stop(self, file: ProcessFile) -> None:
        """Leave no hook behind. Also called if `start` failed."""

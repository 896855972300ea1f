"""`marey.listen` and `marey.dump`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from marey import captures
from marey.base.messages import warn
from marey.control import listening
from marey.monitor import dumps
from marey.storage.staging import private_folder

if TYPE_CHECKING:
    from pathlib import Path


def _preempt() -> object:
    return captures.pop("process")


def listen() -> None:
    """Accept `marey attach`, here and in child processes. It is the same as MAREY_LISTEN=1.

    Calling it again is harmless. If no socket can be made, it warns and the program runs on.
    """
    os.environ.setdefault(listening.VARIABLE, "1")
    try:
        listening.listen(_preempt)
    except OSError as error:
        warn(f"This process cannot listen: {error.strerror or error}.")


def listen_for_visitor(base: str) -> None:
    """`marey attach` has a process call this, with the folder in which it will look."""
    listening.listen(_preempt, private_folder(base))


def dump(path: str | os.PathLike[str], *, force: bool = False) -> Path:
    """Copy this process's flight recorder into a new recording, while it goes on recording.

    With no ring, it copies the oldest live capture. Raises RuntimeError if there is none, and
    OSError if the path is taken or cannot be written.
    """
    from pathlib import Path

    folder = os.path.abspath(path)
    dumps.dump_own(folder, force=force)
    return Path(folder)

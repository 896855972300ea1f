"""Makes a cycle's temporary folder, and deletes it once nothing can read it any more."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import stat
import tempfile
import time
import weakref

from marey._profile import Capture
from marey.base.messages import pass_on_interruption
from marey.storage import layout

_PREFIX = "marey-profile-"
_ABANDONED_SECONDS = 24 * 3600  # Until then, a killed job's profile can be read.

_folders: dict[weakref.ref[object], tuple[Capture, str, int]] = {}


def make_folder() -> str:
    _delete_abandoned(tempfile.gettempdir())
    return tempfile.mkdtemp(prefix=f"{_PREFIX}{layout.host_name()}-{os.getpid()}-")


@functools.cache
def _delete_abandoned(base: str) -> None:
    """Those of this user's processes on this host that were killed, or left by `os._exit`."""
    pattern = re.compile(rf"{_PREFIX}{re.escape(layout.host_name())}-(\d+)-\w+")
    try:
        names = os.listdir(base)
    except OSError as error:
        pass_on_interruption(error)
        return
    for match in filter(None, map(pattern.fullmatch, names)):
        folder = os.path.join(base, match[0])
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if not os.path.exists(f"/proc/{match[1]}") and _is_own_and_old(folder):
                _remove(folder)


def _is_own_and_old(folder: str) -> bool:
    found = os.lstat(folder)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        return False
    files = [os.path.join(folder, name) for name in os.listdir(folder)]
    changed = max(os.lstat(each).st_mtime for each in (folder, *files))
    return time.time() - changed > _ABANDONED_SECONDS and not any(map(layout.is_live, files))


def delete_with(owner: object, capture: Capture, folder: str) -> None:
    _folders[weakref.ref(owner, _delete)] = (capture, folder, os.getpid())


def _delete(owner: weakref.ref[object]) -> None:
    """Calls no Python outside marey, since it often runs while the next profile records calls."""
    if (entry := _folders.pop(owner, None)) is None:
        return
    capture, folder, pid = entry
    if pid != os.getpid():  # A forked worker inherits the entry, but does not own the folder.
        return
    if capture.active:
        capture.stop()
    _remove(folder)


def _remove(folder: str) -> None:
    try:
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        os.rmdir(folder)
    except OSError:
        return


class _DeleteAllWhenReleased:
    def __del__(self) -> None:
        for owner in list(_folders):
            _delete(owner)


# atexit lets go of its arguments after the last handler, and any handler may still read a profile.
atexit.register(id, _DeleteAllWhenReleased())

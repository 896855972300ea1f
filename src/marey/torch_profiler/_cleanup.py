"""Deletes a cycle's temporary folder once nothing can read it any more."""

from __future__ import annotations

import atexit
import os
import weakref

from marey._profile import Capture

_folders: dict[weakref.ref[object], tuple[Capture, str, int]] = {}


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
    try:
        for name in os.listdir(folder):
            os.unlink(f"{folder}/{name}")
        os.rmdir(folder)
    except OSError:
        return


@atexit.register
def _delete_all() -> None:
    for owner in list(_folders):
        _delete(owner)

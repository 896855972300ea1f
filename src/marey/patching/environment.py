"""Environment variables that marey sets while the program's threads may be reading them."""

from __future__ import annotations

import os
import posix

from marey import _native

# These could not be removed, because another thread may have been copying os.environ.
_emptied: set[str] = set()


def get_variable(name: str) -> str | None:
    value = os.environ.get(name)
    return None if not value and name in _emptied else value


def set_variable(name: str, value: str | None) -> None:
    """None removes it."""
    if value == os.environ.get(name) and name not in _emptied:
        return
    encoded = [os.fsencode(each) for each in (name, value) if each is not None]
    is_emptied = _native.set_variable(posix.environ, *encoded)  # The dictionary inside os.environ.
    _emptied.add(name) if is_emptied else _emptied.discard(name)

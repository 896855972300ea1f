"""The small library that NVTX and rocprofiler-sdk are told to load, through the environment."""

from __future__ import annotations

import functools
import os

from marey import _native

PATH = os.path.join(os.path.dirname(_native.__file__), "libmarey_hooks.so")


def is_ours(path: str) -> bool:
    """A parent process may have named the copy in another installation."""
    return os.path.basename(path) == os.path.basename(PATH)


@functools.cache
def connect(path: str) -> None:
    """Raises OSError."""
    _native.connect_hooks(os.fsencode(path))

"""Finds what other packages register for marey."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING

from marey.base.messages import describe, pass_on_interruption, warn
from marey.base.shortage import is_shortage

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint


@functools.lru_cache(maxsize=1)
def _any_mentions_marey(search_path: tuple[str, ...]) -> bool:
    """`importlib.metadata` would cost every recorded process tens of milliseconds."""
    for folder in search_path:
        try:
            names = os.listdir(folder or ".")
        except OSError as error:
            if is_shortage(error):
                raise
            continue
        for name in names:
            if name.endswith((".dist-info", ".egg-info")):
                try:
                    with open(os.path.join(folder, name, "entry_points.txt"), "rb") as file:
                        if b"[marey." in file.read():
                            return True
                except OSError:
                    continue
    return False


def find_plugins(group: str) -> dict[str, EntryPoint]:
    try:
        if not _any_mentions_marey(tuple(each for each in sys.path if isinstance(each, str))):
            return {}
        from importlib.metadata import entry_points

        return {entry.name: entry for entry in entry_points(group=group)}
    except Exception as error:
        pass_on_interruption(error)
        cause = (
            "they cannot be listed"
            if isinstance(error, OSError)
            else "a package has damaged entry points"
        )
        warn(f"Plug-ins are not loaded: {cause} ({describe(error)}).")
        return {}

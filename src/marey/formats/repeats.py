"""Finds the trace files that are there twice, as a copy or as x.json beside x.json.gz."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from marey.formats.chrome.text import TraceText
from marey.formats.registry import CHROME_READER, reader_of
from marey.trace.errors import TraceError

# Different traces nearly always differ this early, so few files are read twice.
_FRONT_BYTES = 1 << 16


def find_repeats(paths: Iterable[str]) -> dict[str, list[str]]:
    """For the first path of each content that several have, the other paths."""
    return {
        first: others
        for alike in _groups(paths, _FRONT_BYTES)
        for first, *others in _groups(alike, None)
        if not _is_numbered_series(first, others)
    }


def _is_numbered_series(first: str, others: list[str]) -> bool:
    """As worker0.json and worker1.json are, whose names alone say that they are two ranks."""
    is_series = len({re.sub(r"\d+", "0", path) for path in (first, *others)}) == 1
    return is_series and b'"distributedInfo"' not in next(_content(first), b"")


def _groups(paths: Iterable[str], size: int | None) -> list[list[str]]:
    """Of two or more paths whose first `size` bytes are the same, once they are unpacked."""
    by_digest: dict[bytes, list[str]] = {}
    for path in paths:
        try:
            by_digest.setdefault(_digest(path, size), []).append(path)
        except (TraceError, OSError):  # Whoever opens it will say why.
            continue
    return [group for group in by_digest.values() if len(group) > 1]


def _digest(path: str, size: int | None) -> bytes:
    digest = hashlib.sha256()
    for piece in _content(path):
        digest.update(piece[:size])
        if size is not None and (size := size - len(piece)) <= 0:
            break
    return digest.digest()


def _content(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        if reader_of(Path(path)) is not CHROME_READER:
            yield from iter(lambda: file.read(_FRONT_BYTES), b"")
        else:
            yield from TraceText(file, path)

"""What the registry knows of each format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from marey.trace.stream import EventStream, Process
from marey.trace.table import Table


class Target(NamedTuple):
    file: BinaryIO
    path: Path  # The name that the file gets once it is whole.
    as_trace: Callable[[Table], object]  # Makes the `marey.Trace` that a plug-in takes.


Write = Callable[[EventStream, Sequence[Process], Target], None]


class Reader(NamedTuple):
    recognises: Callable[[Path, bytes], bool]  # Takes the file and its first bytes.
    read: Callable[[Path, str], EventStream]  # Takes the file, and the name that the user gave.


class Writer(NamedTuple):
    suffixes: tuple[str, ...]  # In lower case, and with their dots.
    write: Write
    is_timeline: bool = False  # Its ranks share one axis of time, so their clocks are aligned.
    has_step_column: bool = False  # Inferred steps are written too.


class Format(NamedTuple):
    reader: Reader | None = None
    writer: Writer | None = None

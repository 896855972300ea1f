"""Reads one recording file's chunks, which may be damaged."""

from __future__ import annotations

import json
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from marey.storage.layout import ClockPair, Header

EVENTS, KEPT, CLOCK = 1, 2, 3

_CHUNK = struct.Struct("<4sHHQIIQqq")
_CHUNK_MAGIC = b"CHNK"
_RECORD = struct.Struct("<IIQ")
_THREAD, _BEGIN, _BEGIN_LOOSE, _END, _END_DETACHED = 1, 3, 4, 5, 6
_CLOCK, _NOTE, _ORIGIN, _PAUSE = 10, 11, 12, 15


class Chunk(NamedTuple):
    sequence: int
    offset: int
    kind: int
    size: int  # Of its committed records.
    opened: ClockPair
    sealed_ms: int | None  # Since the file started.


class _Record(NamedTuple):
    kind: int
    number: int
    value: int
    data: bytes


def _read_chunk_header(descriptor: int, offset: int, chunk_size: int) -> Chunk | None:
    data = os.pread(descriptor, _CHUNK.size, offset)
    if len(data) < _CHUNK.size:
        return None
    magic, kind, is_sealed, sequence, committed, sealed_ms, *opened = _CHUNK.unpack(data)
    if magic != _CHUNK_MAGIC or not _CHUNK.size <= committed <= chunk_size:
        return None
    size = committed - _CHUNK.size
    return Chunk(sequence, offset, kind, size, ClockPair(*opened), sealed_ms if is_sealed else None)


def list_chunks(descriptor: int, header: Header) -> list[Chunk]:
    """Oldest first."""
    offsets = range(header.chunk_size, os.fstat(descriptor).st_size, header.chunk_size)
    chunks = (_read_chunk_header(descriptor, offset, header.chunk_size) for offset in offsets)
    return sorted((chunk for chunk in chunks if chunk is not None), key=lambda chunk: chunk[:2])


def read_body(descriptor: int, chunk: Chunk) -> bytes:
    return os.pread(descriptor, chunk.size, chunk.offset + _CHUNK.size)


def read_kept(descriptor: int, listed: list[Chunk]) -> list[bytes]:
    return [read_body(descriptor, chunk) for chunk in listed if chunk.kind == KEPT]


def _records(body: bytes) -> Iterator[_Record]:
    offset = 0
    while offset + _RECORD.size <= len(body):
        head, number, value = _RECORD.unpack_from(body, offset)
        size = (head >> 8 & 0xFFF) * 8
        if size < _RECORD.size or offset + size > len(body):
            return
        yield _Record(head & 0xFF, number, value, body[offset : offset + size])
        offset += size


def parse_clock_pairs(body: bytes) -> Iterator[ClockPair]:
    for record in _records(body):
        if record.kind == _CLOCK and len(record.data) >= 32:
            yield ClockPair(record.value, *struct.unpack_from("<qq", record.data, _RECORD.size))


def parse_pause_marks(body: bytes) -> Iterator[tuple[int, bool]]:
    """The ticks of each, and whether a pause begins there."""
    return ((each.value, bool(each.number)) for each in _records(body) if each.kind == _PAUSE)


def parse_notes(kept_bodies: list[bytes]) -> dict[str, dict[str, Any]]:
    """The newest whole note of each section and key."""
    parts: dict[int, dict[int, bytes]] = {}
    for record in (record for body in kept_bodies for record in _records(body)):
        if record.kind == _NOTE:
            offset, total = record.value & 0xFFFFFFFF, record.value >> 32
            parts.setdefault(record.number, {})[offset] = record.data[_RECORD.size :][
                : total - offset
            ]
    notes: dict[str, dict[str, Any]] = {}
    for _, note in sorted(parts.items()):
        try:
            section, key, value = json.loads(b"".join(part for _, part in sorted(note.items())))
            notes.setdefault(str(section), {})[str(key)] = value
        except (ValueError, TypeError):  # The writer was killed in the middle of it.
            continue
    return notes


def parse_carried(
    kept_bodies: list[bytes], present: set[int], next_sequence: int
) -> tuple[bytes, int]:
    """Records rescued from overwritten chunks, as one body, and how many events they begin.

    `present` has the sequences of the chunks at hand, whose rescued copies would be doubles.
    Those from `next_sequence` on were written while the file was being copied.
    """
    halves: dict[tuple[int, int], dict[tuple[int, int], tuple[bool, bytes]]] = {}
    for body in kept_bodies:
        origin, serial, entry = None, 0, b""
        for record in _records(body):
            if record.kind == _ORIGIN:
                origin, entry = (record.value, record.number), b""
                continue
            if origin is None:
                continue
            entry += record.data
            if record.kind == _THREAD:
                serial = record.number
            elif _BEGIN <= record.kind <= _END_DETACHED:
                if record.kind == _END_DETACHED:
                    serial = int.from_bytes(record.data[16:20], "little")
                if origin[0] not in present and origin[0] < next_sequence:
                    event = halves.setdefault((serial, record.number), {})
                    event[origin] = (record.kind < _END, entry)
                origin = None
    # With both halves overwritten, the event lies wholly in the part that is gone.
    lone = sorted(half for event in halves.values() if len(event) == 1 for half in event.items())
    return b"".join(entry for _, (_, entry) in lone), sum(begins for _, (begins, _) in lone)

"""Turns a file's clock pairs into the points that convert its ticks to Unix time."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from marey.storage.layout import ClockPair, Header

# Closer pairs would turn their few nanoseconds of noise into errors of rate.
_CLOSEST_PAIRS_NS = 5_000_000
_SMALLEST_STEP_NS = 1_000_000
_FASTEST_TICKS_PER_NS, _SLOWEST_TICKS_PER_NS = 100, 1e-4


def unix_offset_ns(header: Header) -> int:
    """Fixed at the start, so that a later step of the wall clock distorts no duration."""
    return header.started.realtime_ns - header.started.monotonic_ns


def plausible_pairs(header: Header, pairs: Iterable[ClockPair]) -> list[ClockPair]:
    """In order, from the start, without those that are too close together or damaged."""
    kept = [header.started]
    ordered = sorted({*pairs, header.latest})
    for pair in ordered:
        ticks, elapsed_ns = pair.ticks - kept[-1].ticks, pair.monotonic_ns - kept[-1].monotonic_ns
        is_needed = pair == ordered[-1] and len(kept) == 1
        is_apart = elapsed_ns >= (1 if is_needed else _CLOSEST_PAIRS_NS)
        if is_apart and _SLOWEST_TICKS_PER_NS < ticks / elapsed_ns < _FASTEST_TICKS_PER_NS:
            kept.append(pair)
    return kept


def pack_points(header: Header, pairs: list[ClockPair]) -> bytes:
    points = [(pair.ticks, pair.monotonic_ns + unix_offset_ns(header)) for pair in pairs]
    if len(points) == 1:  # The process died before it wrote anything else.
        points.append((points[0][0] + 1, points[0][1] + 1))
    return b"".join(struct.pack("<QQ", ticks % 2**64, ns % 2**62) for ticks, ns in points)


def wall_clock_step_ns(header: Header, pairs: list[ClockPair]) -> int:
    """How far the wall clock was ever set away from where it started, or 0."""
    steps = (pair.realtime_ns - pair.monotonic_ns - unix_offset_ns(header) for pair in pairs)
    largest = max(steps, key=abs)
    return largest if abs(largest) >= _SMALLEST_STEP_NS else 0

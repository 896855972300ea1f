"""Reads Chrome trace JSON: Kineto's of every generation, and other tools'."""

from __future__ import annotations

import contextlib
import json
import queue
import re
import tempfile
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import polars as pl

from marey._chrome import Indexer
from marey.base.metadata_masking import mask_metadata
from marey.formats.argument_masking import mask_arguments
from marey.formats.chrome.batches import BatchMaker
from marey.formats.chrome.health import health_of
from marey.formats.chrome.samples import Samples
from marey.formats.chrome.text import Text
from marey.formats.chrome.tracks import Kind, Layout, Track
from marey.trace.errors import NotATraceError, TraceError
from marey.trace.missing_work import MissingWork
from marey.trace.stream import HealthEntry, Process, merge_metadata
from marey.trace.tracks import is_recorded

_ARGUMENTS_IN_MEMORY = 16 << 20
_FEED_SIZE = 1 << 20
_BASE_KEYS = ("baseTimeNanoseconds", "beginningOfTime")
# The indexer gives these at any size.
_SAMPLE_KEYS = ("samples", "stackFrames")
_LARGEST_METADATA = 1 << 20
_OTHER_JSON = {
    "rocprofiler-sdk-tool": "rocprofv3's own JSON. Convert it, or record with marey",
    "$schema": "JSON with a schema of its own, as speedscope's is",
    "nodes": "a graph or a sampled profile, as an execution trace or a .cpuprofile is",
    "cells": "a Jupyter notebook",
    "ph": "a run of events with no list around them. Put [ before the first",
    "traceEvents": "JSON whose traceEvents is no list",
}


class ChromeTrace:
    """Opening reads the whole file into a small index. Arguments wait in a temporary file."""

    def __init__(self, path: Path, source: str) -> None:
        self._indexer = Indexer()
        self._arguments = tempfile.SpooledTemporaryFile(_ARGUMENTS_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._arguments.close)
        self._reading = threading.Lock()
        damage = self._index(path, source)

        has_events, is_cut_off, tracks, labels, members = self._indexer.outline()
        if not has_events:
            raise _no_trace(source, [key for key, _ in members], is_cut_off or bool(damage))
        texts, unreadable_samples = dict(members), 0
        may_have_samples = "samples" in texts and "marey_version" not in texts
        if may_have_samples and (samples := _samples_in(texts, tracks)).are_samples:
            self._arguments.write(self._indexer.add_sampled_frames(list(samples.frames())))
            tracks, unreadable_samples = self._indexer.outline()[2], samples.unreadable
            texts = {
                key: text for key, text in texts.items() if key not in _SAMPLE_KEYS or not text
            }
        facts = _parse_members(texts)
        layout = Layout([Track(*each) for each in tracks], labels)
        counts = dict(self._indexer.link(layout.groups()))
        if not tracks and not labels and counts:
            raise NotATraceError(f"{source} is a JSON list, but of no trace events.")
        counts["empty"] = not any(track[-1] for track in tracks)
        counts["bad_sample"] = unreadable_samples
        counts["system_trace"] = bool(facts.get("systemTraceEvents"))
        cut = damage or ("it is cut off" if is_cut_off else "")
        left_out = [key for key in texts if key not in facts]
        self._health = health_of(counts, cut, left_out, facts.pop("marey_health", None))
        self._missing_work = MissingWork(self._health)

        base_ns = _base_ns(facts)
        self.processes = _describe(layout, facts, source)
        self._blocks: list[list[tuple[int, int, int]]] = [[] for _ in self.processes]
        self._settle_times(base_ns)
        self._numbers = {process: number for number, process in enumerate(self.processes)}
        self._maker = BatchMaker(layout, self._indexer.steps(), base_ns, "beginningOfTime" in facts)
        main = self.processes[layout.main]
        self.processes = sorted(self.processes, key=lambda each: (each.rank or 0, each is not main))
        self.metadata = merge_metadata(self.processes)

    def _index(self, path: Path, source: str) -> str:
        with path.open("rb") as file:
            text = Text(file, source)
            with contextlib.closing(_read_ahead(iter(text))) as pieces:
                try:
                    for piece in pieces:
                        self._arguments.write(self._indexer.feed(piece, False))
                    self._arguments.write(self._indexer.feed(b"", True))
                except TraceError:
                    raise
                except ValueError as error:
                    raise TraceError(f"{source} is refused: {error}, which is the limit.") from None
        return text.damage

    def _settle_times(self, base_ns: int) -> None:
        times: dict[int, list[int]] = {}
        for block, (offset, size, members) in enumerate(self._indexer.blocks()):
            for number, first_ns, last_ns in members:
                self._blocks[number].append((block, offset, size))
                times.setdefault(number, []).extend((first_ns + base_ns, last_ns + base_ns))
        for number, each in times.items():
            process = self.processes[number]
            process.start_ns, process.end_ns = min(each), max(each)
            process.recorded_ns = process.end_ns - process.start_ns

    def batches(self, process: Process) -> Iterator[pl.DataFrame]:
        batches = self._missing_work.watch(process, self._read)
        return batches if is_recorded(process) else map(mask_arguments, batches)

    def _read(self, process: Process) -> Iterator[pl.DataFrame]:
        number = self._numbers[process]
        blocks = self._blocks[number]
        # Fresh memory for each block would cost more than reading it.
        room = memoryview(bytearray(max((size for _, _, size in blocks), default=0)))
        for block, offset, size in blocks:
            with self._reading:
                self._arguments.seek(offset)
                self._arguments.readinto(room[:size])
            columns = self._indexer.rows(block, number, room[:size])
            if columns is not None:
                yield self._maker.make(columns, process, number)

    def health(self) -> list[HealthEntry]:
        return self._health + self._missing_work.health()


def _read_ahead(pieces: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Unpacks on another thread, while this one parses."""
    ready: queue.Queue[bytes | BaseException | None] = queue.Queue(4)
    is_wanted = True

    def fill() -> None:
        try:
            gathered, size = [], 0
            for piece in pieces:
                gathered.append(piece)
                if (size := size + len(piece)) >= _FEED_SIZE:
                    ready.put(b"".join(gathered))
                    gathered, size = [], 0
                if not is_wanted:
                    return
            ready.put(b"".join(gathered))
            ready.put(None)
        except BaseException as error:
            ready.put(error)

    threading.Thread(target=fill, name="marey-unpack", daemon=True).start()
    try:
        while isinstance(item := ready.get(), bytes):
            yield item
        if item is not None:
            raise item
    finally:
        is_wanted = False
        while not ready.empty():
            ready.get()


def _samples_in(texts: dict[str, str], tracks: Iterable[Sequence[Any]]) -> Samples:
    pids = {tid: pid for pid, tid, kind, *_ in tracks if kind == Kind.THREAD}
    return Samples(texts["samples"], texts.get("stackFrames", ""), pids)


def _parse_members(texts: dict[str, str]) -> dict[str, Any]:
    facts = {}
    for key, text in texts.items():
        if len(text) > _LARGEST_METADATA:
            continue
        # A double cannot hold such a time to the nanosecond.
        parse_float = str if key in _BASE_KEYS else _finite_or_text
        with contextlib.suppress(ValueError, RecursionError):
            facts[key] = json.loads(text, parse_float=parse_float)
    return facts


def _finite_or_text(text: str) -> float | str:
    return number if abs(number := float(text)) < float("inf") else text


def _no_trace(source: str, keys: list[str], is_cut_off: bool) -> TraceError:
    kind = next((_OTHER_JSON[key] for key in keys if key in _OTHER_JSON), None)
    if kind is None and is_cut_off and (not keys or "schemaVersion" in keys):
        return TraceError(f"{source} is cut off or damaged before its first event. Get it again.")
    listed = ", ".join(key[:40] for key in keys[:4]) or "nothing"
    kind = kind or f"JSON of another kind, which has {listed}"
    return NotATraceError(f"{source} is {kind}. A trace has a list named traceEvents.")


def _whole_number(value: object) -> int | None:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,19}(\.[0-9]{0,30})?([eE]\+?[0-9]{1,2})?", text):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) and number < 2**62 else None


def _base_ns(facts: dict[str, Any]) -> int:
    """Kineto's times count from one, and clang's from the other."""
    base_ns = _whole_number(facts.pop("baseTimeNanoseconds", None))
    return base_ns or min(1000 * (_whole_number(facts.get("beginningOfTime")) or 0), 2**62)


def _describe(layout: Layout, facts: dict[str, Any], source: str) -> list[Process]:
    has_ranks = isinstance(facts.get("distributedInfo"), dict)
    distributed = mask_metadata(facts.pop("distributedInfo")) if has_ranks else {}
    for key in ("schemaVersion", "displayTimeUnit", "traceName"):
        facts.pop(key, None)
    # A trace's metadata has a `processes` of its own, which our exports repeat.
    if (own := facts.pop("processes", None)) is not None and "marey_version" not in facts:
        facts["user_processes"] = own
    if layout.other_labels:
        facts.setdefault("metadata_events", layout.other_labels)
    facts = mask_metadata(facts)
    processes = []
    for number, pid in enumerate(layout.host_pids):
        name, rank = layout.name_of(pid), _whole_number(distributed.get("rank"))
        if "marey_version" in facts and (titled := re.fullmatch(r"rank (\d{1,9}): (.*)", name)):
            rank, name = int(titled[1]), titled[2]
        host = re.search(r" \(pid \d+ on (.*)\)$", name) if "marey_version" in facts else None
        processes.append(
            Process(
                host=host[1] if host else str(facts.get("host_name") or ""),
                pid=layout.pid_of(pid),
                program=name or Path(source).name,
                start_ns=0,
                metadata={**facts, **distributed, **({} if rank is None else {"rank": rank})},
                rank=rank,
                source=source,
                thread_names=layout.thread_names[number],
            )
        )
    return processes

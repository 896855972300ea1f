"""Writes Chrome trace JSON in the dialect of PyTorch's Kineto."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import polars as pl

from marey._decoder import write_rows
from marey.trace.stream import SAMPLE_LANE, STEP_LANE, EventStream, Process

# Above any id that Linux gives out.
_FIRST_INVENTED_ID = 5_000_000
_RESERVED_KEYS = frozenset(
    {
        "baseTimeNanoseconds",
        "deviceProperties",
        "displayTimeUnit",
        "marey_health",
        "schemaVersion",
        "traceEvents",
        "traceName",
    }
)


def write_kineto_json(
    stream: EventStream, processes: Sequence[Process], file: BinaryIO, *, trace_name: str
) -> None:
    # Near the start, so that a reader's doubles keep every nanosecond. All ranks share it.
    base_ns = (min((each.start_ns for each in stream.processes), default=0) // 10**9) * 10**9
    file.write(_for_perfetto(_opening(stream, processes, base_ns).encode()))
    writer = _EventWriter(file, base_ns)
    for index, process in enumerate(processes):
        writer.write_process(stream, process, index)
    end_ns = max((process.end_ns for process in processes), default=base_ns)
    last = {"name": "Record Window End", "ph": "i", "s": "g", "pid": "", "tid": ""}
    closing = f"{_compact({**last, 'ts': (end_ns - base_ns) / 1000})}\n],\n"
    closing += (
        f'"marey_health": {_compact(stream.health())},\n"traceName": {_compact(trace_name)}\n}}\n'
    )
    file.write(_for_perfetto(closing.encode()))


def _for_perfetto(text: bytes) -> bytes:
    """Perfetto misses the end of a string that ends in a backslash, unless that is spelled out."""
    if b"\\" not in text:
        return text
    return re.sub(rb'(\\\\)(?=")|\\.', lambda match: b"\\u005c" if match[1] else match[0], text)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _opening(stream: EventStream, processes: Sequence[Process], base_ns: int) -> str:
    is_whole = len(processes) == len(stream.processes)
    metadata: dict[str, Any] = {} if not is_whole else dict(stream.metadata)
    for process in () if is_whole else reversed(processes):
        metadata.update(process.metadata)
    ranked = [process for process in processes if process.rank is not None]
    lines = ['"schemaVersion": 1', '"deviceProperties": []']
    if len({process.rank for process in ranked}) == 1:
        facts = {key: ranked[0].metadata.get(key) for key in ("backend", "rank", "world_size")}
        facts["rank"] = ranked[0].rank
        # Readers search the text for the first `"rank": `, space included. No other has the space.
        known = {key: value for key, value in facts.items() if value is not None}
        lines.append(f'"distributedInfo": {json.dumps(known)}')
    for key, value in metadata.items():
        safe_key = f"user_{key}" if key in _RESERVED_KEYS or key == "distributedInfo" else key
        lines.append(f"{_compact(safe_key)}:{_compact(value)}")
    lines += ['"displayTimeUnit": "ms"', f'"baseTimeNanoseconds": {base_ns}', '"traceEvents": [\n']
    return "{\n" + ",\n".join(lines)


# In a template, <column:format> stands for a cell. native/decoder/row_writer.h lists the formats.
_CELL = re.compile(r"<(\w+):(\w)>")
_NAMED = '{"name":<name:s>,"cat":<category:s>,'
_PLACE = '"pid":<pid:i>,"tid":<track:i>,"ts":<since_base:u>'
_SLICE = _NAMED + '"ph":"X",' + _PLACE + ',"dur":<duration_ns:u>'
_FINISHED = _SLICE + ',"args":{"External id":<number:i><args:m>}}'
_UNFINISHED = _SLICE + ',"args":{"External id":<number:i>,"finished":false<args:m>}}'
_COUNTER = _NAMED + '"ph":"C",' + _PLACE + ',"args":<args:r>}'
_INSTANT = _NAMED + '"ph":"i","s":"t",' + _PLACE + ',"args":<args:r>}'


def _flow(kind: str, phase: str) -> str:
    binding = ',"bp":"e"' if phase == "f" else ""
    return f'{{"name":"{kind}","cat":"{kind}","ph":"{phase}"{binding},"id":<number:i>,{_PLACE}}}'


class _EventWriter:
    def __init__(self, file: BinaryIO, base_ns: int) -> None:
        self._file = file
        self._base_ns = base_ns
        self._next_invented_id = _FIRST_INVENTED_ID
        self._host_of_pid: dict[int, str] = {}

    def _invent_id(self) -> int:
        self._next_invented_id += 1
        return self._next_invented_id

    def write_process(self, stream: EventStream, process: Process, index: int) -> None:
        is_free = self._host_of_pid.setdefault(process.pid, process.host) == process.host
        pid = process.pid if is_free else self._invent_id()
        tracks: dict[tuple[int, int], int] = {}
        for batch in stream.batches(process):
            self._write_batch(self._place(batch, tracks), pid)
        self._write_labels(process, pid, index, tracks)

    def _place(self, batch: pl.DataFrame, tracks: dict[tuple[int, int], int]) -> pl.DataFrame:
        """Give each lane a thread id of its own, as `track`."""
        key = pl.col("tid") * 2**31 + pl.col("lane") + 2**30
        keys = batch.select(key.unique().sort()).to_series().to_list()
        ids = []
        for packed in keys:
            tid, lane = packed >> 31, packed % 2**31 - 2**30
            if (tid, lane) not in tracks:
                tracks[tid, lane] = tid if lane == 0 else self._invent_id()
            ids.append(tracks[tid, lane])
        return batch.with_columns(
            track=key.replace_strict(keys, ids, return_dtype=pl.Int64),
            since_base=(pl.col("start_ns") - self._base_ns).clip(0),
        )

    def _write_batch(self, batch: pl.DataFrame, pid: int) -> None:
        category = pl.col("category")
        events = batch.with_columns(pid=pl.lit(pid, pl.Int64), number=pl.col("id") + 1)
        if events["stream"].null_count() < events.height:
            events = events.with_columns(
                pid=pl.coalesce("device", "pid"), track=pl.coalesce("stream", "track")
            )
        # A viewer cannot draw a counter whose value is not a finite number.
        is_counter = (category == "counter") & ~pl.col("args").str.starts_with('{"value":"')
        is_instant = (category == "cpu_instant_event") | (category == "counter")
        is_sample = category == "python_sample"

        self._write(_UNFINISHED, events.lazy().filter(~pl.col("finished")).sort("id"))
        finished = events.lazy().filter("finished")
        self._write(_FINISHED, finished.filter(~is_instant, ~is_sample))
        # Sampled frames share their times, so only their order says which is outermost.
        self._write(_FINISHED, finished.filter(is_sample).sort("id"))
        self._write(_COUNTER, finished.filter(is_counter))
        self._write(_INSTANT, finished.filter(is_instant, ~is_counter))

        linked = (
            events.lazy()
            .filter(pl.col("flow_id").is_not_null())
            .with_columns(number=pl.col("flow_id") + 1)
        )
        self._write(_flow("fwdbwd", "s"), linked.filter(pl.col("flow_id") == pl.col("id")))
        self._write(_flow("fwdbwd", "f"), linked.filter(pl.col("flow_id") != pl.col("id")))

        # An arrow needs a slice to land on, so the ending thread gets one of no length.
        crossed = events.lazy().filter(pl.col("end_tid").is_not_null())
        landings = crossed.with_columns(
            name="end of " + pl.col("name"),
            category=pl.lit("span_end"),
            track="end_tid",
            since_base=pl.col("since_base") + pl.col("duration_ns"),
            duration_ns=pl.lit(0, pl.Int64),
        )
        self._write(_flow("cross_thread", "s"), crossed)
        self._write(_SLICE + "}", landings)
        self._write(_flow("cross_thread", "f"), landings)

    def _write(self, template: str, rows: pl.LazyFrame) -> None:
        parts = _CELL.split(template + ",\n")
        cells = rows.select(parts[1::3]).collect()
        if not cells.is_empty():
            write_rows(
                cells.__arrow_c_stream__(),
                parts[::3],
                "".join(parts[2::3]),
                lambda text: self._file.write(_for_perfetto(text)),
            )

    def _write_labels(
        self, process: Process, pid: int, index: int, tracks: dict[tuple[int, int], int]
    ) -> None:
        def label(kind: str, tid: int, **args: object) -> None:
            event = {"name": kind, "ph": "M", "ts": 0, "pid": pid, "tid": tid, "args": args}
            self._file.write(_for_perfetto(f"{_compact(event)},\n".encode()))

        rank = "" if process.rank is None else f"rank {process.rank}: "
        host = "" if pid == process.pid else f" (pid {process.pid} on {process.host})"
        label("process_name", 0, name=f"{rank}{process.program}{host}")
        label("process_labels", 0, labels="CPU")
        label("process_sort_index", 0, sort_index=index)
        for order, ((tid, lane), track) in enumerate(sorted(tracks.items())):
            name = process.thread_names.get(tid)
            kind = {0: "", SAMPLE_LANE: " samples", STEP_LANE: " steps"}.get(lane, f" lane {lane}")
            label("thread_name", track, name=f"thread {tid}{f' ({name})' if name else ''}{kind}")
            label("thread_sort_index", track, sort_index=order)

"""Writes Chrome trace JSON in the dialect of PyTorch's Kineto."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import polars as pl

from marey._decoder import write_rows
from marey.trace.stream import SAMPLE_LANE, STEP_LANE, WAIT_LANE, EventStream, Process

# Above any id that Linux gives out.
_FIRST_INVENTED_ID = 5_000_000
_WAIT_TRACKS = 1_000_000  # Kineto adds this to a stream's number for the row of its waits.
_DISTRIBUTED_KEYS = ("backend", "rank", "world_size", "nccl_version")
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
    has_devices = isinstance(metadata.get("deviceProperties"), list)
    devices = metadata.pop("deviceProperties") if has_devices else []
    lines = ['"schemaVersion": 1', f'"deviceProperties": {_compact(devices)}']
    if len({process.rank for process in ranked}) == 1:
        facts = {key: ranked[0].metadata.get(key) for key in _DISTRIBUTED_KEYS}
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
_UNLINKED = _SLICE + ',"args":<args:r>}'
_COUNTER = _NAMED + '"ph":"C",' + _PLACE + ',"args":<args:r>}'
_INSTANT = _NAMED + '"ph":"i","s":"t",' + _PLACE + ',"args":<args:r>}'


def _flow(kind: str, phase: str) -> str:
    binding = ',"bp":"e"' if phase == "f" else ""
    return f'{{"name":"{kind}","cat":"{kind}","ph":"{phase}"{binding},"id":<number:i>,{_PLACE}}}'


def _title_of(process: Process) -> str:
    return process.program if process.rank is None else f"rank {process.rank}: {process.program}"


class _Device(NamedTuple):
    pid: int
    tracks: dict[tuple[int, int], int]


class _EventWriter:
    def __init__(self, file: BinaryIO, base_ns: int) -> None:
        self._file = file
        self._base_ns = base_ns
        self._next_invented_id = _FIRST_INVENTED_ID
        self._owner_of_pid: dict[int, object] = {}
        self._gpu_process_count = 0

    def _invent_id(self) -> int:
        self._next_invented_id += 1
        return self._next_invented_id

    def _claim_pid(self, pid: int, owner: object) -> int:
        return pid if self._owner_of_pid.setdefault(pid, owner) == owner else self._invent_id()

    def write_process(self, stream: EventStream, process: Process, index: int) -> None:
        pid = self._claim_pid(process.pid, process.host)
        tracks: dict[tuple[int, int], int] = {}
        devices: dict[int, _Device] = {}
        for batch in stream.batches(process):
            batch = batch.with_columns(since_base=(pl.col("start_ns") - self._base_ns).clip(0))
            if batch["device"].null_count() < batch.height:
                on_devices = batch.filter(pl.col("device").is_not_null())
                self._write_device_rows(on_devices, devices, process)
                batch = batch.filter(pl.col("device").is_null())
            self._write_batch(self._place(batch, "tid", tracks), pid)
        self._write_labels(process, pid, index, tracks)
        for number, device in devices.items():
            self._write_device_labels(process, number, device)
        self._gpu_process_count += bool(devices)

    def _place(
        self, batch: pl.DataFrame, owner: str, tracks: dict[tuple[int, int], int]
    ) -> pl.DataFrame:
        """Give each lane of a thread or stream a thread id of its own, as `track`."""
        key = pl.col(owner) * 2**31 + pl.col("lane") + 2**30
        keys = batch.select(key.unique().sort()).to_series().to_list()
        ids = []
        for packed in keys:
            number, lane = packed >> 31, packed % 2**31 - 2**30
            if (number, lane) not in tracks:
                offset = {0: 0, WAIT_LANE: _WAIT_TRACKS}.get(lane)
                tracks[number, lane] = self._invent_id() if offset is None else number + offset
            ids.append(tracks[number, lane])
        return batch.with_columns(track=key.replace_strict(keys, ids, return_dtype=pl.Int64))

    def _write_device_rows(
        self, rows: pl.DataFrame, devices: dict[int, _Device], process: Process
    ) -> None:
        for (number,), part in rows.partition_by("device", as_dict=True).items():
            assert isinstance(number, int)
            if number not in devices:
                devices[number] = _Device(self._claim_pid(number, process), {})
            pid, tracks = devices[number]
            placed = self._place(part, "stream", tracks).with_columns(pid=pl.lit(pid, pl.Int64))
            self._write_gpu_events(placed, "f")

    def _write_gpu_events(self, rows: pl.DataFrame, phase: str) -> None:
        """Calls, or rows on a GPU. Both carry the id of the operator or span behind them."""
        absent = [name for name in ("external_id", "launch_ns") if name not in rows.columns]
        events = rows.lazy().with_columns(pl.lit(None, pl.Int64).alias(name) for name in absent)
        numbered = events.with_columns(number=pl.col("external_id") + 1)
        self._write(_FINISHED, numbered.filter(pl.col("number").is_not_null()))
        self._write(_UNLINKED, numbered.filter(pl.col("number").is_null()))
        # Each process counts its correlations from 1.
        flow_id = pl.col("correlation") + (self._gpu_process_count << 40)
        linked = events.drop_nulls(["launch_ns", "correlation"]).with_columns(number=flow_id)
        self._write(_flow("ac2g", phase), linked)

    def _write_batch(self, batch: pl.DataFrame, pid: int) -> None:
        category = pl.col("category")
        events = batch.with_columns(pid=pl.lit(pid, pl.Int64), number=pl.col("id") + 1)
        if events["correlation"].null_count() < events.height:
            is_call = pl.col("correlation").is_not_null()
            unfinished = pl.col("args").str.replace("{", '{"finished":false,', literal=True)
            args = pl.when("finished").then("args").otherwise(unfinished)
            self._write_gpu_events(events.filter(is_call).with_columns(args=args), "s")
            events = events.filter(~is_call)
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

    def _label(self, pid: int, kind: str, tid: int, **args: object) -> None:
        event = {"name": kind, "ph": "M", "ts": 0, "pid": pid, "tid": tid, "args": args}
        self._file.write(_for_perfetto(f"{_compact(event)},\n".encode()))

    def _write_device_labels(self, process: Process, number: int, device: _Device) -> None:
        label = functools.partial(self._label, device.pid)
        title = f"GPU {number}" if number >= 0 else "GPU tracing overhead"
        label("process_name", 0, name=f"{_title_of(process)}, {title}")
        label("process_labels", 0, labels=title)
        label("process_sort_index", 0, sort_index=_FIRST_INVENTED_ID + number)
        for order, ((stream, lane), track) in enumerate(sorted(device.tracks.items())):
            kind = "(sync)" if lane <= WAIT_LANE else f"lane {lane}" if lane else ""
            name = f"stream {stream} {kind}" if stream >= 0 else f"Device {number}"
            label("thread_name", track, name=name)
            label("thread_sort_index", track, sort_index=order)

    def _write_labels(
        self, process: Process, pid: int, index: int, tracks: dict[tuple[int, int], int]
    ) -> None:
        label = functools.partial(self._label, pid)
        host = "" if pid == process.pid else f" (pid {process.pid} on {process.host})"
        label("process_name", 0, name=_title_of(process) + host)
        label("process_labels", 0, labels="CPU")
        label("process_sort_index", 0, sort_index=index)
        for order, ((tid, lane), track) in enumerate(sorted(tracks.items())):
            name = process.thread_names.get(tid)
            kind = {0: "", SAMPLE_LANE: " samples", STEP_LANE: " steps"}.get(lane, f" lane {lane}")
            label("thread_name", track, name=f"thread {tid}{f' ({name})' if name else ''}{kind}")
            label("thread_sort_index", track, sort_index=order)

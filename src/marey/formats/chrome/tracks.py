"""Decides what each of a Chrome trace's rows is: which process's, and which thread or stream."""

from __future__ import annotations

import contextlib
import enum
import itertools
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from marey.base.masking import mask_text
from marey.trace.stream import SAMPLE_LANE, STEP_LANE, WAIT_LANE
from marey.trace.tracks import ASYNC_LANES, FIRST_INVENTED_ID, IDS_FOR_NAMES

# Kineto's rows for its own marks.
_PROFILER_PIDS = ("Spans", "Traces", "")
_DEVICE_COUNTERS = re.compile(r"GPU \d+ Counters")


class Kind(enum.IntEnum):
    """native/read/chrome/index.h has the same numbers."""

    THREAD = 0
    ASYNC = 1
    STEPS = 2
    DEVICE = 3
    WAITS = 4
    PROFILER = 5
    SAMPLES = 6


_HOST_KINDS = (Kind.THREAD, Kind.ASYNC, Kind.STEPS, Kind.SAMPLES)
_LANES = {Kind.STEPS: STEP_LANE, Kind.ASYNC: ASYNC_LANES, Kind.SAMPLES: SAMPLE_LANE}


class Track(NamedTuple):
    pid: str
    tid: str
    kind: int
    device: int | None
    stream: int | None
    events: int


class Place(NamedTuple):
    """Where a track's events go in the table. A lane is `lane` plus `lane_step` for each move."""

    process: int
    tid: int | None = None
    device: int | None = None
    stream: int | None = None
    lane: int = 0
    lane_step: int = 1
    category: str | None = None  # For events that have none.


class _Ids:
    """The file's own numbers where they fit, and otherwise invented ones."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._known = {text: number for text in texts if (number := _number(text)) is not None}
        taken = set(self._known.values())
        self._free = (each for each in itertools.count(IDS_FOR_NAMES.start) if each not in taken)

    def __getitem__(self, text: str) -> int:
        if text not in self._known:
            self._known[text] = next(self._free)
        return self._known[text]


def _number(text: str) -> int | None:
    match = re.fullmatch(r"\s*(-?[0-9]{1,19})(\.0*)?\s*", text)
    return int(match[1]) if match and abs(int(match[1])) < 2**63 else None


def _search(pattern: str, text: str) -> int | None:
    return int(match[1]) if (match := re.search(pattern, text)) else None


class Layout:
    def __init__(self, tracks: list[Track], labels: list[tuple[str, str, str, str]]) -> None:
        self._names: dict[tuple[str, str | None], str] = {}
        self.other_labels: dict[str, list[Any]] = {}  # Metadata events that name no row.
        for kind, pid, tid, text in labels:
            with contextlib.suppress(ValueError, KeyError, RecursionError):
                args = json.loads(text)
                if kind in ("process_name", "thread_name"):
                    key = (pid, tid if kind == "thread_name" else None)
                    self._names[key] = mask_text(str(args["name"] or ""))
                elif not kind.isupper():  # Such a name is an environment variable's.
                    place = {"pid": _number(pid), "tid": _number(tid)}
                    self.other_labels.setdefault(kind, []).append(place | args)
        self._pids = _Ids([track.pid for track in tracks])
        self._tids = _Ids([track.tid for track in tracks])

        sizes: Counter[str] = Counter()
        device_pids = {track.pid for track in tracks if self._is_on_device(track)}
        for track in tracks:
            is_host = track.kind in _HOST_KINDS and track.events > 0
            if is_host and not self._is_on_device(track):
                sizes[track.pid] += track.events
        # The largest is a process even if its pid is a device's number too, as in a container.
        largest = max(sizes, key=lambda pid: (pid not in _PROFILER_PIDS, sizes[pid]), default="0")
        with_events = {track.pid for track in tracks if track.kind != Kind.STEPS and track.events}
        with_events |= {pid for pid in sizes if self.name_of(pid).startswith("rank ")}
        guests = {*_PROFILER_PIDS, *device_pids, *filter(_DEVICE_COUNTERS.fullmatch, sizes)}
        hosts = {largest, *(pid for pid in sizes if pid in with_events and pid not in guests)}
        self.host_pids = sorted(hosts, key=lambda pid: self._pids[pid])
        self.main = self.host_pids.index(max(self.host_pids, key=lambda pid: sizes[pid]))
        self._process_of = {pid: index for index, pid in enumerate(self.host_pids)}
        self._by_name = {self.name_of(pid): index for pid, index in self._process_of.items()}
        self.thread_names: list[dict[int, str]] = [{} for _ in self.host_pids]
        self.places = [self._place(track) for track in tracks]

    def name_of(self, pid: str) -> str:
        return self._names.get((pid, None), "" if _number(pid) is not None else mask_text(pid))

    def pid_of(self, pid: str) -> int:
        return self._pids[pid]

    def _is_on_device(self, track: Track) -> bool:
        return track.kind in (Kind.DEVICE, Kind.WAITS) or self._xla_device(track) is not None

    def _xla_device(self, track: Track) -> int | None:
        """JAX and TensorFlow say by their rows' names what Kineto says by categories."""
        return _search(r"/device:GPU:(\d{1,9})\b", self.name_of(track.pid))

    def _place(self, track: Track) -> Place:
        name = self._names.get((track.pid, track.tid), "")
        if self._is_on_device(track):
            return self._place_on_device(track, name)
        process = self._process_of.get(track.pid, self.main)
        is_own = track.pid in self._process_of or _number(track.tid) is not None
        tid = self._tids[track.tid if is_own else f"{track.pid}/{track.tid}"]
        lane = _LANES.get(Kind(track.kind), 0)
        if exported := re.fullmatch(
            r"thread (-?\d{1,18})(?: \((.*)\))?( samples| steps| lane \d{1,9})?", name
        ):
            name, extra = exported[2] or "", (exported[3] or "").split()
            # Our own export invents a thread for each lane, and for an id that is too large.
            if extra or FIRST_INVENTED_ID < tid < IDS_FOR_NAMES.start:
                tid = int(exported[1])
            if extra:
                lane = {"samples": SAMPLE_LANE, "steps": STEP_LANE}.get(extra[0]) or int(extra[1])
        if name := name or ("" if _number(track.tid) is not None else mask_text(track.tid)):
            self.thread_names[process].setdefault(tid, name)
        return Place(process, tid, lane=lane, lane_step=int(lane >= 0))

    def _place_on_device(self, track: Track, name: str) -> Place:
        owner = self.name_of(track.pid).rpartition(", GPU")[0]
        process = self._by_name.get(owner, self.main) if owner else self.main
        if track.kind not in (Kind.DEVICE, Kind.WAITS):
            device, stream = self._xla_device(track), _search(r"#(\d{1,9})", name)
            if name.startswith("Stream #"):
                return Place(process, None, device, stream or 0, category="kernel")
            # XLA's other rows repeat the kernels' time under other names.
            lane = ASYNC_LANES * (1 + self._tids[track.tid] % 1000)
            return Place(process, None, device, stream or 0, lane, category="gpu_user_annotation")
        # Annotations have no arguments, so only their row's ids or names say where they are.
        devices = (track.device, _search(r", GPU (\d{1,9})$", self.name_of(track.pid)))
        device = next((each for each in devices if each is not None), self._pids[track.pid])
        streams = (
            track.stream,
            *(_search(r"^stream (\d{1,9})\b", each) for each in (track.tid, name)),
        )
        stream = next((each for each in streams if each is not None), self._tids[track.tid])
        stream = -1 if stream == 2**32 - 1 else stream
        if track.kind == Kind.WAITS:
            return Place(process, None, device, stream, WAIT_LANE, -1)
        return Place(process, None, device, stream)

    def groups(self) -> list[tuple[int, int, bool]]:
        """For each track: the group in which its events nest, its process, and if on a device."""
        first_of: dict[Place, int] = {}
        return [
            (first_of.setdefault(place, index), place.process, place.device is not None)
            for index, place in enumerate(self.places)
        ]

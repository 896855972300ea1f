"""Turns a file's top-level `samples` and `stackFrames` into sampled frames."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal, DecimalException
from itertools import pairwise
from typing import Any, NamedTuple

_DEEPEST = 1000
_LONGEST_NAME = 1 << 17
_LATEST_NS = 2 * 10**18
_LONE_SAMPLE_NS = 1000
# A thread that goes unsampled for this many periods was not running.
_LONGEST_GAP_IN_PERIODS = 2

_Stack = tuple[tuple[str, str], ...]  # Each frame's name and category, outermost first.


class Frame(NamedTuple):
    """As the indexer takes it."""

    pid: str
    tid: str
    name: str
    args: str
    start_ns: int
    duration_ns: int


@dataclass
class _FrameRun:
    """The samples in a row that show one frame."""

    frame: tuple[str, str]
    start_ns: int
    end_ns: int = 0
    samples: int = 0


class Samples:
    """Each sample lasts until its thread's next one. Like ones in a row become one frame."""

    def __init__(self, samples_json: str, frames_json: str, pid_of_thread: dict[str, str]) -> None:
        samples, frames = _parse(samples_json), _parse(frames_json)
        self.are_samples = isinstance(samples, list) and any(
            isinstance(each, dict) and ("sf" in each or "stack" in each) for each in samples
        )
        self.unreadable = 0
        self._frames = frames if isinstance(frames, dict) else {}
        self._stacks: dict[str, _Stack] = {}
        self._threads: dict[tuple[str, str], list[tuple[int, _Stack]]] = {}
        pid_of_thread = {_id(tid): pid for tid, pid in pid_of_thread.items()}
        first_pid = next(iter(pid_of_thread.values()), "0")
        for sample in samples if self.are_samples else ():
            try:
                tid = _id(sample.get("tid", 0))
                pid = _text(sample.get("pid", pid_of_thread.get(tid, first_pid)))
                point = _time_ns(sample["ts"]), self._stack_of(sample)
            except (AttributeError, LookupError, TypeError, ValueError, DecimalException):
                self.unreadable += 1
            else:
                self._threads.setdefault((pid, tid), []).append(point)

    def _stack_of(self, sample: dict[str, Any]) -> _Stack:
        if "sf" in sample:
            return self._stack_from(_id(sample["sf"]))
        names = sample["stack"] if isinstance(sample.get("stack"), list) else [sample["name"]]
        return tuple((_text(name), "") for name in names[-_DEEPEST:])

    def _stack_from(self, leaf: str) -> _Stack:
        """A frame that the file does not describe goes by its id."""
        if leaf not in self._stacks:
            chain: dict[str, tuple[str, str]] = {}
            key: str | None = leaf
            while key is not None and key not in chain and len(chain) < _DEEPEST:
                frame = self._frames.get(key, {})
                name = frame.get("name") or f"frame {key}"
                chain[key] = _text(name), _text(frame.get("category") or "")
                key = None if frame.get("parent") is None else _id(frame["parent"])
            self._stacks[leaf] = tuple(reversed(chain.values()))
        return self._stacks[leaf]

    def frames(self) -> Iterator[Frame]:
        """Outer ones come first, which decides between frames that have the same times."""
        for points in self._threads.values():
            points.sort(key=lambda point: point[0])
        gaps = [
            later - earlier
            for points in self._threads.values()
            for (earlier, _), (later, _) in pairwise(points)
            if later > earlier
        ]
        period_ns = statistics.median_low(gaps or [_LONE_SAMPLE_NS])
        for (pid, tid), points in self._threads.items():
            for run in _runs(points, period_ns):
                name, category = run.frame
                args = {"samples": run.samples} | ({"category": category} if category else {})
                text = json.dumps(args, separators=(",", ":"))
                yield Frame(pid, tid, name, text, run.start_ns, run.end_ns - run.start_ns)


def _runs(points: list[tuple[int, _Stack]], period_ns: int) -> list[_FrameRun]:
    runs: list[_FrameRun] = []
    current: list[_FrameRun] = []
    next_times = [*(time_ns for time_ns, _ in points[1:]), None]
    for (time_ns, stack), next_ns in zip(points, next_times, strict=True):
        shared = 0
        for run, frame in zip(current, stack, strict=False):
            if run.frame != frame or run.end_ns != time_ns:
                break
            shared += 1
        current[shared:] = [_FrameRun(frame, time_ns) for frame in stack[shared:]]
        runs += current[shared:]
        if next_ns is None or next_ns - time_ns > _LONGEST_GAP_IN_PERIODS * period_ns:
            next_ns = time_ns + period_ns
        for run in current:
            run.end_ns = next_ns
            run.samples += 1
    return runs


def _parse(text: str) -> Any:
    try:
        return json.loads(text, parse_float=str, strict=False)  # A double would round the times.
    except (ValueError, RecursionError):
        return None


def _text(value: object) -> str:
    """JSON can spell a lone surrogate, which UTF-8 cannot."""
    return str(value)[:_LONGEST_NAME].encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _id(value: object) -> str:
    """1, 1.0 and "1" are the same id."""
    return _text(value).removesuffix(".0")


def _time_ns(microseconds: object) -> int:
    time_ns = Decimal(str(microseconds)) * 1000
    if not abs(time_ns) < _LATEST_NS:
        raise ValueError("the time is out of range")
    return round(time_ns)

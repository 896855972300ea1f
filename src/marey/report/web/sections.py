"""The data of each page but the timeline. A section with nothing to show has only `lack`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property

import polars as pl

from marey.analysis.engine.scale import HERE, Running
from marey.analysis.questions import facts, flame, question_named, step_grid
from marey.analysis.questions.breakdowns import BREAKDOWNS
from marey.analysis.questions.question import Answer, ask_each
from marey.analysis.summary import summarise_job
from marey.formats.opening import Job
from marey.report.terminal.summary import NOT_TIMED_ON_THE_HOST
from marey.report.web.kinds import kind_of
from marey.report.web.plain import Data, clipped, columns, records
from marey.report.web.room import Room
from marey.trace.stream import DEVICE_WORK

_QUESTIONS = {
    **{name: question_named(name) for name in ("steps", "memory", "stragglers")},
    **{name: breakdown.question for name, breakdown in BREAKDOWNS.items()},
    "flame": flame.QUESTION,
    "facts": facts.QUESTION,
    "sources": facts.SOURCES,
}
# The questions behind each section. Its links to the timeline need `sources`.
NEEDS = {
    "overview": (),
    "steps": ("steps", "facts", "sources"),
    **{name: (name,) for name in (*BREAKDOWNS, "flame")},
    "memory": ("memory", "sources"),
    "ranks": ("steps", "stragglers", "sources"),
}
_VALUES_OF_A_FACT = 8
_LIVE_AT_A_PEAK = 100


class Sections:
    """Reads the job when a section first needs it."""

    def __init__(self, find_job: Callable[[], Job], running: Running = HERE) -> None:
        self._find_job, self._running = find_job, running
        self._answers: dict[str, Answer] = {}

    @cached_property
    def job(self) -> Job:
        """Once it has been summarised, it knows which files were passed over."""
        return self._find_job()

    @cached_property
    def summary(self) -> Data:
        return summarise_job(self.job, running=self._running)

    def ask(self, names: Iterable[str] = _QUESTIONS) -> None:
        """In one reading, which is faster than one for each section."""
        if new := [name for name in names if name not in self._answers]:
            answers = ask_each([_QUESTIONS[name] for name in new], self._find_job(), self._running)
            self._answers.update(zip(new, answers, strict=True))

    @cached_property
    def ranks_in(self) -> dict[str, list[int]]:
        """Of each file or recording."""
        self.ask(["sources"])
        table = self._answers["sources"].table
        return {} if table is None else dict(table.group_by("path").agg("rank").iter_rows())

    def section(self, name: str, room: Room) -> Data:
        self.ask(NEEDS[name])
        answers = self._answers
        if name == "overview":
            return _overview(self.summary, room)
        if name == "steps":
            return {
                "steps": _shaped(answers["steps"], _bars, room),
                "facts": _shaped(answers["facts"], _facts, room),
            }
        if name == "ranks":
            return {
                "grid": _shaped(answers["steps"], _grid, room),
                "stragglers": _shaped(answers["stragglers"], first_rows, room),
            }
        if name in BREAKDOWNS:
            return _shaped(answers[name], lambda table, room: _breakdown(name, table, room), room)
        return _shaped(answers[name], _flame if name == "flame" else _memory, room)


def _shaped(answer: Answer, shape: Callable[[pl.DataFrame, Room], Data], room: Room) -> Data:
    if answer.table is None:
        return {"lack": answer.lack}
    return {**shape(answer.table, room), "note": answer.lack}


def first_rows(table: pl.DataFrame, room: Room) -> Data:
    return {"rows": records(table.head(room.rows), room.text), "count": table.height}


def _first(entries: list[Data], room: Room) -> Data:
    def short(value: object) -> object:
        return clipped(value, room.text) if isinstance(value, str) else value

    rows = [{key: short(value) for key, value in each.items()} for each in entries[: room.rows]]
    return {"rows": rows, "count": len(entries)}


def _by_self_time(top: list[Data]) -> list[Data]:
    """A thread that waits in the background would otherwise head the list."""
    busy = [
        each | {key: each[key] - each["background_wait_ns"] for key in ("self_ns", "total_ns")}
        for each in top
    ]
    return sorted(busy, key=lambda each: -each["self_ns"])


def _sampled(processes: list[Data], room: Room) -> Data:
    """Of the main process alone, since launchers and workers mostly wait."""
    main = min(processes, key=lambda it: (it["rank"] is None, it["is_worker"]), default=None)
    if main is None:
        return _first([], room)
    frames = [each for each in main["top"] if each["category"] == "python_sample"]
    return _first(_by_self_time(frames), room) | {"pid": main["pid"]}


def _overview(summary: Data, room: Room) -> Data:
    findings = [
        {
            **each,
            "start_ns": None,
            "at": None if each["start_ns"] is None else str(each["start_ns"]),
        }
        for each in summary["findings"]
    ]
    processes = [
        {key: each[key] for key in ("rank", "host", "pid", "program", "duration_ns", "events")}
        | {"steps": None, "median_ns": None}
        | ({"steps": steps["count"], **steps} if (steps := each["steps"]) else {})
        for each in summary["processes"]
    ]
    gpus = [{"rank": each["rank"], **each["gpu"]} for each in summary["ranks"] if each["gpu"]]
    host = [it for it in summary["top"] if it["category"] not in NOT_TIMED_ON_THE_HOST]
    device = [it for it in summary["top"] if it["category"] in DEVICE_WORK]
    return {
        "findings": _first(findings, room._replace(rows=len(findings))),
        "unchecked": summary["unchecked"],
        "health": _first(summary["health"], room),
        "processes": _first(processes, room),
        "gpus": _first(gpus, room),
        "host": _first(_by_self_time(host), room),
        "device": _first(_by_self_time(device), room),
        "sampled": _sampled(summary["processes"], room),
        "ranks": len(summary["ranks"]),
        "events": sum(each["events"] for each in processes),
        "duration_ns": max((each["duration_ns"] for each in summary["processes"]), default=0),
    }


def _bars(steps: pl.DataFrame, room: Room) -> Data:
    return {"bars": records(step_grid.bars(steps)), "ranks": steps["rank"].n_unique()}


def _grid(steps: pl.DataFrame, room: Room) -> Data:
    cells = step_grid.cells(steps, room.ranks)
    return {"cells": records(cells), "ranks": steps["rank"].n_unique()}


def _facts(table: pl.DataFrame, room: Room) -> Data:
    def listed(values: list[str]) -> str:
        more = len(values) - _VALUES_OF_A_FACT
        return ", ".join(values[:_VALUES_OF_A_FACT]) + f", and {more:,} more" * (more > 0)

    texts = pl.Series(map(listed, table["values"].to_list()), dtype=pl.String)
    return first_rows(table.with_columns(values=texts), room)


def _breakdown(name: str, table: pl.DataFrame, room: Room) -> Data:
    breakdown = BREAKDOWNS[name]
    names = breakdown.by(table, "name")
    numbers = names.head(room.rows).select("name").with_row_index("number")
    data = first_rows(names, room)
    for key in ("shape", "caller"):
        split = (
            breakdown.by(table, "name", key)
            .join(numbers, "name", maintain_order="left")
            .with_columns(name=key, of=pl.len().over("number"))
            .filter(pl.int_range(pl.len()).over("number") < room.splits)
        )
        for row in records(split.drop(key), room.text):
            own = data["rows"][row.pop("number")]
            own.setdefault(key, {"rows": [], "count": row.pop("of")})["rows"].append(row)
    return data


def _flame(nodes: pl.DataFrame, room: Room) -> Data:
    def shaped(graph: pl.DataFrame) -> Data:
        return columns(graph.drop("category"), room.text) | {
            "kind": list(map(kind_of, graph["name"], graph["category"])),
            "whole_ns": graph.filter(pl.col("parent").is_null())["total_ns"].sum(),
        }

    graphs = {each: flame.graph(nodes, each, room.flame_nodes) for each in flame.MEASURES}
    return {"graphs": {each: shaped(graph) for each, graph in graphs.items() if graph.height}}


def _memory(table: pl.DataFrame, room: Room) -> Data:
    keys = [name for name in ("rank", "source", "pid", "device") if name in table.columns]
    allocators = table.partition_by(keys)
    allocators.sort(key=lambda own: (own["device"][0] == "cpu", -own["bytes"].to_list()[0]))
    shown = []
    for own in allocators[: room.curves]:
        peak, curve = own.filter(kind="peak"), own.filter(kind="curve")
        live = own.filter(kind="live").select("name", "module", "bytes", "count")
        since_ns = pl.col("start_ns") - curve["start_ns"][0]
        shown.append(
            {
                "peak": records(peak.with_columns(time=since_ns), room.text)[0],
                "curve": columns(curve.select("bytes", "reserved_bytes", time=since_ns)),
                "live": first_rows(live, room._replace(rows=min(room.rows, _LIVE_AT_A_PEAK))),
            }
        )
    return {"rows": shown, "count": len(allocators)}

"""Whatever a program records comes back from each format that marey both writes and reads."""

import asyncio
import json
import tempfile
from collections import Counter
from pathlib import Path

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import only, rows, run_marey, write_script
from support.analysis import Kineto, training
from support.perfetto import import_cleanly
from support.spans import on_thread, record_spans

import marey
from marey.formats.opening import open_trace
from marey.trace.table import Table

pytestmark = [pytest.mark.one_python, pytest.mark.quick]

NAMES = st.text(max_size=12)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63 - 1)
    | st.floats(allow_nan=False, allow_infinity=False)
    | NAMES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)
ARGUMENTS = st.dictionaries(NAMES, VALUES, max_size=3)
ACTIONS = st.recursive(
    st.tuples(st.sampled_from(["mark", "leave open", "end elsewhere"]), NAMES, ARGUMENTS)
    | st.tuples(st.just("counter"), NAMES, st.integers(-1000, 1000))
    | st.just(("step",)),
    lambda inner: st.tuples(
        st.sampled_from(["span", "thread"]), NAMES, ARGUMENTS, st.lists(inner, max_size=4)
    ),
    max_leaves=8,
)


def perform(actions, done):
    """Adds the name and arguments of each span and mark to `done`."""
    for kind, *details in actions:
        match kind, details:
            case "step", _:
                marey.step()
            case "counter", (name, value):
                marey.counter(name, value)
            case "mark", (name, args):
                marey.mark(name, **args)
            case "leave open", (name, args):
                marey.span(name, **args).start()
            case "end elsewhere", (name, args):
                on_thread(marey.span(name, **args).start().end)
            case "span", (name, args, inner):
                with marey.span(name, **args):
                    perform(inner, done)
            case "thread", (name, args, inner):
                on_thread(perform, [("span", name, args, inner)], done)
        if kind not in ("step", "counter", "thread"):
            done.append((details[0], details[1]))


def described(trace, *columns):
    """Each event's values and arguments, without the markers and the arguments that marey adds."""
    is_marker = (pl.col("name") == "Record Window End") | (pl.col("category") == "span_end")
    events = trace.events.filter(~is_marker).select(*columns, "args")
    found = [(*values, json.loads(args)) for *values, args in events.rows()]
    for *_, args in found:
        for key in ("External id", "end_tid", "finished"):
            args.pop(key, None)
    return Counter(map(repr, found))


@settings(max_examples=30, deadline=None, database=None, derandomize=True)
@given(st.lists(ACTIONS, min_size=1, max_size=5))
def test_events_survive_recording_and_each_export(actions):
    done = []
    with tempfile.TemporaryDirectory() as folder:
        with record_spans(f"{folder}/out.marey") as capture:
            perform(actions, done)
        recorded = capture.trace()
        for suffix in ("parquet", "json"):
            recorded.export(f"{folder}/out.{suffix}")
        from_parquet, from_json = (
            marey.load(f"{folder}/out.{each}") for each in ("parquet", "json")
        )

    assert Counter(map(repr, done)) <= described(recorded, "name")
    assert from_parquet.events.equals(recorded.events)
    assert (from_parquet.health, from_parquet.metadata) == (recorded.health, recorded.metadata)
    columns = ["name", "category", "pid", "start_ns", "duration_ns", "self_ns", "finished", "step"]
    assert described(from_json, *columns) == described(recorded, *columns)
    assert from_json.health == recorded.health


def test_arguments_named_like_those_that_exports_add_survive():
    own = {"External id": 1, "external id": 2, "correlation": 3, "step_num": 4, "stream": 5}
    with record_spans() as capture:
        for value in (False, True, "soon", {"finished": False}):
            with marey.span("ended", finished=value, **own):
                marey.mark("mark", finished=value)
            marey.span("open", finished=value).start()
        marey.span("plain").start()
    recorded = capture.trace()

    def facts(trace):
        found = (row for name in ("ended", "mark", "open") for row in rows(trace, name))
        return [(it["name"], it["finished"], it["args"]["finished"]) for it in found]

    for number, output in enumerate(("out.json", "out.json.gz", "out/", "out.parquet")):
        recorded.export(output)
        again = marey.load(output)
        assert facts(again) == facts(recorded) and again.health == recorded.health
        assert all(own.items() <= row["args"].items() for row in rows(again, "ended"))
        assert not only(again, "plain")["finished"]
        again.export(f"{number}.json")
        assert facts(marey.load(f"{number}.json")) == facts(recorded)

    recorded.export("out.pftrace")
    query = """select name, extract_arg(arg_set_id, 'debug.finished'),
        extract_arg(arg_set_id, 'debug.marey_finished') as mark from slice
        where extract_arg(arg_set_id, 'debug.finished') = 'soon' order by name"""
    health = "select str_value from metadata where name like '%marey_health'"
    found, [(text,)] = import_cleanly("out.pftrace", query, health, slices=13)
    assert found == [("ended", "soon", None), ("mark", "soon", None), ("open", "soon", 0)]
    assert json.loads(text) == recorded.health


def test_crossing_events_keep_their_parents_and_self_times_in_json():
    trace = Kineto()
    trace.add("python_function", "outer", 0, 2000)
    trace.add("python_function", "enter", 1, 10)
    trace.add("user_annotation", "region", 5, 1000)
    trace.add("cpu_op", "aten::mm", 20, 900)
    trace.add("python_function", "exit", 1000, 10)
    trace.write("0.json")
    for number in range(2):
        marey.load(f"{number}.json").export(f"{number + 1}.json")
        again = marey.load(f"{number + 1}.json")
        assert only(again, "aten::mm")["parent_id"] == only(again, "region")["id"]
        columns = ("name", "self_ns", "lane")
        assert described(again, *columns) == described(marey.load("0.json"), *columns)


def test_self_times_of_tasks_and_crossing_spans_survive_json():
    async def task():
        with marey.span("task"), marey.span("inner"):
            await asyncio.sleep(0.001)

    async def tasks():
        await asyncio.gather(task(), task())

    with record_spans() as capture, marey.span("outer"):
        with marey.span("first"):
            crossing = marey.span("crossing").start()
            with marey.span("child"):
                pass
        asyncio.run(tasks())
        crossing.end()
    capture.trace().export("out.json")
    columns = ("name", "self_ns")
    assert described(marey.load("out.json"), *columns) == described(capture.trace(), *columns)


def facts_of_processes(path):
    processes = Table(open_trace([Path(path)])).processes
    names = ("host", "pid", "rank", "program", "windows", "recorded_ns", "overwritten_ns")
    return [
        [getattr(each, name) for name in (*names, "has_stopped", "is_worker")] for each in processes
    ]


def test_what_a_ring_overwrote_and_who_works_for_whom_survive_each_export():
    script = write_script("""
        import os, marey
        os.wait() if os.fork() else (marey.mark("child"), os._exit(0))
        for _ in range(300_000):
            with marey.span("work"):
                pass
    """)
    run_marey("run", "--ring", "2MB", "-o", "out.marey", script)
    recorded = facts_of_processes("out.marey")
    assert recorded[0][6] > 0 and recorded[1][-1]
    for output in ("out.json", "out.parquet"):
        run_marey("export", "out.marey", "-o", output)
        assert facts_of_processes(output) == recorded


@pytest.mark.parametrize("kept", ["titles", "data"])
def test_ranks_and_lanes_come_from_data_or_in_earlier_exports_from_titles(kept):
    for rank in (3, 5):
        trace = training(rank)
        trace.add("user_annotation", "crossing", 1030, 500)
        trace.write(f"job/{rank}.json")
    marey.load("job").export("out.json")
    document = json.loads(Path("out.json").read_text())
    for event in document["traceEvents"]:
        if event["name"] in ("marey_process", "marey_thread") and kept == "titles":
            event.clear()
        elif event["name"] in ("process_name", "thread_name") and kept == "data":
            event["args"]["name"] = "renamed"
    Path("edited.json").write_text(json.dumps(document))
    columns = ("name", "rank", "tid", "lane", "device", "stream", "step")
    assert described(marey.load("edited.json"), *columns) == described(marey.load("job"), *columns)

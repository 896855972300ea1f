"""Formats that another package registers under the entry point `marey.formats`."""

import json
import re
import sqlite3
from pathlib import Path

import polars as pl
import pytest
from support import REPOSITORY, health_counts, only, run_marey
from support.analysis import training

import marey
from marey import analyze
from marey.formats.columns import ColumnTrace
from marey.trace.table import Table

pytestmark = [pytest.mark.one_python, pytest.mark.quick]

ENTRY_POINTS = """
[marey.formats]
sqlite = documented_format
rows = other_formats:Rows
gone = no_such_module
"""
OTHER_FORMATS = """
import json

class Rows:
    def read(path):
        return json.loads(path.read_text())

    def write(trace, file):
        file.write(trace.events.select("name", "start_ns", "duration_ns").write_json().encode())
"""
EVENTS = [
    ("copy", "gpu_memcpy", 150, 20, None, 1, 9, 7, 4096),
    ("cudaMemcpyAsync", "cuda_runtime", 20, 5, 3, None, None, 7, None),
    ("ProfilerStep#1", "user_annotation", 0, 100, 3, None, None, None, None),
    ("ProfilerStep#2", "user_annotation", 100, 100, 3, None, None, None, None),
    ("aten::to", "cpu_op", 10, 30, 3, None, None, None, None),
    ("crossing", "user_annotation", 30, 30, 3, None, None, None, None),
]


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """The reader is the one that the docs show."""
    (info := Path("site/formats-1.0.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: formats\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    page = (REPOSITORY / "docs/formats.md").read_text()
    Path("site/documented_format.py").write_text(re.search(r"(?s)```python\n(.*?)```", page)[1])
    Path("site/other_formats.py").write_text(OTHER_FORMATS)
    monkeypatch.syspath_prepend(Path("site").absolute())
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))


def database(path):
    with sqlite3.connect(path) as connection:
        columns = "name, category, start_ns, duration_ns, tid, device, stream, correlation, bytes"
        connection.execute(f"create table events ({columns})")
        connection.executemany("insert into events values (?,?,?,?,?,?,?,?,?)", EVENTS)
    connection.close()
    return path


def test_a_reader_may_give_back_the_table_of_a_trace():
    events = marey.load(database("profile.db")).events
    events = events.with_columns(pl.col("self_ns") // 2)
    again = Table(ColumnTrace(events, {}, "again")).events
    assert again.drop("id", "parent_id").equals(events.drop("id", "parent_id"))


def test_a_reader_that_is_one_query_gets_parents_lanes_launches_and_steps():
    trace = marey.load(database("profile.db"))
    copy, call, operator = (only(trace, it) for it in ("copy", "cudaMemcpyAsync", "aten::to"))
    assert (copy["parent_id"], call["parent_id"]) == (call["id"], operator["id"])
    assert (copy["step"], copy["device"], copy["stream"], copy["args"]) == (
        1,
        1,
        9,
        {"bytes": 4096},
    )
    assert (operator["self_ns"], only(trace, "crossing")["lane"]) == (25, 1)
    assert analyze.copies("profile.db")["bytes"].item() == 4096
    summary = json.loads(run_marey("summary", "profile.db", "--json").stdout)
    assert (summary["ranks"][0]["gpu"]["events"], summary["health"]) == (1, [])


def test_a_format_is_written_and_read_by_its_suffix_beside_the_built_in_ones():
    result = run_marey("export", training().write("job/a.json"), "-o", "job/b.rows")
    assert "no_such_module is left out" in result.stderr
    counts = marey.load("job").events.group_by("rank").len()
    assert counts.height == 2 and counts["len"].n_unique() == 1
    refusal = run_marey("export", "job", "-o", "out.sqlite", status=2).stderr
    assert ".rows" in refusal and ".parquet" in refusal


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("not json", "JSONDecodeError"),
        ("[]", "no events"),
        ('[{"name": "a", "start_ns": 1}]', "duration_ns"),
        ('[{"name": "a", "start_ns": 1, "duration_ns": -1}]', "negative"),
        ('[{"name": "a", "start_ns": 1, "duration_ns": 1, "colour": 2}]', "colour"),
        ('[{"name": "a", "start_ns": 1, "duration_ns": 1, "args": "{oops"}]', "JSON object"),
    ],
)
def test_a_readers_fault_names_the_plug_in_and_spares_the_other_files(rows, words):
    training().write("job/a.json")
    Path("job/b.rows").write_text(rows)
    with pytest.raises(marey.TraceError, match=f"other_formats:Rows failed.*{words}"):
        marey.load("job/b.rows")
    assert health_counts(marey.load("job")) == {"file_unreadable": 1}


def test_columns_are_linked_as_the_same_events_in_json_are():
    [whole] = (table := marey.load(training().write())._table).processes
    from_json = pl.concat(table.batches(whole)).filter(pl.col("category") != "Trace")
    given = [
        "name",
        "category",
        "start_ns",
        "duration_ns",
        "tid",
        "device",
        "stream",
        "correlation",
    ]
    linked = Table(ColumnTrace(from_json.select(*given, "args"), {}, "columns"))
    found = ["id", "parent_id", "self_ns", "lane", "step", "launch_ns", "launcher", "external_id"]
    [from_columns] = linked.batches(linked.processes[0])
    assert from_columns.select(*given, *found).equals(from_json.select(*given, *found))

"""A Trace is of its files as they were at the load, though it may read them later."""

import gc
import gzip
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
from support import health_counts

import marey
from marey.formats import input_snapshot
from marey.operate import helper

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def as_in_a_program_without_polars(monkeypatch):
    monkeypatch.setattr(helper, "is_pool_running", lambda: False)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(input_snapshot, "_LARGEST_COPIED", 10)


def write(path, name, **keys):
    event = {"ph": "X", "name": name, "cat": "cpu_op", "ts": 1, "dur": 2, "pid": 1, "tid": 1}
    text = json.dumps({**keys, "traceEvents": [event]}).encode()
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(gzip.compress(text) if path.endswith(".gz") else text)


def record(path, name):
    with marey.profile(path, sources=[]):
        marey.mark(name)


def names(trace):
    """By way of the helper, and of this process."""
    in_summary = sorted(row["name"] for row in trace.summary()["top"])
    assert in_summary == sorted(trace.events["name"])
    return in_summary


@pytest.mark.parametrize("path", ["job/a.marey", "job/a.json", "job/a.json.gz"])
@pytest.mark.parametrize("afterwards", ["nothing", "deleted", "made again", "chdir"])
def test_a_trace_does_not_change_with_its_files(path, afterwards):
    make = record if path.endswith(".marey") else write
    make(path, "old")
    trace = marey.load(path)
    if afterwards == "chdir":
        os.chdir("job")
    elif afterwards != "nothing":
        shutil.rmtree("job")
    if afterwards in ("made again", "chdir"):
        make(path, "new")
    assert (names(trace), trace.health) == (["old"], [])
    assert [each.source for each in trace._table.processes] == [path]


def test_a_write_in_place_shows_neither_in_size_nor_in_time_and_still_changes_nothing():
    write("a.json", "old")
    written_ns = os.stat("a.json").st_mtime_ns
    trace = marey.load("a.json")
    write("a.json", "new")
    os.utime("a.json", ns=(written_ns, written_ns))
    assert names(trace) == ["old"]


@pytest.mark.parametrize(
    "paths", [["job/rank3", "job/rank5"], ["job"], ["job/rank5/a.json", "job/rank3/a.json"]]
)
def test_ranks_and_health_are_the_same_once_the_folder_is_gone(paths):
    write("job/rank3/a.json", "three")
    write("job/rank5/a.json", "five")
    expected, trace = marey.load(*paths).summary(), marey.load(*paths)
    shutil.rmtree("job")
    assert trace.summary() == expected
    assert dict(trace.events["name", "rank"].rows()) == {"three": 3, "five": 5}


def test_a_file_that_joins_the_folder_later_is_not_read():
    write("job/a.json", "a")
    trace = marey.load("job", "job/a.json", "./job/../job")
    write("job/b.json", "b")
    assert names(trace) == ["a"]


def test_a_live_recording_gives_the_same_figures_from_each_method():
    with marey.profile("out.marey", sources=[]) as capture:
        marey.mark("early")
        trace = capture.trace()
        marey.mark("late")
    shutil.rmtree("out.marey")
    record("other.marey", "other")
    marey.load("other.marey").summary()  # The helper lets go of the first trace.
    trace.export("out.json")
    assert names(trace) == ["early"]
    assert {"early", "late"} & set(names(marey.load("out.json"))) == {"early"}
    assert health_counts(trace) == {"still_recording": 1}
    assert repr(trace) == "<marey.Trace: 1 events, 1 processes>"


def test_a_large_file_is_held_open_for_as_long_as_its_trace_lives(large):
    write("a.json", "old")
    trace = marey.load("a.json")
    os.unlink("a.json")
    assert names(trace) == names(pickle.loads(pickle.dumps(trace))) == ["old"]

    def held():
        paths = (os.path.realpath(each) for each in Path("/proc/self/fd").iterdir())
        return [each for each in paths if each.startswith(os.path.abspath("a.json"))]

    assert len(held()) == 1
    del trace
    gc.collect()
    assert held() == []


def test_a_large_file_that_is_overwritten_before_it_is_read_is_an_error(large):
    write("a.json", "old")
    trace = marey.load("a.json")
    write("a.json", "another")
    for ask in (trace.summary, lambda: trace.events):
        with pytest.raises(marey.TraceError, match=r"a\.json was overwritten after marey\.load"):
            ask()


def test_many_large_files_take_few_descriptors(large):
    for rank in range(40):
        write(f"job/{rank}.json", str(rank))
    before = len(os.listdir("/proc/self/fd"))
    trace = marey.load(*Path("job").iterdir())
    assert len(os.listdir("/proc/self/fd")) == before
    shutil.rmtree("job")
    assert len(names(trace)) == 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"data": {"traceEvents": [{"ph": "X", "ts": 1, "pid": 1}]}}', "JSON of another kind"),
        ('[{"name": "Ada"}]', "of no trace events"),
        ('{"schemaVersion": 1, "devi', "cut off"),
        ("PAR1", "Parquet file that was cut off"),
        ("", "empty"),
    ],
)
def test_what_is_no_trace_is_refused_by_the_load_itself(text, message):
    Path("a.json").write_text(text)
    with pytest.raises(marey.TraceError, match=rf"^a\.json is .*{message}"):
        marey.load("a.json")


def test_a_recording_of_a_newer_format_is_refused_by_the_load_itself():
    record("out.marey", "a")
    [file] = Path("out.marey").glob("*.mrec")
    with file.open("r+b") as opened:
        opened.seek(8)
        opened.write(b"\x63")
    with pytest.raises(marey.TraceError, match="format version 99"):
        marey.load("out.marey")

"""Every trace has its versions, and anyone can add more at any time."""

import collections
import enum
import json
import os
import platform
import signal
import socket
import threading
from pathlib import Path

import numpy as np
import pytest
from support import health_counts, write_script
from support.processes import OUTPUT, record, record_itself

import marey
from marey.capture.source import Source
from marey.sources import _BUILT_IN

pytestmark = pytest.mark.quick


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no")


class Level(enum.IntEnum):
    HIGH = 3


def profile(**options):
    return marey.profile(OUTPUT, **{"sources": [], **options})


def test_every_process_has_the_versions_and_the_machine():
    trace = record("import os, numpy\nos.fork() and os.wait()")

    expected = {
        "marey_version": marey.__version__,
        "python_version": platform.python_version(),
        "numpy_version": np.__version__,
        "host_name": socket.gethostname(),
        "rank": 0,
        "world_size": 1,
    }
    parent, child = trace.metadata["processes"]
    for metadata in (trace.metadata, parent, child):
        assert {key: metadata[key] for key in expected} == expected
        assert platform.release() in metadata["os"]
        assert metadata["cpu"]
        assert metadata["clock_source"] in ("tsc", "system")
        assert "torch_version" not in metadata


def test_a_killed_run_has_the_frameworks_imported_before_and_after_the_start():
    write_script("__version__ = '1.2'", "jax.py")
    write_script("__version__ = '3.4'", "transformers.py")
    write_script("raise SystemExit('never imported by the program')", "tensorflow.py")

    trace = record_itself(
        """
        import os, jax, marey
        marey.profile("out.marey").start()
        import transformers
        os.kill(os.getpid(), 9)
        """,
        status=-signal.SIGKILL,
        env={"RANK": "3", "WORLD_SIZE": "8"},
    )

    keys = ("jax_version", "transformers_version", "tensorflow_version", "rank", "world_size")
    assert [trace.metadata.get(key) for key in keys] == ["1.2", "3.4", None, 3, 8]


@pytest.mark.torch
def test_the_torch_version_is_there_even_without_the_torch_source():
    import torch

    with profile() as capture:
        pass

    assert capture.trace().metadata["torch_version"] == torch.__version__


def test_metadata_can_be_added_before_and_during_but_not_after():
    capture = profile()
    capture.add_metadata("before", 1)
    capture.add_metadata("replaced", "old")
    with capture:
        capture.add_metadata("replaced", "new")
        with pytest.raises(TypeError, match="must be a str"):
            capture.add_metadata(5, "five")
    with pytest.warns(RuntimeWarning, match="stopped"):
        capture.add_metadata("after", 1)

    metadata = capture.trace().metadata
    assert [metadata.get(key) for key in ("before", "replaced", "after")] == [1, "new", None]


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ({"a": [1, (2.5, None)], 3: True}, {"a": [1, [2.5, None]], "3": True}),
        ('"\\\n\0\x1b é 日本 🐎', '"\\\n\0\x1b é 日本 🐎'),
        ("lone \ud800", "lone \ufffd"),
        ([float("nan"), float("-inf")], ["nan", "-inf"]),
        (2**80, str(2**80)),
        (Path("/data"), "/data"),
        (b"\xff", r"b'\xff'"),
        (Level.HIGH, 3),
        (collections.OrderedDict(a=1), {"a": 1}),
        ([np.float32(0.5), np.arange(2)], [0.5, [0, 1]]),
        ([Unprintable()], ["<Unprintable whose repr failed>"]),
        ("long" * 100_000, "long" * 100_000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_awkward_value_is_stored_and_exported(value, stored):
    with profile() as capture:
        capture.add_metadata('a "key"\n', value)

    trace = capture.trace()
    trace.export("trace.json")
    assert trace.metadata['a "key"\n'] == stored
    assert json.loads(Path("trace.json").read_text())['a "key"\n'] == stored


def test_a_value_that_contains_itself_is_stored():
    # In a process of its own, with limited time, in case the walk does not end.
    trace = record_itself("""
        import resource, marey
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        tree = {"name": "root", "children": []}
        tree["children"] += [{"parent": tree} for _ in range(5)]
        with marey.profile("out.marey", sources=[]) as capture:
            capture.add_metadata("tree", tree)
    """)

    assert trace.metadata["tree"]["name"] == "root"


@pytest.mark.parametrize(
    "key", ["traceEvents", "processes", "rank", "pid", "command", "distributedInfo", "options"]
)
def test_a_key_of_mareys_own_breaks_neither_summary_nor_export(key):
    with profile() as capture:
        capture.add_metadata(key, 1.5)
        marey.mark("ran")

    trace = capture.trace()
    trace.export("trace.json")
    exported = json.loads(Path("trace.json").read_text())
    assert "ran" in [event["name"] for event in exported["traceEvents"]]
    assert str(os.getpid()) in str(trace.summary())


def test_a_value_too_large_for_the_file_is_reported():
    with profile(ring="64KB") as capture:
        with pytest.warns(RuntimeWarning, match="did not fit"):
            capture.add_metadata("large", "x" * 100_000)
        capture.add_metadata("small", 1)

    trace = capture.trace()
    assert (trace.metadata.get("large"), trace.metadata["small"]) == (None, 1)
    assert health_counts(trace) == {"metadata_dropped": 1}


def test_many_threads_replace_values_without_filling_a_ring():
    def count(key):
        for number in range(1000):
            capture.add_metadata(key, number)
            marey.mark("tick")

    with profile(ring="128KB") as capture:
        threads = [threading.Thread(target=count, args=[key]) for key in "abcdefgh"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    trace = capture.trace()
    assert [trace.metadata[key] for key in "abcdefgh"] == [999] * 8
    assert trace.health == []


@pytest.mark.filterwarnings("ignore:The metadata")
def test_adding_metadata_while_another_thread_stops_never_raises():
    def add(capture):
        while capture.active:
            capture.add_metadata("key", list(range(200)))
            added.set()
        survivors.append(capture)

    survivors = []
    for number in range(20):
        added = threading.Event()
        with marey.profile(f"{number}.marey", sources=[]) as capture:
            thread = threading.Thread(target=add, args=[capture])
            thread.start()
            added.wait()
        thread.join()
        assert capture.trace().metadata["key"] == list(range(200))

    assert len(survivors) == 20


def test_a_source_adds_metadata_inside_start_and_stop_and_from_a_thread_it_waits_for(monkeypatch):
    def add(file, moment):
        file.add_metadata(moment, 1)
        thread = threading.Thread(target=file.add_metadata, args=[f"{moment} thread", 1])
        thread.start()
        thread.join()

    class Talkative(Source):
        def start(self, file):
            add(file, "start")

        def stop(self, file):
            add(file, "stop")

    monkeypatch.setitem(_BUILT_IN, "talkative", Talkative)

    with profile(sources=["talkative"]) as capture:
        pass

    assert {"start", "start thread", "stop", "stop thread"} <= set(capture.trace().metadata)


def test_a_value_whose_repr_adds_metadata_does_not_deadlock():
    class Chatty:
        def __repr__(self):
            capture.add_metadata("inner", 1)
            return "chatty"

    with profile() as capture:
        capture.add_metadata("outer", Chatty())

    metadata = capture.trace().metadata
    assert (metadata["inner"], metadata["outer"]) == (1, "chatty")

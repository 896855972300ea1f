"""What a source builds on: counters, and background workers."""

import ctypes
import os
from pathlib import Path

import pytest
from support import REPOSITORY, rows
from support.native_build import STAND_INS, build_library
from support.processes import OUTPUT, record_itself

import marey
from marey import _native
from marey.capture.source import Source
from marey.sources import _BUILT_IN

pytestmark = pytest.mark.quick


def counters(trace):
    return [(row["name"], row["args"]["value"]) for row in rows(trace, category="counter")]


def test_a_built_in_source_writes_counters_to_its_own_capture_unless_it_is_paused(monkeypatch):
    files = []

    class Gauge(Source):
        event_kinds = _native.COLLECTIONS

        def start(self, file):
            files.append(file)

    def write(value):
        files[0].recorder.record_counter(Gauge.event_kinds, "level", value)

    monkeypatch.setitem(_BUILT_IN, "gc", Gauge)
    capture, other = (marey.profile(path, sources=["gc"]) for path in (OUTPUT, "other.marey"))
    with capture, other:
        write(2**62 + 1)
        capture.pause("gc")
        write(2)
        capture.resume("gc")
        capture.pause("spans")
        write(0.5)
        with pytest.raises(TypeError):
            write(None)
    write(3)

    assert counters(capture.trace()) == [("level", 2**62 + 1), ("level", 0.5)]
    assert counters(other.trace()) == []


def test_a_native_source_writes_counters_without_the_gil():
    # The library is cached by its flags, so one of them changes when the headers do.
    headers = REPOSITORY / "native"
    changed = max(each.stat().st_mtime_ns for each in headers.glob("common/*.h"))
    flags = [f"-I{headers}", f"-DCHANGED={changed}"]
    library = build_library("libcounting.so", [STAND_INS / "counting_source.cpp"], flags=flags)
    write, api = ctypes.CDLL(os.fspath(library)).write_counters, _native.SOURCE_API_ADDRESS

    write(ctypes.c_void_p(api), 1)
    with marey.profile(OUTPUT, sources=[]) as capture:
        write(ctypes.c_void_p(api), 3)

    expected = [*(("bytes", 2**60 + number) for number in range(3)), ("load", 0.25)]
    assert counters(capture.trace()) == expected


def test_a_recording_of_the_first_release_keeps_its_counters():
    trace = marey.load(Path(REPOSITORY, "tests", "compatibility", "format-1.marey"))
    assert counters(trace) and all(isinstance(value, int | float) for _, value in counters(trace))


def test_each_worker_of_a_capture_runs_again_after_a_fork_and_finishes_at_the_stop():
    trace = record_itself("""
        import os, pathlib, marey
        from marey.sources.python import PythonSource

        start = PythonSource.start
        PythonSource.start = lambda source, file: (start(source, file), start(source, file))

        def samplers():
            names = [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]
            return names.count("marey-sampler\\n")

        def seen_by_both(capture):
            [path] = capture.path.glob(f"*-{os.getpid()}-*")
            frame = f"({seen_by_both.__code__.co_firstlineno}): seen_by_both".encode()
            while path.read_bytes().count(frame) < 2:
                pass
            assert samplers() == 2
            capture.stop()

        capture = marey.profile("out.marey", sources=["python"]).start()
        os.wait() if os.fork() else os._exit(0)
        seen_by_both(capture)
        assert samplers() == 0
    """)

    samples = [row for row in rows(trace, category="python_sample") if "seen_by" in row["name"]]
    assert len(samples) >= 2 and all(row["finished"] for row in samples)

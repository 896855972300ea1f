"""Whatever happens to the disk or the file, the program runs on and health tells of it."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import MAREY, health_counts, only, run, write_script
from support.processes import (
    OUTPUT,
    assert_newest_of,
    finish,
    hear,
    in_namespace,
    numbers_in,
    on_small_disk,
    process_files,
    record_itself,
    say,
    started_python,
    wait_for_heartbeats,
)

import marey

pytestmark = pytest.mark.one_python

MANY = 200_000
PRELUDE = f"""
import faulthandler, mmap, os, resource, sys, threading, marey
def flood(name="item", count={MANY}):
    for number in range(count):
        with marey.span(name, number=number):
            pass
def fill_disk():
    with open("disk/filler", "wb", buffering=0) as file:
        try:
            while file.write(bytes(4096)):
                pass
        except OSError:
            pass
"""
OBEDIENT = f"""{PRELUDE}
with marey.profile("out.marey", sources=[]) as capture:
    capture.add_metadata("lr", 0.5)
    for line in sys.stdin:
        exec(line)
        print()
"""


def do(process, statement):
    say(process, statement)
    hear(process)


def run_on_small_disk(body, **keywords):
    script = write_script(PRELUDE + body)
    return on_small_disk(
        MAREY, "run", "-o", f"disk/{OUTPUT}", "--sources=", "--max-size=1GB", script, **keywords
    )


@pytest.mark.parametrize(
    "body",
    ["flood()\nopen('disk/checkpoint', 'wb', buffering=0).write(bytes(1))", "fill_disk()\nflood()"],
    ids=["by the recording, which leaves room", "by the program"],
)
def test_on_a_filled_disk_the_newest_events_are_kept_and_the_loss_is_counted(body):
    result = run_on_small_disk(body)

    trace = marey.load(OUTPUT)
    numbers = numbers_in(trace, "item")
    assert_newest_of(numbers, MANY)
    assert health_counts(trace) == {"disk_full": MANY - len(numbers)}
    assert result.stderr.count("cannot grow") == 1


@pytest.mark.parametrize("size", [1 << 20, 4 << 20])
def test_a_file_that_cannot_grow_keeps_as_much_history_as_fits(size):
    trace = record_itself(f"""{PRELUDE}
resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))
with marey.profile("out.marey", sources=[]):
    flood()
""")

    bytes_per_item = 56
    assert len(numbers_in(trace, "item")) * bytes_per_item > size / 2


def test_a_child_that_starts_on_a_full_disk_runs_unrecorded():
    run_on_small_disk("""
fill_disk()
if os.fork() == 0:
    flood()
    os._exit(0)
assert os.wait()[1] == 0
assert os.system(f"{sys.executable} -W error -c pass") == 0
marey.mark("parent")
""")

    trace = marey.load(OUTPUT)
    assert only(trace, "parent")
    assert health_counts(trace) == {"process_not_recorded": 2}


def test_a_capture_that_starts_on_a_full_disk_only_warns():
    body = """
fill_disk()
with marey.profile("disk/out.marey") as capture:
    capture.add_metadata("lr", 0.5)
    flood()
"""

    result = on_small_disk(sys.executable, write_script(PRELUDE + body))

    assert result.stderr.count("No space left") == 1
    assert health_counts(marey.load(OUTPUT)) == {"process_not_recorded": 1}


def test_marey_run_runs_the_program_on_a_disk_that_is_already_full():
    script = write_script("print('ran')")
    fill_first = ["sh", "-c", 'cat /dev/zero > disk/filler; exec "$@"', "sh"]

    result = on_small_disk(*fill_first, MAREY, "run", "-o", f"disk/{OUTPUT}", script)

    assert result.stdout == "ran\n"
    assert health_counts(marey.load(OUTPUT)) == {"process_not_recorded": 1}


def test_a_read_only_output_is_refused_before_the_program_starts():
    Path("disk").mkdir()
    read_only = in_namespace("mount", "mount -t tmpfs -o ro tmpfs disk")

    result = run(*read_only, MAREY, "run", "-o", "disk", "--", "echo", "ran", status=1)

    [message] = result.stderr.splitlines()
    assert "Read-only" in message
    assert result.stdout == ""


def test_a_file_size_limit_never_signals_the_program():
    trace = record_itself(f"""{PRELUDE}
import signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
with marey.profile("out.marey", sources=[]):
    flood()
""")

    assert health_counts(trace) == {"disk_full": MANY - len(numbers_in(trace, "item"))}


@pytest.mark.parametrize("length", [0, 100, 100_000])
@pytest.mark.parametrize(
    ("flags", "setup"),
    [({}, ""), ({"PYTHONFAULTHANDLER": "1"}, ""), ({}, "faulthandler.enable()")],
    ids=["plain", "faulthandler before", "faulthandler after"],
)
def test_recording_goes_on_after_the_live_file_is_truncated(length, flags, setup):
    with started_python(OBEDIENT, env=flags) as process:
        do(process, setup)
        do(process, "flood('before', 20_000)")
        [path] = process_files()
        wait_for_heartbeats(path)
        os.truncate(path, length)
        do(process, "flood('during', 20_000)")
        wait_for_heartbeats(path, 3)
        do(process, "flood('after', 20_000)")
        errors = finish(process)

    trace = marey.load(OUTPUT)
    assert numbers_in(trace, "after") == list(range(20_000))
    assert health_counts(trace) == {"file_truncated": 60_000 - trace.events.height}
    assert trace.metadata["lr"] == 0.5
    assert len(errors.splitlines()) == 1


@pytest.mark.parametrize("setup", ["", "faulthandler.enable()"], ids=["plain", "faulthandler"])
def test_a_truncation_just_before_the_stop_is_survived_and_reported(setup):
    trace = record_itself(f"""{PRELUDE}
with marey.profile("out.marey", sources=[]) as capture:
    flood(count=100)
    [path] = capture.path.glob("*.mrec")
    {setup}
    os.truncate(path, 0)
    flood(count=100)
""")

    assert health_counts(trace) == {"file_truncated": 200 - trace.events.height}


def test_busy_threads_survive_repeated_truncation():
    with started_python(OBEDIENT) as process:
        do(process, "done = threading.Event()")
        do(process, "def spin(): [flood(count=500) for _ in iter(done.is_set, True)]")
        do(process, "threads = [threading.Thread(target=spin) for _ in range(3)]")
        do(process, "for thread in threads: thread.start()")
        [path] = process_files()
        for length in [0, 70_000, 4096, 300_001] * 4:
            os.truncate(path, length)
            wait_for_heartbeats(path, 1)
        do(process, "done.set(); [thread.join() for thread in threads]")
        finish(process)

    trace = marey.load(OUTPUT)
    assert set(trace.events["name"]) <= {"item"}
    assert "file_truncated" in health_counts(trace)


@pytest.mark.parametrize("setup", ["", "faulthandler.enable()"], ids=["plain", "faulthandler"])
def test_the_programs_own_bus_error_still_kills_it(setup):
    with started_python(OBEDIENT) as process:
        do(process, f"resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); {setup}")
        do(process, "file = open('own', 'w+b'); file.truncate(9)")
        do(process, "mapping = mmap.mmap(file.fileno(), 9); file.truncate(0)")
        wait_for_heartbeats(process_files()[0])
        say(process, "mapping[0]")
        errors = finish(process, -signal.SIGBUS)

    assert errors.count("Fatal Python error") == bool(setup)


def test_the_program_runs_on_when_its_recording_is_deleted():
    with started_python(OBEDIENT) as process:
        do(process, "flood(count=10)")
        shutil.rmtree(OUTPUT)
        do(process, "flood()")
        do(process, "os.fork() or os._exit(0); assert os.wait()[1] == 0")
        finish(process)


def test_a_program_that_closes_all_descriptors_is_recorded_and_keeps_its_own_files():
    trace = record_itself(f"""{PRELUDE}
with marey.profile("out.marey", sources=[]):
    os.closerange(3, 4096)
    own = [open(f"own-{{number}}", "wb") for number in range(300)]
    flood()
for file in own:
    file.write(b"mine")
    file.close()
""")

    assert numbers_in(trace, "item") == list(range(MANY))
    assert trace.health == []
    assert {path.read_bytes() for path in Path().glob("own-*")} == {b"mine"}

"""`marey dump` and `marey.dump()` copy a flight recorder, whatever state its process is in."""

import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import pytest
from support import health_counts, need, only, rows, run, run_marey, write_script
from support.processes import (
    OUTPUT,
    assert_newest_of,
    hear,
    in_namespace,
    numbers_in,
    process_files,
    say,
    started,
    started_python,
    started_under_marey,
    wait_until,
)

import marey
from marey.analysis.summary import summarise
from marey.formats.recording import Recording
from marey.storage import layout, runtime_folder

DUMP = "dump.marey"
MANY = 30_000
FLOOD = f"""
import ctypes, os, sys, threading, marey
def flood(count={MANY}):
    for number in range(count):
        with marey.span("item", number=number):
            pass
"""
WAITING = f"""{FLOOD}
with marey.profile(sys.argv[1], sources=[], ring="256KB"), marey.span("since the start"):
    flood()
    with marey.span("waiting"):
        print()
        for line in sys.stdin:
            exec(line)
"""


def flood(count=MANY):
    for number in range(count):
        with marey.span("item", number=number):
            pass


def in_progress(path):
    [process] = summarise(Recording(Path(path)))["processes"]
    return [[each["name"] for each in thread["events"]] for thread in process["in_progress"]]


def test_a_process_that_is_deadlocked_with_the_gil_is_dumped_and_its_stuck_span_named():
    source = f"""{FLOOD}
def load():
    with marey.span("prefetch"):
        started.set()
        threading.Event().wait()

def reduce_gradients():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.write(1, b"\\n", 1)
    libc.pthread_mutex_lock(mutex)

started = threading.Event()
threading.Thread(target=load, name="loader").start()
started.wait()
with marey.span("epoch"):
    flood()
    with marey.span("all_reduce", bucket=3):
        reduce_gradients()
"""
    with started_under_marey(source, "--ring", "256KB") as launcher:
        hear(launcher)
        wait_until(lambda: "reduce_gradients" in json.dumps(summarise(Recording(Path(OUTPUT)))))
        told = run_marey("dump", launcher.pid, "-o", DUMP).stderr

    shown = run_marey("summary", DUMP).stdout.partition("In the middle of")[2]
    places_shown = [shown.index(each) for each in ("epoch", "all_reduce", "reduce_gradients")]
    assert places_shown == sorted(places_shown)
    assert "loader" in shown and "In the middle of" in told
    assert in_progress(DUMP) == [["epoch", "all_reduce"], ["prefetch"]]
    trace = marey.load(DUMP)
    assert only(trace, "all_reduce", finished=False)["args"] == {"bucket": 3}
    assert_newest_of(numbers_in(trace, "item"), MANY)
    assert health_counts(trace) == {"dumped": 1, "unfinished_events": 3}


@pytest.mark.parametrize(
    ("ending", "code"), [(signal.SIGSTOP, "dumped"), (signal.SIGKILL, "process_killed")]
)
def test_a_stopped_or_dead_process_is_dumped(ending, code):
    with started_python(WAITING, OUTPUT) as program:
        hear(program)
        program.send_signal(ending)
        os.waitpid(program.pid, os.WUNTRACED)
        run_marey("dump", program.pid, "-o", DUMP)

    trace = marey.load(DUMP)
    assert_newest_of(numbers_in(trace, "item"), MANY)
    assert health_counts(trace) == {code: 1, "unfinished_events": 2}
    assert in_progress(DUMP) == in_progress(OUTPUT) == [["since the start", "waiting"]]


def test_a_parent_stands_for_its_forked_children_and_a_missing_pid_spoils_nothing():
    gone = run("sh", "-c", "echo $$").stdout.strip()
    with started_python(WAITING, OUTPUT) as program:
        hear(program)
        say(program, "os.fork() or (flood(), print(os.getpid()), threading.Event().wait())")
        child = int(hear(program))
        errors = run_marey("dump", gone, program.pid, "-o", DUMP, status=1).stderr

    assert f"there is no process {gone}" in errors
    assert set(marey.load(DUMP).events["pid"]) == {program.pid, child}


def test_a_dead_launcher_stands_for_the_job_that_ran_under_it():
    source = f"{FLOOD}\nos.fork() or print(os.getpid())\nwith marey.span('stuck'): sys.stdin.read()"
    with started_under_marey(source, "--ring", "256KB") as launcher:
        child = int(hear(launcher))
        wait_until(lambda: len(rows(marey.load(OUTPUT), "stuck")) == 2)
        os.killpg(launcher.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(layout.is_live, map(str, process_files()))))

    run_marey("dump", launcher.pid, "-o", DUMP)

    pids = [row["pid"] for row in rows(marey.load(DUMP), "stuck", finished=False)]
    assert len(pids) == 2 and child in pids


def test_a_process_with_no_recording_gets_the_fix():
    with started("cat") as program:
        errors = run_marey("dump", program.pid, status=1).stderr

    assert "has no flight recorder" in errors and "--ring 64MB" in errors
    assert os.listdir() == []


def test_the_command_replaces_nothing_unasked_and_never_the_ring():
    Path("file").touch()
    with started_python(WAITING, OUTPUT) as program:
        hear(program)

        def dump(*options, status=1):
            return run_marey("dump", program.pid, *options, status=status).stderr

        assert "flight recorder itself" in dump("-o", OUTPUT, "--force")
        assert "cannot dump into" in dump("-o", "file/dump.marey")
        dump("-o", DUMP, "--job", "j", status=0)
        assert "--force" in dump("-o", DUMP, "--job", "j")
        say(program, "marey.mark('later'); print()")
        hear(program)
        dump("-o", DUMP, "--force", status=0)

    assert only(marey.load(DUMP), "later")


def test_a_dump_that_does_not_fit_leaves_nothing_behind():
    source = f"""{FLOOD}
with marey.profile({OUTPUT!r}, sources=[], ring="1MB"):
    flood()
    try:
        marey.dump("small/dump.marey")
    except OSError as error:
        print(error.strerror, os.listdir("small"))
"""
    prefix = in_namespace("mount", "mkdir -p small; mount -t tmpfs -o size=64k none small")

    assert (
        run(*prefix, sys.executable, write_script(source)).stdout == "No space left on device []\n"
    )


def test_a_dump_holds_everything_up_to_the_call_while_the_ring_goes_on():
    with marey.profile(OUTPUT, sources=[], ring="256KB") as capture:
        capture.add_metadata("early", 1)
        with marey.span("old", why="open"):
            flood()
            thread = threading.Thread(target=marey.mark, args=["from a thread"])
            thread.start()
            thread.join()
            assert marey.dump(DUMP) == Path(DUMP).absolute()
        flood()

    trace = marey.load(DUMP)
    assert_newest_of(numbers_in(trace, "item"), MANY)
    assert only(trace, "from a thread")
    assert only(trace, "old", finished=False)["args"] == {"why": "open"}
    assert trace.metadata["early"] == 1
    assert "marey.dump() was called" in trace.health[0]["message"]
    assert capture.trace().health == [] and in_progress(OUTPUT) == []


def test_a_ring_is_dumped_in_preference_to_an_older_capture():
    with marey.profile("plain.marey", sources=[]):
        marey.mark("before the ring")
        assert only(marey.load(marey.dump("first.marey")), "before the ring")
        with marey.profile(OUTPUT, sources=[], ring="64KB"):
            assert rows(marey.load(marey.dump(DUMP))) == []


def test_the_function_needs_a_capture_and_a_free_path():
    with pytest.raises(RuntimeError, match="ring="):
        marey.dump(DUMP)
    with marey.profile(OUTPUT, sources=[], ring="64KB") as capture:
        marey.dump(DUMP)
        with pytest.raises(FileExistsError, match="force=True"):
            marey.dump(DUMP)
        with pytest.raises(FileExistsError, match="still being recorded"):
            marey.dump(OUTPUT, force=True)
        marey.mark("later")
        marey.dump(DUMP, force=True)

    assert only(marey.load(DUMP), "later") and only(capture.trace(), "later")


def test_the_ranks_of_a_job_dump_into_one_folder():
    source = f"""
        import marey
        with marey.profile({OUTPUT!r}, sources=[], ring="64KB"):
            marey.mark("here")
            marey.dump({DUMP!r})
    """
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "WORLD_SIZE": "2"}
    for rank in "01":
        run(sys.executable, write_script(source), env={**job, "RANK": rank, "SLURM_PROCID": rank})

    assert sorted(marey.load(DUMP).events["rank"]) == [0, 1]


def test_names_survive_any_number_of_wraps():
    spans = [f"name {number}" for number in range(3000)]  # More than a chunk has slots for.
    with marey.profile(OUTPUT, sources=[], ring="256KB"):
        for number in range(MANY):
            with marey.span(spans[number % len(spans)], number=number):
                pass
        marey.dump(DUMP)

    events = rows(marey.load(DUMP))
    assert_newest_of([event["args"]["number"] for event in events], MANY)
    assert all(event["name"] == spans[event["args"]["number"] % len(spans)] for event in events)


def test_a_quiet_thread_keeps_a_chunk_of_events_wherever_in_one_it_stopped():
    counts = range(1000, 1100, 7)
    turn = threading.Barrier(2, timeout=120)

    def quiet(count):
        for number in range(count):
            marey.mark("quiet", number=number)
        turn.wait()
        turn.wait()

    for count in counts:
        with marey.profile(f"{count}.marey", sources=[], ring="128KB"):
            thread = threading.Thread(target=quiet, args=[count])
            thread.start()
            turn.wait()
            flood(8000)
            marey.dump(DUMP, force=True)
            turn.wait()
            thread.join()

        numbers = numbers_in(marey.load(DUMP), "quiet")
        assert_newest_of(numbers, count)
        assert len(numbers) > 80


def test_links_to_rings_that_are_gone_are_cleared():
    for name in ("first.marey", OUTPUT):
        marey.profile(name, sources=[], ring="64KB").start().stop()
    shutil.rmtree("first.marey")
    with marey.profile("third.marey", sources=[], ring="64KB"):
        targets = {
            Path(entry.path).resolve().parent.name for entry in runtime_folder.entries(".ring")
        }

    assert targets == {OUTPUT, "third.marey"}


def test_a_dump_of_a_staged_ring_is_not_mistaken_for_the_ring(tmp_path):
    source = f"""{FLOOD}
with marey.profile("remote/{OUTPUT}", sources=[], ring="64KB"):
    marey.mark("before")
    marey.dump({DUMP!r})
    marey.mark("after")
    print(*marey.load({DUMP!r}).events["name"])
    marey.dump({DUMP!r}, force=True)
"""
    need(shutil.which("bindfs") and os.access("/dev/fuse", os.W_OK), "bindfs and /dev/fuse")
    for name in ("store", "remote", "local"):
        os.mkdir(name)
    with started("bindfs", "-f", "--no-allow-other", "store", "remote") as server:
        wait_until(lambda: os.path.ismount("remote") or server.poll() is not None)
        need(server.poll() is None, "the right to mount FUSE filesystems")
        try:
            env = {"TMPDIR": str(tmp_path / "local")}
            result = run(sys.executable, write_script(source), env=env)
        finally:
            run("fusermount", "-u", "-z", "remote")

    assert result.stdout == "before\n"
